// The PTX instructions that the kernels use, each named after its opcode. Any other does not compile.
#pragma once

namespace ptx {

using u32 = unsigned;
using u64 = unsigned long long;

// The registers between a pair of braces.
template <int N> struct List { u32* of[N]; };

template <class... Words>
List<sizeof...(Words)> list(Words&&... words) {
  static_assert(((sizeof words == 4) && ...));
  return {(u32*)&words...};
}

// Arithmetic.

inline void setp_ne_u32(bool& result, u32 a, u32 b) { result = a != b; }
inline void cvt_f32_f16(float& result, unsigned short bits) { result = __builtin_bit_cast(_Float16, bits); }
void cvt_rn_bf16x2_f32(u32& result, float high, float low);
void dp4a_u32_u32(u32& result, u32 a, u32 b, u32 addend);
void ex2_approx_ftz_f32(float& result, float x);

// Loads.

template <int N>
void load(List<N> words, const void* source) {
  struct alignas(4 * N) Words { u32 of[N]; };
  const Words loaded = *(const Words*)source;
  for (int i = 0; i < N; i++) *words.of[i] = loaded.of[i];
}

inline void ld_global_nc_L1_no_allocate_u32(u32& word, const void* source) { load(list(word), source); }
inline void ld_global_nc_L1_no_allocate_v2_u32(List<2> words, const void* source) { load(words, source); }
inline void ld_global_nc_L1_no_allocate_v4_u32(List<4> words, const void* source) { load(words, source); }
inline void ld_global_L1_no_allocate_v4_u32(List<4> words, const void* source) { load(words, source); }

// Shared memory, in `shared.cpp`. A copy poisons its target at once, and lands as late as it may.

u32 shared_address(const void* place);
void cp_async_cg_shared_global(u32 target, const void* source, u32 bytes, u32 source_bytes = 16);
void cp_async_commit_group();
void cp_async_wait_group(u32 open_groups);
void cp_async_wait_all();
void cp_async_mbarrier_arrive_noinc_shared_b64(u32 barrier);
void mbarrier_init_shared_b64(u32 barrier, u32 arrivals);
void mbarrier_arrive_shared_b64(u32 barrier);
// It returns only once the phase has ended.
void mbarrier_try_wait_parity_shared_b64(bool& has_ended, u32 barrier, u32 parity);
void bar_sync(u32 name, u32 threads);
void bar_arrive(u32 name, u32 threads);

// The matrix unit, in `matrix.cpp`. A group product reads its tiles and writes its sums as late as it may.

void ldmatrix_sync_aligned_m8n8_x4_shared_b16(List<4> words, u32 row);
void mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(List<4> d, List<4> a, List<2> b, List<4> c);
void mma_sync_aligned_m16n8k16_row_col_s32_u8_u8_s32(List<4> d, List<2> a, List<1> b, List<4> c);
void wgmma_commit_group_sync_aligned();
void wgmma_wait_group_sync_aligned(u32 open_groups);

// A is in `own` if there is one, and otherwise where `left` says.
struct GroupProduct { u32 columns; u32* const* sums; const List<4>* own; u64 left, right; bool adds; };
void start(const GroupProduct& product);

// The last operands would negate or transpose A and B, which no kernel does.
template <int N>
void wgmma_mma_async_sync_aligned_m64nk16_f32_bf16_bf16(const List<N / 2>& sums, u64 left, u64 right, bool adds, int, int, int, int) {
  start({N, sums.of, nullptr, left, right, adds});
}

template <int N>
void wgmma_mma_async_sync_aligned_m64nk16_f32_bf16_bf16(const List<N / 2>& sums, List<4> own, u64 right, bool adds, int, int, int) {
  start({N, sums.of, &own, 0, right, adds});
}

// These do nothing here: there are no caches and no pool of registers, and kernels run in turn.

inline void prefetch_global_L2(const void*) {}
inline void cp_async_bulk_prefetch_L2_global(const void*, u32) {}
inline void fence_proxy_async_shared_cta() {}
inline void wgmma_fence_sync_aligned() {}
inline void setmaxnreg_dec_sync_aligned_u32(u32) {}
inline void setmaxnreg_inc_sync_aligned_u32(u32) {}
inline void griddepcontrol_launch_dependents() {}
inline void griddepcontrol_wait() {}

}  // namespace ptx
