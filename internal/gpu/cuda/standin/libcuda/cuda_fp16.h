// What the kernels use of CUDA's header of this name. It computes in doubles, so that any C++ compiler will do.
#pragma once
#include <math.h>
#include <stdint.h>

struct __half {
  uint16_t bits;
};

inline __half __ushort_as_half(uint16_t bits) { return {bits}; }
inline uint16_t __half_as_ushort(__half h) { return h.bits; }

inline float __half2float(__half h) {
  int exponent = h.bits >> 10 & 31, fraction = h.bits & 1023;
  double size = exponent == 31 ? (fraction ? NAN : INFINITY) : exponent ? ldexp(1024 + fraction, exponent - 25) : ldexp(fraction, -24);
  return h.bits >> 15 ? -size : size;
}

inline __half __float2half_rn(float x) {
  if (isnan(x)) return {0x7FFF};
  double size = fmin(fabs(x), 65536);
  int exponent = size < 0x1p-14 ? -14 : ilogb(size);
  // A fraction that rounds up to 2048 carries into the exponent, and from the last one to infinity.
  return {uint16_t((signbit(x) ? 0x8000 : 0) | (((exponent + 14) << 10) + int(nearbyint(ldexp(size, 10 - exponent)))))};
}
