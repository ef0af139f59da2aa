// RMSNorm over rows of `width` values. A row belongs to one SIMD group. Its threads take the values in turn,
// so that neighbours read neighbouring addresses, and the second reading finds the row in the cache.
#include <metal_stdlib>
using namespace metal;

#define LANES 32u

kernel void rms_normalize(
    device VALUE_T* result,
    device VALUE_T* copy,
    device const VALUE_T* x,
    device const float* scale,
    constant float& eps,
    constant long& copies,
    constant long& width,
    uint row [[threadgroup_position_in_grid]],
    uint lane [[thread_position_in_threadgroup]]) {
  uint count = uint(width), start = row * count;
  float squares = 0.0f;
  for (uint column = lane; column < count; column += LANES) {
    float value = float(x[start + column]);
    squares += value * value;
  }
  float inverse = precise::rsqrt(simd_sum(squares) / float(count) + eps);
  for (uint column = lane; column < count; column += LANES) {
    VALUE_T value = x[start + column];
    result[start + column] = VALUE_T(float(value) * inverse * scale[column]);
    if (copies != 0) copy[start + column] = value;
  }
}

kernel void rms_input_gradient(
    device VALUE_T* grad_x,
    device float* inverses,
    device const VALUE_T* grad,
    device const VALUE_T* x,
    device const float* scale,
    constant float& eps,
    constant long& width,
    uint row [[threadgroup_position_in_grid]],
    uint lane [[thread_position_in_threadgroup]]) {
  uint count = uint(width), start = row * count;
  float squares = 0.0f, products = 0.0f;
  for (uint column = lane; column < count; column += LANES) {
    float value = float(x[start + column]);
    squares += value * value;
    products += float(grad[start + column]) * scale[column] * value;
  }
  float inverse = precise::rsqrt(simd_sum(squares) / float(count) + eps);
  float along_x = simd_sum(products) / float(count) * inverse * inverse;
  if (lane == 0) inverses[row] = inverse;
  for (uint column = lane; column < count; column += LANES) {
    uint at = start + column;
    grad_x[at] = VALUE_T(inverse * (float(grad[at]) * scale[column] - float(x[at]) * along_x));
  }
}

// A thread sums one column over one block of rows.
kernel void rms_scale_gradient(
    device float* sums,
    device const VALUE_T* grad,
    device const VALUE_T* x,
    device const float* inverses,
    constant long& rows,
    constant long& block,
    constant long& width,
    uint i [[thread_position_in_grid]]) {
  uint count = uint(width), column = i % count, first = i / count * uint(block);
  uint end = min(first + uint(block), uint(rows));
  float sum = 0.0f;
  for (uint row = first; row < end; row++) {
    uint at = row * count + column;
    sum += float(grad[at]) * (float(x[at]) * inverses[row]);
  }
  sums[i] = sum;
}
