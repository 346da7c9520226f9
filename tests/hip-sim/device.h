// Included before a kernel's source, so that g++ compiles its AMD branch for the host.
#include "export.h"

// `amd.cpp` moves shared memory to its section. The kernels' other attributes mean nothing to g++, which ignores those that it can parse.
#define amdgpu_flat_work_group_size(...)

#define __builtin_amdgcn_workitem_id_x() simulator::thread
#define __builtin_amdgcn_workgroup_id_x() simulator::block
#define __builtin_amdgcn_s_barrier() simulator::block_barrier()
#define __builtin_amdgcn_wave_barrier() simulator::wave_barrier()
#define __builtin_amdgcn_ds_bpermute(address, value) simulator::value_of_lane((address) / 4, value)
#define __builtin_amdgcn_fence(order, scope) ((void)0)
#define __builtin_amdgcn_sched_barrier(mask) ((void)0)
#define __builtin_amdgcn_exp2f(x) __builtin_exp2f(x)
#define __builtin_amdgcn_logf(x) __builtin_log2f(x)
#define __builtin_amdgcn_rsqf(x) (1 / __builtin_sqrtf(x))
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_readfirstlane(value) (value)
#define __builtin_amdgcn_perm(high, low, selectors) simulator::permuted(high, low, selectors)
// The kernels' assembly is a barrier, or only hides a value from the compiler.
#define asm(...) (__builtin_strstr(#__VA_ARGS__, "s_barrier") ? simulator::block_barrier() : void())
#define __builtin_nontemporal_load(pointer) (*(pointer))

namespace simulator {

typedef float Float8 __attribute__((vector_size(32)));

// Each generation has its own builtin, with its own operand width, as in clang.
#if defined(__GFX12__)
typedef short Operand __attribute__((vector_size(16)));
constexpr int GENERATION = 12;
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12 simulator::wmma
#else
typedef short Operand __attribute__((vector_size(32)));
constexpr int GENERATION = 11;
#define __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32 simulator::wmma
#endif

// Only the selectors that pick a byte.
static unsigned permuted(unsigned high, unsigned low, unsigned selectors) {
  const unsigned long long both = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int at = 0; at < 32; at += 8) result |= (both >> 8 * (selectors >> at & 7) & 255) << at;
  return result;
}

void add_wmma(int generation, const short* a, const short* b, float* accumulator);

static Float8 wmma(Operand a, Operand b, Float8 c) {
  add_wmma(GENERATION, (const short*)&a, (const short*)&b, (float*)&c);
  return c;
}

}  // namespace simulator
