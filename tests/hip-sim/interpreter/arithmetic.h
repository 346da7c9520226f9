// What the scalar and the vector unit compute alike. The host's library stands in for the hardware's
// approximations, which are good to one unit in the last place and take subnormals for zero.
#pragma once

#include <bit>
#include <cmath>
#include <utility>

#include "instruction.h"

inline float flushed(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }
inline float power_of_two(float x) { return flushed(std::exp2(x)); }
inline float binary_log(float x) { return std::log2(flushed(x)); }
inline float reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float inverse_sqrt(float x) { return 1 / std::sqrt(double(flushed(x))); }

// A NaN gives way to the other operand, and -0 is less than 0.
inline float maximum(float a, float b) { return (a != a) | (b > a) | ((a == b) & std::signbit(a)) ? b : a; }
inline float minimum(float a, float b) { return -maximum(-a, -b); }

// Conversions to integers saturate, and a NaN gives 0.
inline u32 to_unsigned(float x) { return x >= 0x1p32f ? ~0u : x > 0 ? u32(x) : 0; }
inline int to_signed(float x) { return x >= 0x1p31f ? INT32_MAX : x > -0x1p31f ? int(x) : x < 0 ? INT32_MIN : 0; }

inline float from_half(u32 bits) {
  const u32 magnitude = (bits & 0x7fff) << 13;
  const u32 finite = std::bit_cast<u32>(float(bits & 0x3ff) * 0x1p-24f);
  const u32 widened = magnitude < 0x800000 ? finite : magnitude + ((magnitude >= 0xf800000 ? 224 : 112) << 23);
  return std::bit_cast<float>(widened | (bits & 0x8000) << 16);
}

inline u32 bits_reversed(u32 a) {
  u32 reversed = 0;
  for (int bit = 0; bit < 32; bit++) reversed |= (a >> bit & 1) << (31 - bit);
  return reversed;
}

// Lists the types that a function of operands takes.
template <class Function> struct Signature : Signature<decltype(&Function::operator())> {};
template <class Class, class Result, class... Inputs>
struct Signature<Result (Class::*)(Inputs...) const> { using Type = Result (*)(Inputs...); };
template <class Result, class... Inputs>
auto places(Result (*)(Inputs...)) { return std::index_sequence_for<Inputs...>(); }
