// The scalar unit and the flow of control, as the ISA guides of RDNA 3, 3.5 and 4 define them.
#include "arithmetic.h"
#include "comparisons.h"
#include "wave.h"

namespace {

// A result, and the value that SCC takes.
template <class T> struct Flagged { T value; bool scc; };
template <class T> Flagged<T> nonzero(T value) { return {value, value != 0}; }
Flagged<u32> with_carry(u64 wide) { return {u32(wide), wide >> 32 != 0}; }
Flagged<int> with_overflow(int64_t wide) { return {int(wide), wide != int(wide)}; }

template <class T> void finish(Wave& wave, const Operand& target, T value) { wave.set_scalar(target, value); }
template <class T> void finish(Wave& wave, const Operand& target, Flagged<T> result) {
  wave.set_scalar(target, result.value);
  wave.scc = result.scc;
}

// An input of type `bool` is SCC.
template <class T>
T input(const Wave& wave, const Instruction& it, size_t at) {
  if constexpr (std::is_same_v<T, bool>) return wave.scc;
  else return wave.scalar<T>(it.operands.at(at));
}

template <size_t FIRST, class Function, class Result, class... Inputs, size_t... AT>
Opcode computing(Function function, Result (*)(Inputs...), std::index_sequence<AT...>) {
  return {[=](Wave& wave, const Instruction& it) {
    finish(wave, it.operands[0], function(input<Inputs>(wave, it, FIRST + AT)...));
  }};
}

// The function's inputs are the operands from FIRST on. With 0, the first is also the target.
template <size_t FIRST = 1, class Function>
Opcode of(Function function) {
  const typename Signature<Function>::Type signature = nullptr;
  return computing<FIRST>(function, signature, places(signature));
}

template <class T>
void add_comparisons(Opcodes& all, const std::string& type) {
  each_comparison<T>([&](const std::string& name, auto holds) {
    all["s_cmp_" + name + type] = {[=](Wave& wave, const Instruction& it) {
      wave.scc = holds(wave.scalar<T>(it.operands[0]), wave.scalar<T>(it.operands[1]));
    }};
    if constexpr (std::is_integral_v<T> && sizeof(T) == 4)
      all["s_cmpk_" + name + type] = {[=](Wave& wave, const Instruction& it) {
        using Short = std::conditional_t<std::is_signed_v<T>, short, u16>;
        wave.scc = holds(wave.scalar<T>(it.operands[0]), wave.scalar<Short>(it.operands[1]));
      }};
  });
}

template <class T>
void add_bitwise(Opcodes& all, const std::string& type) {
  constexpr u32 SHIFT = 8 * sizeof(T) - 1;
  const auto add = [&](const std::string& name, auto combine) {
    all["s_" + name + type] = of([=](T a, T b) { return nonzero<T>(combine(a, b)); });
    if constexpr (sizeof(T) == 4)
      all["s_" + name + "_saveexec" + type] = {[=](Wave& wave, const Instruction& it) {
        const u32 saved = wave.exec();
        wave.scalars[EXEC] = combine(wave.scalar<u32>(it.operands[1]), saved);
        wave.set_scalar(it.operands[0], saved);
        wave.scc = wave.exec() != 0;
      }};
  };
  add("and", [](T a, T b) { return a & b; });
  add("or", [](T a, T b) { return a | b; });
  add("xor", [](T a, T b) { return a ^ b; });
  add("xnor", [](T a, T b) { return ~(a ^ b); });
  add("nand", [](T a, T b) { return ~(a & b); });
  add("nor", [](T a, T b) { return ~(a | b); });
  add("and_not1", [](T a, T b) { return a & ~b; });
  add("or_not1", [](T a, T b) { return a | ~b; });
  all["s_not" + type] = of([](T a) { return nonzero<T>(~a); });
  all["s_mov" + type] = of([](T a) { return a; });
  all["s_cselect" + type] = of([](T a, T b, bool scc) { return scc ? a : b; });
  all["s_lshl" + type] = of([](T a, u32 by) { return nonzero<T>(a << (by & SHIFT)); });
  all["s_lshr" + type] = of([](T a, u32 by) { return nonzero<T>(a >> (by & SHIFT)); });
  for (const u32 bit : {0, 1})
    all["s_bitcmp" + std::to_string(bit) + type] = {[=](Wave& wave, const Instruction& it) {
      wave.scc = (wave.scalar<T>(it.operands[0]) >> (wave.scalar<u32>(it.operands[1]) & SHIFT) & 1) == bit;
    }};
}

void add_integers(Opcodes& all) {
  add_bitwise<u32>(all, "_b32");
  add_bitwise<u64>(all, "_b64");
  all["s_movk_i32"] = of([](short a) { return int(a); });
  all["s_add_u32"] = of([](u32 a, u32 b) { return with_carry(u64(a) + b); });
  all["s_sub_u32"] = of([](u32 a, u32 b) { return with_carry(u64(a) - b); });
  all["s_addc_u32"] = of([](u32 a, u32 b, bool scc) { return with_carry(u64(a) + b + scc); });
  all["s_subb_u32"] = of([](u32 a, u32 b, bool scc) { return with_carry(u64(a) - b - scc); });
  all["s_add_i32"] = of([](int a, int b) { return with_overflow(int64_t(a) + b); });
  all["s_sub_i32"] = of([](int a, int b) { return with_overflow(int64_t(a) - b); });
  all["s_addk_i32"] = of<0>([](int a, short b) { return with_overflow(int64_t(a) + b); });
  all["s_add_nc_u64"] = of([](u64 a, u64 b) { return a + b; });
  all["s_sub_nc_u64"] = of([](u64 a, u64 b) { return a - b; });
  all["s_mul_i32"] = of([](u32 a, u32 b) { return a * b; });
  all["s_mulk_i32"] = of<0>([](u32 a, short b) { return a * b; });
  all["s_mul_u64"] = of([](u64 a, u64 b) { return a * b; });
  all["s_mul_hi_u32"] = of([](u32 a, u32 b) { return u32(u64(a) * b >> 32); });
  all["s_mul_hi_i32"] = of([](int a, int b) { return int(int64_t(a) * b >> 32); });
  all["s_min_u32"] = of([](u32 a, u32 b) { return Flagged<u32>{std::min(a, b), a < b}; });
  all["s_min_i32"] = of([](int a, int b) { return Flagged<int>{std::min(a, b), a < b}; });
  all["s_max_u32"] = of([](u32 a, u32 b) { return Flagged<u32>{std::max(a, b), a >= b}; });
  all["s_max_i32"] = of([](int a, int b) { return Flagged<int>{std::max(a, b), a >= b}; });
  all["s_ashr_i32"] = of([](int a, u32 by) { return nonzero(a >> (by & 31)); });
  for (const int by : {1, 2, 3, 4})
    all["s_lshl" + std::to_string(by) + "_add_u32"] = of([=](u32 a, u32 b) { return with_carry((u64(a) << by) + b); });
  all["s_bfe_u32"] = of([](u32 a, u32 field) {
    return nonzero(u32(a >> (field & 31) & ((u64(1) << std::min(field >> 16 & 127, 32u)) - 1)));
  });
  all["s_bfe_i32"] = of([](int a, u32 field) {
    const u32 width = std::min(field >> 16 & 127, 32u);
    return nonzero(width ? int(u32(a >> (field & 31)) << (32 - width)) >> (32 - width) : 0);
  });
  all["s_bitset0_b32"] = of<0>([](u32 a, u32 bit) { return a & ~(1u << (bit & 31)); });
  all["s_bitset1_b32"] = of<0>([](u32 a, u32 bit) { return a | 1u << (bit & 31); });
  all["s_bcnt1_i32_b32"] = of([](u32 a) { return nonzero(std::popcount(a)); });
  all["s_ctz_i32_b32"] = of([](u32 a) { return a ? std::countr_zero(a) : -1; });
  all["s_clz_i32_u32"] = of([](u32 a) { return a ? std::countl_zero(a) : -1; });
  all["s_sext_i32_i16"] = of([](short a) { return int(a); });
  all["s_brev_b32"] = of([](u32 a) { return bits_reversed(a); });
}

// RDNA 3.5 has these, and RDNA 4 also the approximations.
void add_floats(Opcodes& all) {
  all["s_add_f32"] = of([](float a, float b) { return a + b; });
  all["s_sub_f32"] = of([](float a, float b) { return a - b; });
  all["s_mul_f32"] = of([](float a, float b) { return a * b; });
  all["s_max_f32"] = of([](float a, float b) { return maximum(a, b); });
  all["s_fmac_f32"] = of<0>([](float c, float a, float b) { return std::fma(a, b, c); });
  all["s_fmamk_f32"] = all["s_fmaak_f32"] = of([](float a, float b, float c) { return std::fma(a, b, c); });
  all["s_cvt_f32_u32"] = of([](u32 a) { return float(a); });
  all["s_cvt_f32_i32"] = of([](int a) { return float(a); });
  all["s_cvt_u32_f32"] = of([](float a) { return to_unsigned(a); });
  all["v_s_exp_f32"] = of([](float a) { return power_of_two(a); });
  all["v_s_log_f32"] = of([](float a) { return binary_log(a); });
  all["v_s_rcp_f32"] = of([](float a) { return reciprocal(a); });
  all["v_s_rsq_f32"] = of([](float a) { return inverse_sqrt(a); });
}

void add_control(Opcodes& all) {
  const auto branch = [](auto is_taken) -> Opcode {
    return {[=](Wave& wave, const Instruction& it) {
      if (is_taken(wave)) wave.address += 4 * short(it.operands[0].constant);
    }};
  };
  all["s_branch"] = branch([](Wave&) { return true; });
  all["s_cbranch_scc0"] = branch([](Wave& wave) { return !wave.scc; });
  all["s_cbranch_scc1"] = branch([](Wave& wave) { return wave.scc; });
  all["s_cbranch_vccz"] = branch([](Wave& wave) { return wave.scalars[VCC] == 0; });
  all["s_cbranch_vccnz"] = branch([](Wave& wave) { return wave.scalars[VCC] != 0; });
  all["s_cbranch_execz"] = branch([](Wave& wave) { return wave.exec() == 0; });
  all["s_cbranch_execnz"] = branch([](Wave& wave) { return wave.exec() != 0; });
  all["s_endpgm"] = {[](Wave& wave, const Instruction&) { wave.state = State::DONE; }};
  // On RDNA 4 the signal stands for the whole barrier, since the compiler puts the wait right behind it.
  all["s_barrier"] = all["s_barrier_signal"] = {[](Wave& wave, const Instruction& it) {
    const auto is_store = [](const Wave::Access& access) { return access.target.count == 0; };
    if (std::ranges::any_of(wave.in_flight[SHARED], is_store))
      wave.stop(it, "a store to shared memory has no wait before its barrier");
    wave.state = State::AT_BARRIER;
  }};
}

// Scalar loads return in any order, so only a wait for all of them retires any.
void add_waits(Opcodes& all) {
  constexpr int ANY = 63;
  const Handler wait = [](Wave& wave, const Instruction& it) {
    wave.retire(VECTOR_LOADS, it.modifier("vmcnt", ANY));
    wave.retire(SHARED, it.modifier("lgkmcnt", ANY));
    if (it.modifier("lgkmcnt", ANY) == 0) wave.retire(SCALAR_LOADS, 0);
  };
  all["s_waitcnt"] = {wait, {"vmcnt", "lgkmcnt", "expcnt"}};
  const auto count = [](const Instruction& it, int shift = 0) { return it.operands[0].constant >> shift & ANY; };
  all["s_wait_loadcnt"] = {[=](Wave& wave, const Instruction& it) { wave.retire(VECTOR_LOADS, count(it)); }};
  all["s_wait_dscnt"] = all["s_wait_storecnt_dscnt"] = {
      [=](Wave& wave, const Instruction& it) { wave.retire(SHARED, count(it)); }};
  all["s_wait_loadcnt_dscnt"] = {[=](Wave& wave, const Instruction& it) {
    wave.retire(VECTOR_LOADS, count(it, 8));
    wave.retire(SHARED, count(it));
  }};
  all["s_wait_kmcnt"] = {[=](Wave& wave, const Instruction& it) {
    if (count(it) == 0) wave.retire(SCALAR_LOADS, 0);
  }};
}

}  // namespace

void add_scalar_opcodes(Opcodes& all) {
  add_comparisons<u32>(all, "_u32");
  add_comparisons<int>(all, "_i32");
  add_comparisons<u64>(all, "_u64");
  add_comparisons<float>(all, "_f32");
  add_integers(all);
  add_floats(all);
  add_control(all);
  add_waits(all);
}
