// The vector unit, as the ISA guides of RDNA 3, 3.5 and 4 define it.
#include <cstring>

#include "arithmetic.h"
#include "comparisons.h"
#include "wave.h"

namespace {

template <size_t FIRST, class Function, class Result, class... Inputs, size_t... AT>
Opcode computing(Function function, Result (*)(Inputs...), std::index_sequence<AT...>) {
  return {[=](Wave& wave, const Instruction& it) {
    const std::tuple inputs = {wave.read<Inputs>(it.operands.at(FIRST + AT))...};
    Lanes<Result> results;
    for (int lane = 0; lane < 32; lane++) results[lane] = function(std::get<AT>(inputs)[lane]...);
    wave.write(it.operands[0], results);
  }};
}

// Each lane's inputs are the operands from FIRST on. With 0, the first is also the target.
template <size_t FIRST = 1, class Function>
Opcode of(Function function) {
  const typename Signature<Function>::Type signature = nullptr;
  return computing<FIRST>(function, signature, places(signature));
}

// One opcode with `clamp`, and another without.
Opcode clampable(Opcode wrapping, Opcode saturating) {
  return {[=](Wave& wave, const Instruction& it) { (it.modifiers.empty() ? wrapping : saturating).run(wave, it); },
          {"clamp"}};
}

template <class T>
void add_comparisons(Opcodes& all, const std::string& type) {
  each_comparison<T>([&](const std::string& name, auto holds) {
    const auto mask = [=](Wave& wave, const Instruction& it) {
      const Lanes<T> a = wave.read<T>(it.operands.end()[-2]), b = wave.read<T>(it.operands.back());
      u32 mask = 0;
      for (u32 lane = 0; lane < 32; lane++) mask |= u32(holds(a[lane], b[lane])) << lane;
      return mask & wave.exec();
    };
    all["v_cmp_" + name + type] = {[=](Wave& wave, const Instruction& it) { wave.set_scalar(it.operands[0], mask(wave, it)); }};
    all["v_cmpx_" + name + type] = {[=](Wave& wave, const Instruction& it) { wave.scalars[EXEC] = mask(wave, it); }};
  });
}

// The operands are the target, the mask of carries out, two inputs, and perhaps the mask of carries in.
template <class Function>
Opcode carrying(Function function) {
  return {[=](Wave& wave, const Instruction& it) {
    const Lanes<u32> a = wave.read<u32>(it.operands[2]), b = wave.read<u32>(it.operands[3]);
    const u32 carried = it.operands.size() > 4 ? wave.scalar<u32>(it.operands[4]) : 0;
    Lanes<u32> results;
    u32 carries = 0;
    for (u32 lane = 0; lane < 32; lane++) {
      const u64 wide = function(u64(a[lane]), u64(b[lane]), carried >> lane & 1);
      results[lane] = wide;
      carries |= u32(wide >> 32 & 1) << lane;
    }
    wave.write(it.operands[0], results);
    wave.set_scalar(it.operands[1], carries & wave.exec());
  }};
}

// The second operand is a mask that the compiler has no use for here.
Opcode without_mask(Opcode opcode) {
  return {[=](Wave& wave, const Instruction& it) {
    opcode.run(wave, it);
    wave.set_scalar(it.operands[1], 0u);
  }};
}

u32 low24(u32 a) { return a & 0xffffff; }
int signed24(u32 a) { return int(a << 8) >> 8; }
template <class T> T median(T a, T b, T c) { return std::max(std::min(a, b), std::min(std::max(a, b), c)); }

// Each selector picks a byte of `high` and `low`, the sign of one of their halves, or a constant.
u32 permuted(u32 high, u32 low, u32 selectors) {
  u32 result = 0;
  for (u32 byte = 0; byte < 4; byte++) {
    const u32 selector = selectors >> 8 * byte & 255;
    const u32 picked = (selector & 4 ? high : low) >> 8 * (selector & 3) & 255;
    const u32 sign = ((selector & 2 ? high : low) >> (selector & 1 ? 31 : 15) & 1) * 255;
    result |= (selector < 8 ? picked : selector < 12 ? sign : selector == 12 ? 0 : 255) << 8 * byte;
  }
  return result;
}

void add_bitwise(Opcodes& all) {
  all["v_mov_b32"] = of([](u32 a) { return a; });
  all["v_not_b32"] = of([](u32 a) { return ~a; });
  all["v_and_b32"] = of([](u32 a, u32 b) { return a & b; });
  all["v_or_b32"] = of([](u32 a, u32 b) { return a | b; });
  all["v_xor_b32"] = of([](u32 a, u32 b) { return a ^ b; });
  all["v_xnor_b32"] = of([](u32 a, u32 b) { return ~(a ^ b); });
  all["v_or3_b32"] = of([](u32 a, u32 b, u32 c) { return a | b | c; });
  all["v_xor3_b32"] = of([](u32 a, u32 b, u32 c) { return a ^ b ^ c; });
  all["v_and_or_b32"] = of([](u32 a, u32 b, u32 c) { return (a & b) | c; });
  all["v_lshl_or_b32"] = of([](u32 a, u32 by, u32 c) { return a << (by & 31) | c; });
  all["v_lshlrev_b32"] = of([](u32 by, u32 a) { return a << (by & 31); });
  all["v_lshrrev_b32"] = of([](u32 by, u32 a) { return a >> (by & 31); });
  all["v_ashrrev_i32"] = of([](u32 by, int a) { return a >> (by & 31); });
  all["v_lshlrev_b64"] = of([](u32 by, u64 a) { return a << (by & 63); });
  all["v_lshrrev_b64"] = of([](u32 by, u64 a) { return a >> (by & 63); });
  all["v_lshlrev_b16"] = of([](u32 by, u16 a) { return u16(a << (by & 15)); });
  all["v_lshrrev_b16"] = of([](u32 by, u16 a) { return u16(a >> (by & 15)); });
  all["v_alignbit_b32"] = of([](u32 high, u32 low, u32 by) { return u32((u64(high) << 32 | low) >> (by & 31)); });
  all["v_bfe_u32"] = of([](u32 a, u32 from, u32 width) { return a >> (from & 31) & ((1u << (width & 31)) - 1); });
  all["v_bfe_i32"] = of([](int a, u32 from, u32 width) {
    return width & 31 ? int(u32(a >> (from & 31)) << (-width & 31)) >> (-width & 31) : 0;
  });
  all["v_bfi_b32"] = of([](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); });
  all["v_perm_b32"] = of([](u32 high, u32 low, u32 selectors) { return permuted(high, low, selectors); });
  all["v_bfrev_b32"] = of([](u32 a) { return bits_reversed(a); });
  all["v_cndmask_b32"] = {[](Wave& wave, const Instruction& it) {
    Lanes<u32> a = wave.read<u32>(it.operands[1]);
    const Lanes<u32> b = wave.read<u32>(it.operands[2]);
    const u32 mask = it.operands.size() > 3 ? wave.scalar<u32>(it.operands[3]) : wave.scalars[VCC];
    for (u32 lane = 0; lane < 32; lane++) a[lane] = mask >> lane & 1 ? b[lane] : a[lane];
    wave.write(it.operands[0], a);
  }};
}

void add_integers(Opcodes& all) {
  all["v_add_nc_u32"] = clampable(of([](u32 a, u32 b) { return a + b; }), of([](u32 a, u32 b) { return a + std::min(b, ~a); }));
  all["v_sub_nc_u32"] = clampable(of([](u32 a, u32 b) { return a - b; }), of([](u32 a, u32 b) { return a - std::min(a, b); }));
  all["v_subrev_nc_u32"] = of([](u32 b, u32 a) { return a - b; });
  all["v_add3_u32"] = of([](u32 a, u32 b, u32 c) { return a + b + c; });
  all["v_xad_u32"] = of([](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  all["v_lshl_add_u32"] = of([](u32 a, u32 by, u32 c) { return (a << (by & 31)) + c; });
  all["v_add_lshl_u32"] = of([](u32 a, u32 b, u32 by) { return (a + b) << (by & 31); });
  all["v_add_co_u32"] = all["v_add_co_ci_u32"] = carrying([](u64 a, u64 b, u32 c) { return a + b + c; });
  all["v_sub_co_u32"] = all["v_sub_co_ci_u32"] = carrying([](u64 a, u64 b, u32 c) { return a - b - c; });
  all["v_subrev_co_u32"] = all["v_subrev_co_ci_u32"] = carrying([](u64 b, u64 a, u32 c) { return a - b - c; });
  all["v_mul_lo_u32"] = of([](u32 a, u32 b) { return a * b; });
  all["v_mul_hi_u32"] = of([](u32 a, u32 b) { return u32(u64(a) * b >> 32); });
  all["v_mul_hi_i32"] = of([](int a, int b) { return int(int64_t(a) * b >> 32); });
  all["v_mul_u32_u24"] = of([](u32 a, u32 b) { return low24(a) * low24(b); });
  all["v_mul_hi_u32_u24"] = of([](u32 a, u32 b) { return u32(u64(low24(a)) * low24(b) >> 32); });
  all["v_mul_i32_i24"] = of([](u32 a, u32 b) { return u32(signed24(a)) * signed24(b); });
  all["v_mad_u32_u24"] = of([](u32 a, u32 b, u32 c) { return low24(a) * low24(b) + c; });
  all["v_mad_i32_i24"] = of([](u32 a, u32 b, u32 c) { return u32(signed24(a)) * signed24(b) + c; });
  all["v_mad_u64_u32"] = without_mask(of<2>([](u32 a, u32 b, u64 c) { return u64(a) * b + c; }));
  all["v_mad_i64_i32"] = without_mask(of<2>([](int a, int b, u64 c) { return u64(int64_t(a) * b) + c; }));
  all["v_add_nc_u16"] = of([](u16 a, u16 b) { return u16(a + b); });
  all["v_sub_nc_u16"] = of([](u16 a, u16 b) { return u16(a - b); });
  all["v_mul_lo_u16"] = of([](u16 a, u16 b) { return u16(u32(a) * b); });
  all["v_mad_u16"] = of([](u16 a, u16 b, u16 c) { return u16(u32(a) * b + c); });
  all["v_min_u32"] = of([](u32 a, u32 b) { return std::min(a, b); });
  all["v_max_u32"] = of([](u32 a, u32 b) { return std::max(a, b); });
  all["v_min_i32"] = of([](int a, int b) { return std::min(a, b); });
  all["v_max_i32"] = of([](int a, int b) { return std::max(a, b); });
  all["v_min3_u32"] = of([](u32 a, u32 b, u32 c) { return std::min({a, b, c}); });
  all["v_max3_u32"] = of([](u32 a, u32 b, u32 c) { return std::max({a, b, c}); });
  all["v_med3_u32"] = of([](u32 a, u32 b, u32 c) { return median(a, b, c); });
  all["v_med3_i32"] = of([](int a, int b, int c) { return median(a, b, c); });
}

// Each input is an F32, or one half of its register as an F16.
void multiply_add_mixed(Wave& wave, const Instruction& it) {
  const int halves = it.modifier("op_sel_hi"), upper = it.modifier("op_sel");
  Lanes<float> inputs[3];
  for (int at = 0; at < 3; at++) {
    const Operand& operand = it.operands[1 + at];
    inputs[at] = wave.read<float>(operand);
    if (!(halves >> at & 1)) continue;
    if (operand.count == 0) wave.stop(it, "the interpreter does not know a constant of 16 bits");
    const Lanes<u32> words = wave.read<u32>({operand.first, operand.count});
    const u32 shift = 16 * (upper >> at & 1), kept = ~(operand.absolute << 15), flipped = operand.negated << 15;
    for (int lane = 0; lane < 32; lane++) inputs[at][lane] = from_half((words[lane] >> shift & kept) ^ flipped);
  }
  for (int lane = 0; lane < 32; lane++) inputs[0][lane] = std::fma(inputs[0][lane], inputs[1][lane], inputs[2][lane]);
  wave.write(it.operands[0], inputs[0]);
}

void add_floats(Opcodes& all) {
  all["v_add_f32"] = of([](float a, float b) { return a + b; });
  all["v_sub_f32"] = of([](float a, float b) { return a - b; });
  all["v_subrev_f32"] = of([](float b, float a) { return a - b; });
  all["v_mul_f32"] = of([](float a, float b) { return a * b; });
  all["v_fma_f32"] = of([](float a, float b, float c) { return std::fma(a, b, c); });
  all["v_fmamk_f32"] = all["v_fmaak_f32"] = all["v_fma_f32"];
  all["v_fmac_f32"] = of<0>([](float c, float a, float b) { return std::fma(a, b, c); });
  all["v_fma_mix_f32"] = {multiply_add_mixed, {"op_sel", "op_sel_hi"}};
  all["v_max_f32"] = of([](float a, float b) { return maximum(a, b); });
  all["v_min_f32"] = of([](float a, float b) { return minimum(a, b); });
  all["v_max3_f32"] = of([](float a, float b, float c) { return maximum(maximum(a, b), c); });
  all["v_exp_f32"] = of([](float a) { return power_of_two(a); });
  all["v_log_f32"] = of([](float a) { return binary_log(a); });
  all["v_rcp_f32"] = all["v_rcp_iflag_f32"] = of([](float a) { return reciprocal(a); });
  all["v_rsq_f32"] = of([](float a) { return inverse_sqrt(a); });
  all["v_trunc_f32"] = of([](float a) { return std::trunc(a); });
  all["v_cvt_f32_u32"] = of([](u32 a) { return float(a); });
  all["v_cvt_f32_i32"] = of([](int a) { return float(a); });
  all["v_cvt_u32_f32"] = of([](float a) { return to_unsigned(a); });
  all["v_cvt_i32_f32"] = of([](float a) { return to_signed(a); });
  all["v_cvt_f32_f16"] = {[](Wave& wave, const Instruction& it) {
    if (it.operands[1].negated | it.operands[1].absolute) wave.stop(it, "the interpreter does not know this sign");
    static const Opcode widen = of([](u32 a) { return from_half(a); });
    widen.run(wave, it);
  }};
  for (const int byte : {0, 1, 2, 3})
    all["v_cvt_f32_ubyte" + std::to_string(byte)] = of([=](u32 a) { return float(int(a >> 8 * byte & 255)); });
  // These three appear only in the compiler's division, whose last step here gives the rounded quotient.
  all["v_div_scale_f32"] = without_mask(of<2>([](float a) { return a; }));
  all["v_div_fmas_f32"] = all["v_fma_f32"];
  all["v_div_fixup_f32"] = of([](float, float divisor, float dividend) { return dividend / divisor; });
}

void add_across_lanes(Opcodes& all) {
  all["v_readfirstlane_b32"] = {[](Wave& wave, const Instruction& it) {
    wave.set_scalar(it.operands[0], wave.read<u32>(it.operands[1])[std::countr_zero(wave.exec()) % 32]);
  }};
  all["v_readlane_b32"] = {[](Wave& wave, const Instruction& it) {
    wave.set_scalar(it.operands[0], wave.vector(it.operands[1])[wave.scalar<u32>(it.operands[2]) % 32]);
  }};
  all["v_writelane_b32"] = {[](Wave& wave, const Instruction& it) {
    wave.vector(it.operands[0])[wave.scalar<u32>(it.operands[2]) % 32] = wave.scalar<u32>(it.operands[1]);
  }};
  all["v_mbcnt_lo_u32_b32"] = {[](Wave& wave, const Instruction& it) {
    const Lanes<u32> masks = wave.read<u32>(it.operands[1]);
    Lanes<u32> sums = wave.read<u32>(it.operands[2]);
    for (int lane = 0; lane < 32; lane++) sums[lane] += std::popcount(masks[lane] & ((1u << lane) - 1));
    wave.write(it.operands[0], sums);
  }};
  all["v_wmma_f32_16x16x16_bf16"] = {[](Wave& wave, const Instruction& it) {
    if (wave.exec() != ~0u) wave.stop(it, "only some lanes reached a barrier, shuffle or WMMA");
    // The two factors, and the accumulators.
    Registers registers[3];
    for (int at = 0; at < 3; at++) {
      const Operand& operand = it.operands[1 + at];
      if (operand.count) memcpy(registers[at], &wave.vector(operand), operand.count * sizeof(Lanes<u32>));
      else for (auto& lanes : registers[at]) std::fill_n(lanes, 32, operand.constant);
    }
    wmma(wave.kernel->generation, registers[0], registers[1], registers[2]);
    memcpy(&wave.vector(it.operands[0]), registers[2], sizeof(Registers));
  }};
}

}  // namespace

void add_vector_opcodes(Opcodes& all) {
  add_comparisons<u16>(all, "_u16");
  add_comparisons<short>(all, "_i16");
  add_comparisons<u32>(all, "_u32");
  add_comparisons<int>(all, "_i32");
  add_comparisons<u64>(all, "_u64");
  add_comparisons<int64_t>(all, "_i64");
  add_comparisons<float>(all, "_f32");
  add_bitwise(all);
  add_integers(all);
  add_floats(all);
  add_across_lanes(all);
}
