// One Lion step, one element for each thread. The arithmetic is float32 whatever VALUE_T is.
#include <metal_stdlib>
using namespace metal;

kernel void lion_step(
    device VALUE_T* param,
    device const VALUE_T* grad,
    device VALUE_T* exp_avg,
    constant float& lr,
    constant float& decay_factor,
    constant float& update_weight,
    constant float& momentum_weight,
    uint i [[thread_position_in_grid]]) {
  float momentum = float(exp_avg[i]);
  float difference = float(grad[i]) - momentum;
  float blend = momentum + update_weight * difference;
  float direction = blend > 0.0f ? 1.0f : (blend < 0.0f ? -1.0f : 0.0f);
  param[i] = VALUE_T(float(param[i]) * decay_factor - lr * direction);
  exp_avg[i] = VALUE_T(momentum + momentum_weight * difference);
}
