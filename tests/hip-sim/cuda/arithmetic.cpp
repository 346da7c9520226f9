// The instructions of one lane.
#include <bit>
#include <cfloat>
#include <cmath>

#include "ptx.h"

void ptx::cvt_rn_bf16x2_f32(u32& result, float high, float low) {
  const auto narrow = [](float value) {
    const u32 bits = std::bit_cast<u32>(value);
    return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  result = narrow(high) << 16 | narrow(low);
}

void ptx::dp4a_u32_u32(u32& result, u32 a, u32 b, u32 addend) {
  for (int at = 0; at < 32; at += 8) addend += (a >> at & 255) * (b >> at & 255);
  result = addend;
}

void ptx::ex2_approx_ftz_f32(float& result, float x) {
  const float power = std::exp2(x);
  result = power < FLT_MIN ? 0 : power;
}
