// Undoes quantize.metal, one value for each thread.
#include <metal_stdlib>
using namespace metal;

kernel void unpack_codes(
    device VALUE_T* values,
    device const char* codes,
    device const float* params,
    constant long& group_size,
    constant long& bits,
    constant long& asymmetric,
    uint i [[thread_position_in_grid]]) {
  int code = int(codes[bits == 4 ? i / 2 : i]);
  if (bits == 4) {
    int nibble = (i % 2 == 0 ? (code & 255) / 16 : code) & 15;
    code = nibble < 8 ? nibble : nibble - 16;
  }
  long group = long(i / uint(group_size));
  float offset = asymmetric != 0 ? params[2 * group + 1] : 0.0f;
  values[i] = VALUE_T(float(code) * params[group * (1 + asymmetric)] + offset);
}
