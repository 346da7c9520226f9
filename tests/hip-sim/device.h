// Included before a kernel's source, so that g++ compiles its AMD branch for the host.
#include "module.h"

static Machine* machine;

// `hiprtc.cpp` puts shared memory in this section. The kernels' other attributes mean nothing to g++, which ignores those that it can parse.
#define amdgpu_flat_work_group_size(...)
static char lds_anchor __attribute__((section("lds"), used));
extern char __start_lds[] __attribute__((visibility("hidden")));
extern char __stop_lds[] __attribute__((visibility("hidden")));

#define __builtin_amdgcn_workitem_id_x() (machine->thread)
#define __builtin_amdgcn_workgroup_id_x() (machine->block)
#define __builtin_amdgcn_s_barrier() machine->block_barrier()
#define __builtin_amdgcn_wave_barrier() machine->wave_barrier()
#define __builtin_amdgcn_ds_bpermute(address, value) machine->permute(address, value)
#define __builtin_amdgcn_fence(order, scope) ((void)0)
#define __builtin_amdgcn_sched_barrier(mask) ((void)0)
#define __builtin_amdgcn_exp2f(x) __builtin_exp2f(x)
#define __builtin_amdgcn_logf(x) __builtin_log2f(x)
#define __builtin_amdgcn_rsqf(x) (1 / __builtin_sqrtf(x))
#define __builtin_amdgcn_rcpf(x) (1 / (x))
#define __builtin_amdgcn_readfirstlane(value) (value)
#define __builtin_amdgcn_perm(high, low, selectors) simulator::permuted(high, low, selectors)
// The kernels' assembly is a barrier, or only hides a value from the compiler.
#define asm(...) (__builtin_strstr(#__VA_ARGS__, "s_barrier") ? machine->block_barrier() : void())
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

static Float8 wmma(Operand a, Operand b, Float8 c) {
  machine->wmma(GENERATION, (const short*)&a, (const short*)&b, (float*)&c);
  return c;
}

template <class T> constexpr char kind = '0' + sizeof(T);
template <class T> constexpr char kind<T*> = 'p';

template <auto kernel> struct Entry;
template <class... Arguments, void (*kernel)(Arguments...)>
struct Entry<kernel> {
  static constexpr char signature[] = {kind<Arguments>..., 0};
  static void call(void** arguments) { unpack<__integer_pack(sizeof...(Arguments))...>(arguments); }
  template <int... I>
  static void unpack(void** arguments) { kernel(*(Arguments*)arguments[I]...); }
};

}  // namespace simulator

#define EXPORT_MODULE(kernel, architecture)                                                    \
  extern "C" { __attribute__((visibility("default"))) Module simulated_module = {              \
      #kernel, architecture, &machine, simulator::Entry<kernel>::call,                         \
      simulator::Entry<kernel>::signature, __start_lds, __stop_lds}; }
