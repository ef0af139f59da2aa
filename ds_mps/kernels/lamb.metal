// One LAMB step in two passes, between which the caller takes the norms of the weights and of the update.
#include <metal_stdlib>
using namespace metal;

kernel void lamb_moments(
    device const VALUE_T* param,
    device const VALUE_T* grad,
    device VALUE_T* exp_avg,
    device VALUE_T* exp_avg_sq,
    device float* update,
    constant float& grad_scale,
    constant float& weight1,
    constant float& weight2,
    constant float& eps_inside,
    constant float& eps_outside,
    constant float& weight_decay,
    uint i [[thread_position_in_grid]]) {
  float g = float(grad[i]) / grad_scale;
  float m = float(exp_avg[i]);
  float v = float(exp_avg_sq[i]);
  m += weight1 * (g - m);
  v += weight2 * (g * g - v);
  exp_avg[i] = VALUE_T(m);
  exp_avg_sq[i] = VALUE_T(v);
  update[i] = m / (sqrt(v + eps_inside) + eps_outside) + weight_decay * float(param[i]);
}

kernel void lamb_apply(
    device VALUE_T* param,
    device const float* update,
    device const float* param_norm,
    device const float* update_norm,
    device float* trust_ratio,
    constant float& min_ratio,
    constant float& max_ratio,
    constant float& step_size,
    uint i [[thread_position_in_grid]]) {
  float ratio = 1.0f;
  if (param_norm[0] != 0.0f && update_norm[0] != 0.0f) {
    ratio = param_norm[0] / update_norm[0];
    ratio = ratio > max_ratio ? max_ratio : ratio;
    ratio = ratio < min_ratio ? min_ratio : ratio;
  }
  if (i == 0) {
    trust_ratio[0] = ratio;
  }
  param[i] = VALUE_T(float(param[i]) - step_size * ratio * update[i]);
}
