// The softmax of a tile of attention scores, and with `backward` its gradient too. It overwrites the scores
// with the weights, and the weights' gradients with those of the scores.
//
// A row belongs to one threadgroup of `lanes` threads. They take the scores in turn, so that neighbours read
// neighbouring addresses, and the second reading finds the row in the cache.
#include <metal_stdlib>
using namespace metal;

#define SIMD_WIDTH 32u
#define MOST_SIMD_GROUPS 8

static inline float capped(float logit, float softcap) {
  return softcap == 0.0f ? logit : softcap * precise::tanh(logit / softcap);
}

kernel void softmax(
    device VALUE_T* tile,
    device VALUE_T* grad_tile,
    device float* grad_sinks,
    device const VALUE_T* bias,
    device const float* sinks,
    constant float& scale,
    constant float& softcap,
    constant float& grad_scale,
    constant long& backward,
    constant long& has_bias,
    constant long& has_sinks,
    constant long& by_row,
    constant long& by_head,
    constant long& by_sequence,
    constant long& diagonal,
    constant long& heads,
    constant long& height,
    constant long& width,
    constant long& lanes,
    uint row [[threadgroup_position_in_grid]],
    uint lane [[thread_position_in_threadgroup]]) {
  threadgroup float peaks[MOST_SIMD_GROUPS];
  threadgroup float sums[MOST_SIMD_GROUPS];
  threadgroup float weighted_sums[MOST_SIMD_GROUPS];
  uint step = uint(lanes), start = row * uint(width), query = row % uint(height);
  uint head = row / uint(height) % uint(heads), sequence = row / uint(height) / uint(heads);
  uint seen = min(uint(width), query + uint(diagonal) + 1u);
  // A stride is 0 for a dimension that broadcasts.
  uint biases = query * uint(by_row) + head * uint(by_head) + sequence * uint(by_sequence);

  // Sums are relative to the largest logit that they include, so that no exp overflows.
  float peak = -FLT_MAX, sum = 0.0f, weighted = 0.0f;
  for (uint column = lane; column < seen; column += step) {
    float logit = capped(float(tile[start + column]) * scale, softcap);
    if (has_bias != 0) logit += float(bias[biases + column]);
    float grad = backward != 0 ? float(grad_tile[start + column]) : 0.0f;
    float ratio = exp(-fabs(logit - peak));
    bool is_peak = logit > peak;
    sum = is_peak ? sum * ratio + 1.0f : sum + ratio;
    weighted = is_peak ? weighted * ratio + grad : weighted + ratio * grad;
    peak = is_peak ? logit : peak;
  }
  float shared_peak = simd_max(peak), share = exp(peak - shared_peak);
  sum = simd_sum(sum * share);
  weighted = simd_sum(weighted * share);
  if (lane % SIMD_WIDTH == 0) {
    peaks[lane / SIMD_WIDTH] = shared_peak;
    sums[lane / SIMD_WIDTH] = sum;
    weighted_sums[lane / SIMD_WIDTH] = weighted;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  float sink = has_sinks != 0 ? sinks[head] : -INFINITY;
  peak = sink;
  for (uint part = 0; part < step / SIMD_WIDTH; part++) peak = fmax(peak, peaks[part]);
  sum = exp(sink - peak);
  weighted = 0.0f;
  for (uint part = 0; part < step / SIMD_WIDTH; part++) {
    float ratio = exp(peaks[part] - peak);
    sum += sums[part] * ratio;
    weighted += weighted_sums[part] * ratio;
  }
  float inverse = sum == 0.0f ? 0.0f : 1.0f / sum;  // A row that sees no key gets zeros.
  float mean_grad = weighted * inverse;
  if (backward != 0 && has_sinks != 0 && lane == 0) grad_sinks[row] = -exp(sink - peak) * inverse * mean_grad;

  for (uint column = lane; column < uint(width); column += step) {
    float weight = 0.0f, grad = 0.0f;
    if (column < seen) {
      float logit = capped(float(tile[start + column]) * scale, softcap);
      float slope = softcap == 0.0f ? 1.0f : 1.0f - (logit / softcap) * (logit / softcap);
      if (has_bias != 0) logit += float(bias[biases + column]);
      weight = exp(logit - peak) * inverse;
      if (backward != 0) grad = weight * (float(grad_tile[start + column]) - mean_grad) * slope * grad_scale;
    }
    tile[start + column] = VALUE_T(weight);
    if (backward != 0) grad_tile[start + column] = VALUE_T(grad);
  }
}
