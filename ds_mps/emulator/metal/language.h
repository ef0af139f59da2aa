// What the Metal language has without any #include, in C++. No system header is used, so that a kernel
// cannot reach a function that Metal lacks.

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using size_t = unsigned long;
using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long;
using uint8_t = uchar;
using uint16_t = ushort;
using uint32_t = uint;
using uint64_t = ulong;

template <class To, class From>
constexpr To as_type(From value) {
  return __builtin_bit_cast(To, value);
}

namespace shim {

// Drops the low `bits` bits, rounding to nearest and ties to even.
constexpr uint round_off(uint value, int bits) {
  return (value + (1u << (bits - 1)) - 1 + ((value >> bits) & 1)) >> bits;
}

struct Half {
  static constexpr bool needs_cast = false;
  static constexpr ushort encode(float value) {
    uint sign = (as_type<uint>(value) >> 16) & 0x8000;
    uint size = as_type<uint>(value) & 0x7fffffff;
    if (size > 0x7f800000) return sign | 0x7e00;
    if (size >= 0x47800000) return sign | 0x7c00;
    if (size >= 0x38800000) return sign | round_off(size - 0x38000000, 13);
    // Subnormal. Floats near 0.5 are 2^-24 apart, as these are, so the addition does the rounding.
    return sign | (as_type<uint>(as_type<float>(size) + 0.5f) - as_type<uint>(0.5f));
  }
  static constexpr float decode(ushort bits) {
    uint size = bits & 0x7fff;
    float value = size < 0x400 ? size * 0x1p-24f
                               : as_type<float>((size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000));
    return bits & 0x8000 ? -value : value;
  }
};

struct BrainFloat {
  static constexpr bool needs_cast = true;  // Metal never converts a float to bfloat by itself.
  static constexpr ushort encode(float value) {
    return value != value ? 0x7fc0 : round_off(as_type<uint>(value), 16);
  }
  static constexpr float decode(ushort bits) { return as_type<float>(uint(bits) << 16); }
};

template <class Format>
struct Narrow {
  ushort bits;
  Narrow() = default;
  template <class From>
  explicit(Format::needs_cast) constexpr Narrow(From value) : bits(Format::encode(float(value))) {}
  constexpr operator float() const { return Format::decode(bits); }
  constexpr Narrow operator-() const { return Narrow(-float(*this)); }
};

// Arithmetic between two 16-bit values rounds to 16 bits.
#define SHIM_ARITHMETIC(op)                                           \
  template <class F>                                                  \
  constexpr Narrow<F> operator op(Narrow<F> left, Narrow<F> right) {  \
    return Narrow<F>(float(left) op float(right));                    \
  }                                                                   \
  template <class F, class Right>                                     \
  constexpr Narrow<F>& operator op##=(Narrow<F>& left, Right right) { \
    return left = left op right;                                      \
  }
SHIM_ARITHMETIC(+)
SHIM_ARITHMETIC(-)
SHIM_ARITHMETIC(*)
SHIM_ARITHMETIC(/)

}  // namespace shim

using half = shim::Narrow<shim::Half>;
using bfloat = shim::Narrow<shim::BrainFloat>;
struct uint2 { uint x, y; };
struct uint3 { uint x, y, z; };

// From threadgroup.cpp.
extern "C" void shim_barrier();
extern "C" int shim_exchange(float value, const float** values);
extern "C" bool shim_run_group(void (*thread)(void*, uint), void* argument, uint size);

namespace shim {

// A GPU promises no order. Going backwards breaks a kernel that counts on the obvious one.
template <class Body>
bool run_alone(const uint* grid, const uint*, Body body) {
  uint at[3];
  for (at[2] = grid[2]; at[2]-- > 0;)
    for (at[1] = grid[1]; at[1]-- > 0;)
      for (at[0] = grid[0]; at[0]-- > 0;) body(at);
  return true;
}

template <class Body>
bool run_in_groups(const uint* grid, const uint* group, Body body) {
  if (grid[1] * grid[2] != 1) return false;
  for (uint index = (grid[0] - 1) / group[0] + 1; index-- > 0;) {
    uint first = index * group[0], size = grid[0] - first < group[0] ? grid[0] - first : group[0];
    auto one = [&](uint lane) {
      uint at[3] = {first + lane, 0, 0};
      body(at);
    };
    auto call = [](void* closure, uint lane) { (*static_cast<decltype(one)*>(closure))(lane); };
    if (!shim_run_group(call, &one, size)) return false;
  }
  return true;
}

}  // namespace shim

#define kernel static inline
#define device
#define thread
#define threadgroup
#define constant const
#pragma GCC poison double
