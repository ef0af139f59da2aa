// Expands 4-bit codes, one thread for each value. Of a byte's two codes, the first is its high half.
#include <metal_stdlib>
using namespace metal;

kernel void dequantize_4bit(
    device VALUE_T* values,
    device const uchar* packed,
    device const float* scales,
    device const float* map,
    constant long& block_size,
    uint i [[thread_position_in_grid]]) {
  uint pair = uint(packed[i / 2]);
  uint code = i % 2 == 0 ? pair >> 4 : pair & 15;
  values[i] = VALUE_T(map[code] * scales[i / uint(block_size)]);
}
