// The scalar part of <metal_stdlib>, with barriers and two SIMD reductions. Atomics are absent on purpose:
// threads run one after another here, which could not show what those do on a GPU.
#ifndef SHIM_METAL_STDLIB
#define SHIM_METAL_STDLIB

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define FLT_MAX __FLT_MAX__
#define FLT_MIN __FLT_MIN__
#define FLT_EPSILON __FLT_EPSILON__

namespace metal {

#define SHIM_UNARY(name) inline float name(float x) { return __builtin_##name##f(x); }
SHIM_UNARY(sqrt) SHIM_UNARY(fabs) SHIM_UNARY(exp) SHIM_UNARY(exp2) SHIM_UNARY(log) SHIM_UNARY(log2)
SHIM_UNARY(sin) SHIM_UNARY(cos) SHIM_UNARY(tan) SHIM_UNARY(tanh)
SHIM_UNARY(floor) SHIM_UNARY(ceil) SHIM_UNARY(rint) SHIM_UNARY(round) SHIM_UNARY(trunc)

#define SHIM_BINARY(name) inline float name(float x, float y) { return __builtin_##name##f(x, y); }
SHIM_BINARY(pow) SHIM_BINARY(fmin) SHIM_BINARY(fmax) SHIM_BINARY(fmod) SHIM_BINARY(copysign)

inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float rsqrt(float x) { return 1 / sqrt(x); }
inline float sign(float x) { return x > 0 ? 1 : x < 0 ? -1 : x == 0 ? x : 0; }
inline bool isnan(float x) { return __builtin_isnan(x); }
inline bool isinf(float x) { return __builtin_isinf(x); }
inline bool isfinite(float x) { return __builtin_isfinite(x); }

// Both arguments must have one type, as in Metal. For floats a NaN loses to a number.
template <class T> T min(T x, T y) { return y < x || x != x ? y : x; }
template <class T> T max(T x, T y) { return y > x || x != x ? y : x; }
template <class T> T clamp(T x, T low, T high) { return min(max(x, low), high); }
template <class T> T abs(T x) { return x <= T(0) ? T(0) - x : x; }

enum class mem_flags { mem_none, mem_device, mem_threadgroup };
inline void threadgroup_barrier(mem_flags) { shim_barrier(); }

#define SHIM_REDUCTION(name, combined)                 \
  template <class T> T name(T) = delete;               \
  inline float name(float own) {                       \
    const float* values;                               \
    int left = shim_exchange(own, &values);            \
    float result = values[--left];                     \
    while (left--) result = combined;                  \
    return result;                                     \
  }
SHIM_REDUCTION(simd_sum, result + values[left])
SHIM_REDUCTION(simd_max, max(result, values[left]))

namespace precise { using namespace ::metal; }
namespace fast { using namespace ::metal; }

}  // namespace metal
#endif
