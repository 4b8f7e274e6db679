// Floats narrower than 32 bits, as their bits.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace tilewright::simulator {

inline double SmallFloat(uint32_t bits, int exponent_bits, int mantissa_bits, bool has_infinity) {
  const int top = (1 << exponent_bits) - 1, exponent = bits >> mantissa_bits & top;
  const int one = 1 << mantissa_bits, mantissa = bits & (one - 1);
  double x = std::ldexp(exponent ? one + mantissa : 2 * mantissa, exponent - top / 2 - mantissa_bits);
  if (exponent == top && has_infinity) x = mantissa ? NAN : INFINITY;
  if (exponent == top && mantissa == one - 1) x = NAN;
  return bits >> (exponent_bits + mantissa_bits) & 1 ? -x : x;
}

// Rounds to the nearest float of 16 bits, and ties to even.
inline uint16_t HalfBits(double x, int exponent_bits) {
  const int mantissa_bits = 15 - exponent_bits, least = 2 - (1 << (exponent_bits - 1));
  const int infinity = ((1 << exponent_bits) - 1) << mantissa_bits, sign = std::signbit(x) << 15;
  if (!std::isfinite(x)) return std::isnan(x) ? 0x7FFF : sign | infinity;
  const int exponent = std::max(std::ilogb(x), least);
  const int significand = std::nearbyint(std::ldexp(std::fabs(x), mantissa_bits - exponent));
  return sign | std::min(((exponent - least) << mantissa_bits) + significand, infinity);
}

}  // namespace tilewright::simulator
