// Quantizes groups of values to 8 or 4 bits. LANES threads share a group, each taking every LANES-th value,
// so neighbouring threads read neighbouring memory and none has to wait for another.
#include <metal_stdlib>
using namespace metal;

#define LANES 32
#define LARGEST_FLOAT 3.402823466e+38f

// Each lane's lowest and highest value. One that is not finite makes the highest infinite.
kernel void lane_ranges(
    device const VALUE_T* values,
    device float* ranges,
    constant long& group_size,
    uint id [[thread_position_in_grid]]) {
  long start = long(id / LANES) * group_size;
  float low = LARGEST_FLOAT;
  float high = -LARGEST_FLOAT;
  for (long i = id % LANES; i < group_size; i += LANES) {
    float value = float(values[start + i]);
    low = value < low ? value : low;
    high = isfinite(value) ? (value > high ? value : high) : INFINITY;
  }
  ranges[2 * long(id)] = low;
  ranges[2 * long(id) + 1] = high;
}

// One thread for each group. Writes its multiplier and offset to `factors`, and what undoes them to `params`.
kernel void group_params(
    device const float* ranges,
    device float* factors,
    device float* params,
    constant float& levels,
    constant long& asymmetric,
    uint id [[thread_position_in_grid]]) {
  long group = long(id);
  float low = LARGEST_FLOAT;
  float high = -LARGEST_FLOAT;
  for (long lane = group * LANES; lane < (group + 1) * LANES; lane++) {
    low = ranges[2 * lane] < low ? ranges[2 * lane] : low;
    high = ranges[2 * lane + 1] > high ? ranges[2 * lane + 1] : high;
  }
  float radius = high > -low ? high : -low;
  float offset = 0.0f;
  if (asymmetric != 0 && isfinite(high)) {
    radius = 0.5f * high - 0.5f * low;
    offset = 0.5f * high + 0.5f * low;
  }
  float multiplier = radius == 0.0f ? 1.0f : levels / radius;
  factors[2 * group] = multiplier;
  factors[2 * group + 1] = offset;
  params[group * (1 + asymmetric)] = radius == 0.0f ? 1.0f : radius / levels;
  if (asymmetric != 0) {
    params[2 * group + 1] = offset;
  }
}

// One thread for each byte. Of two 4-bit codes, the first takes the high half.
kernel void pack_codes(
    device const VALUE_T* values,
    device const float* factors,
    device char* codes,
    constant long& group_size,
    constant long& bits,
    uint id [[thread_position_in_grid]]) {
  uint per_byte = bits == 4 ? 2 : 1;
  int levels = bits == 4 ? 8 : 128;
  int packed = 0;
  for (uint i = id * per_byte; i < (id + 1) * per_byte; i++) {
    long group = long(i / uint(group_size));
    float code = rint((float(values[i]) - factors[2 * group + 1]) * factors[2 * group]);
    code = isnan(code) ? 0.0f : code;
    code = code < float(-levels) ? float(-levels) : (code > float(levels - 1) ? float(levels - 1) : code);
    packed = i == id * per_byte ? int(code) : packed * 16 + (int(code) & 15);
  }
  codes[id] = char(packed);
}
