// Included before a kernel's source, so that g++ compiles its NVIDIA branch for the host.
#include "../export.h"
#include "ptx.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("lds")))

struct SimulatedIndex { unsigned x; };
#define threadIdx SimulatedIndex{simulator::thread}
#define blockIdx SimulatedIndex{simulator::block}
#define gridDim SimulatedIndex{simulator::blocks}

#define __float_as_uint(value) __builtin_bit_cast(unsigned, value)
#define __uint_as_float(bits) __builtin_bit_cast(float, bits)
#define rsqrtf(x) (1 / __builtin_sqrtf(x))
#define __fdividef(a, b) (float(a) / (b))
#define log2f __builtin_log2f
#define fmaxf __builtin_fmaxf
#define __fmul_rn(a, b) ((a) * (b))
#define __fmaf_rn __builtin_fmaf
#define __threadfence() ((void)0)
#define __syncthreads simulator::block_barrier
#define __syncwarp simulator::wave_barrier
#define __cvta_generic_to_shared ptx::shared_address

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline unsigned atomicAdd(unsigned* counter, unsigned step) { return (*counter += step) - step; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const unsigned long long both = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int byte = 0; byte < 4; byte++) result |= (both >> 8 * (selectors >> 4 * byte & 7) & 255) << 8 * byte;
  return result;
}

inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned bits) {
  return ((unsigned long long)high << 32 | low) << bits % 32 >> 32;
}

// The kernels' masks always name every lane.
template <class T>
T __shfl_sync(unsigned, T value, unsigned source, unsigned width = 32) {
  const unsigned lane = simulator::thread % 32 / width * width + source % width;
  return __builtin_bit_cast(T, simulator::value_of_lane(lane, __builtin_bit_cast(unsigned, value)));
}

inline unsigned __shfl_xor_sync(unsigned, unsigned value, unsigned mask) {
  return simulator::value_of_lane(simulator::thread ^ mask, value);
}
