// What differs between architectures, but for `group_products.hip` and `pipeline.hip`. Every target has
// waves of 32 lanes.
//
// A tile is 16 rows of 32 BF16 values, contiguous. `multiply` takes two tiles A and B, and adds
// A times the transpose of B to a 16 x 16 accumulator. A fragment is one lane's share of a tile,
// loaded in 16-byte parts. Any order of the 32 columns within the matrix unit is right, as
// long as it is the same for A and B, so each architecture takes whichever loads widest.
//
// A share is a lane's two parts of a tile, with no part held twice in a wave. It is how a product
// becomes the operand of the next without leaving the registers: `multiply_own` takes a tile, and
// each half of 32 other rows, and the two accumulators then hold a share of the 16 x 32 results.
// For that, other row `r` must lie in row `other_row(r)` of the two halves.
//
// A kernel may start before the one ahead of it ends, once that has called `release_next`. Until
// it has called `await_previous` it writes nothing, and reads nothing that its own pass writes
// before it, but for what the kernel ahead awaited before its release. Every kernel of a pass calls it,
// so that the wait covers all earlier ones.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#if defined(__AMDGCN__)

#define DEVICE static inline __attribute__((device, always_inline))
#define KERNEL(threads, ...) \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void
#define SHARED static __attribute__((shared))
// What another block has written. Here the fence has emptied the caches, and `volatile` would make
// each load wait for the one before.
#define FRESH

typedef u32 Part __attribute__((vector_size(16)));
typedef float Accumulator __attribute__((vector_size(32)));

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
DEVICE u32 lane() { return thread_index() % 32; }
// A value that all lanes have. Whatever follows from it stays in the scalar unit.
DEVICE u32 same_in_wave(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE float power_of_two(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float inverse_sqrt(float x) { return __builtin_amdgcn_rsqf(x); }
DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float binary_log(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float maximum(float a, float b) { return __builtin_fmaxf(a, b); }
// This is rounded even if a sum follows, so that it does not depend on what the compiler fuses.
DEVICE float rounded_product(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}
DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
// The compiler knows nothing of the result, and so does not take it apart again.
DEVICE u32 opaque(u32 word) {
  asm("" : "+v"(word));
  return word;
}
// The compiler moves no work on the sums past this.
template <int M, int N>
DEVICE void pin(Accumulator (&sums)[M][N]) {
#pragma unroll
  for (int i = 0; i < M * N; i++) asm("" : "+v"(sums[i / N][i % N])::"memory");
}
DEVICE float from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
// Only a multiply-add takes an F16 with no conversion.
DEVICE float times_half(float value, u16 bits) { return __builtin_fmaf(value, from_half(bits), 0); }
DEVICE float byte_times(u32 word, int byte, float factor) { return (word >> 8 * byte & 255) * factor; }
// Quicker than a conversion, a byte alone is a subnormal F16, which a multiply-add takes as it is.
constexpr float CODE_UNIT = 0x1p-24f, STEP_UNIT = 0x1p24f;
DEVICE float byte_code(u32 word, int byte) {
  const u32 pair = opaque(word >> byte % 2 * 8 & 0x00ff00ff);
  return from_half(pair >> byte / 2 * 16);
}
// To the nearest BF16, ties to even. The carry would turn some NaNs into zero.
DEVICE u16 narrow(float value) {
  const u32 bits = bits_of(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
// To the nearest BF16s, ties to even, for values below 2^111. The product with 65,535 has room for
// only eight bits of the value, so the difference is the value rounded.
DEVICE u32 narrow_pair(float low, float high) {
  const auto rounded = [](float x) { return bits_of(__builtin_fmaf(x, 65536, rounded_product(x, -65535))); };
  return __builtin_amdgcn_perm(rounded(high), rounded(low), 0x07060302);
}
// Replaces each byte of `indices`, which is below 8, with that byte of the two words.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 indices) { return __builtin_amdgcn_perm(high, low, indices); }
DEVICE u32 rotated_left(u32 word, u32 bits) { return word << bits % 32 | word >> -bits % 32; }
DEVICE Part load_once(const Part* part) { return __builtin_nontemporal_load(part); }
DEVICE u32 load_once(const u32* word) { return __builtin_nontemporal_load(word); }
DEVICE Part load_streamed(const Part* part) { return *part; }
DEVICE u32 fetch_add(u32* counter, u32 amount) { return __atomic_fetch_add(counter, amount, __ATOMIC_RELAXED); }
DEVICE void device_fence() { __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "agent"); }
// The compiler moves no instruction past this.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// HIP's kernels run strictly in turn, and RDNA has no instruction that prefetches vector data.
constexpr bool KERNELS_OVERLAP = false;
DEVICE void release_next() {}
DEVICE void await_previous() {}
template <int BYTES> DEVICE void prefetch_bytes(const void*) {}

// A copy to shared memory waits in registers between its start and its landing.
#define COPIES_NEED_REGISTERS 1
DEVICE Part start_copy(Part*, const Part* source) { return *source; }
DEVICE void land_copy(Part* target, Part held) { *target = held; }
DEVICE void close_copies() {}
template <int OPEN> DEVICE void await_copies() {}

DEVICE void block_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// A barrier for shared memory alone. The compiler's own barrier also waits for every load in flight,
// which only a debugger's watchpoints need.
DEVICE void shared_sync() {
#if defined(__GFX12__)
  asm("s_wait_dscnt 0\ns_barrier_signal -1\ns_barrier_wait -1" ::: "memory");
#else
  asm("s_waitcnt lgkmcnt(0)\ns_barrier" ::: "memory");
#endif
}

DEVICE void wave_sync() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE u32 shuffle_xor(u32 value, u32 mask) {
  return __builtin_amdgcn_ds_bpermute((lane() ^ mask) * 4, value);
}

DEVICE u32 b_row(int) { return lane() % 16; }

#if defined(__GFX12__)
constexpr bool SIGN_OF_ZERO_COUNTS = false;
// A lane holds half of row `lane % 16`.
constexpr int PARTS = 2;
DEVICE u32 part_index(int part) { return lane() % 16 * 4 + lane() / 16 * 2 + part; }
DEVICE u32 a_row(int element) { return lane() / 16 * 8 + element; }
DEVICE u32 other_row(u32 row) { return row / 8 % 2 * 16 + row / 16 * 8 + row % 8; }
#else
// RDNA 3's matrix unit adds the ones' complement of a term whose sign is not the sum's, even of a zero.
constexpr bool SIGN_OF_ZERO_COUNTS = true;
// A lane holds all of row `lane % 16`, so both halves of the wave hold the same.
constexpr int PARTS = 4;
DEVICE u32 part_index(int part) { return lane() % 16 * 4 + part; }
DEVICE u32 a_row(int element) { return element * 2 + lane() / 16; }
DEVICE u32 other_row(u32 row) { return row / 8 % 2 * 16 + row % 8 * 2 + row / 16; }
#endif

constexpr int NARROW_PARTS = PARTS;
struct Fragment { Part parts[PARTS]; };
DEVICE Fragment settled(Fragment fragment) { return fragment; }

template <bool FEW_ROWS>
DEVICE void multiply(Accumulator& sum, const Fragment& a, const Fragment& b) {
  typedef short Slice __attribute__((vector_size(PARTS * 8)));
  struct Slices { Slice of[2]; };
  const Slices left = __builtin_bit_cast(Slices, a), right = __builtin_bit_cast(Slices, b);
#pragma unroll
  for (int step = 0; step < 2; step++) {
#if defined(__GFX12__)
    sum = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(left.of[step], right.of[step], sum);
#else
    sum = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(left.of[step], right.of[step], sum);
#endif
  }
}

#define ROWS_LIE_IN_QUADS 0
// A share is half of row `lane % 16`.
struct Share { Part parts[2]; };
DEVICE u32 share_index(int part) { return lane() % 16 * 4 | lane() / 16 * 2 | part; }
// Which of the two accumulators holds a column of a part, and in which element.
DEVICE int share_half(int part, int) { return part; }
DEVICE int share_element(int, int column) { return column; }
// Of one value for each part, that of the part whose index differs from this one's by `mask`, 1 or 2.
DEVICE float across_row(const float (&values)[2], int part, u32 mask) {
  return mask == 1 ? values[part ^ 1] : float_of(shuffle_xor(bits_of(values[part]), 16));
}

DEVICE Fragment fragment_of(const Share& share) {
#if defined(__GFX12__)
  return {share.parts[0], share.parts[1]};
#else
  Fragment fragment;
#pragma unroll
  for (int part = 0; part < 2; part++)
#pragma unroll
    for (int word = 0; word < 4; word++)
#pragma unroll
      for (int half = 0; half < 2; half++)
        fragment.parts[2 * half + part][word] =
            __builtin_amdgcn_ds_bpermute(lane() % 16 * 4 + half * 64, share.parts[part][word]);
  return fragment;
#endif
}

DEVICE void multiply_own(Accumulator& sum, const Fragment& own, const Fragment& other) {
  multiply<false>(sum, other, own);
}

#else

#ifdef PORTABLE
#define CUDA_TARGET 800
#else
#define CUDA_TARGET __CUDA_ARCH__
#endif

#define DEVICE static __device__ __forceinline__
// Takes the threads of a block, and then perhaps whether that has a processor's registers to itself.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define SHARED __shared__
#define FRESH volatile

template <class T, int N>
struct alignas(16) Vector {
  T of[N];
  __device__ T& operator[](int i) { return of[i]; }
  __device__ const T& operator[](int i) const { return of[i]; }
};
typedef Vector<u32, 4> Part;
typedef Vector<float, 8> Accumulator;

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 lane() { return thread_index() % 32; }
DEVICE u32 same_in_wave(u32 value) { return value; }
DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
DEVICE float float_of(u32 bits) { return __uint_as_float(bits); }
// As on AMD, a subnormal result is zero, and so it takes one instruction.
DEVICE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float inverse_sqrt(float x) { return rsqrtf(x); }
DEVICE float reciprocal(float x) { return __fdividef(1, x); }
DEVICE float binary_log(float x) { return log2f(x); }
DEVICE float maximum(float a, float b) { return fmaxf(a, b); }
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
DEVICE float from_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
DEVICE float times_half(float value, u16 bits) { return value * from_half(bits); }
DEVICE u32 opaque(u32 word) { return word; }
template <int M, int N>
DEVICE void pin(Accumulator (&sums)[M][N]) {
#pragma unroll
  for (int i = 0; i < M * N * 8; i++)
    asm volatile("" : "+f"(sums[i / 8 / N][i / 8 % N][i % 8])::"memory");
}
// The byte becomes the low bits of 2^23, which is quicker than a conversion.
DEVICE float byte_times(u32 word, int byte, float factor) {
  return __fmaf_rn(float_of(__byte_perm(word, 0x4b000000, 0x7440 + byte)), factor, -0x1p23f * factor);
}
// Quicker still, a byte alone is a subnormal. A step in the other unit brings it back into range.
constexpr float CODE_UNIT = 0x1p-149f, STEP_UNIT = 0x1p100f;
// A dot product picks every other byte, since it runs in another unit than a permutation.
DEVICE float byte_code(u32 word, int byte) {
  u32 code = __byte_perm(word, 0, 0x4440 + byte);
  if (byte % 2 == 0) asm("dp4a.u32.u32 %0, %1, %2, 0;" : "=r"(code) : "r"(word), "r"(1 << 8 * byte));
  return float_of(code);
}
// As `byte_code` of one part's word, times `factor`. An integer product picks two bytes of both parts at
// once, and the compiler keeps one call for those four. Whole waves call this.
DEVICE float matrix_code(const u32 (&words)[2], int part, int byte, u32 factor) {
  const u32 column = lane() / 4;
  const u32 selector = lane() % 4 == column / 2 ? factor << 8 * (byte / 2 * 2 + column % 2) : 0;
  u32 codes[2][2];
  asm("mma.sync.aligned.m16n8k16.row.col.s32.u8.u8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {0,0,0,0};"
      : "=r"(codes[0][0]), "=r"(codes[0][1]), "=r"(codes[1][0]), "=r"(codes[1][1])
      : "r"(words[0]), "r"(words[1]), "r"(selector));
  return float_of(codes[part][byte % 2]);
}
DEVICE u32 narrow_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u16 narrow(float value) { return narrow_pair(value, 0); }
DEVICE u32 pick_bytes(u32 low, u32 high, u32 indices) {
  return __byte_perm(low, high, __byte_perm(indices | indices >> 4, 0, 0x4420));
}
DEVICE u32 rotated_left(u32 word, u32 bits) { return __funnelshift_l(word, word, bits); }
DEVICE u32 fetch_add(u32* counter, u32 amount) { return atomicAdd(counter, amount); }
DEVICE void device_fence() { __threadfence(); }
DEVICE void keep_order() {}
DEVICE void block_sync() { __syncthreads(); }
DEVICE void wave_sync() { __syncwarp(); }
DEVICE u32 shuffle_xor(u32 value, u32 mask) { return __shfl_xor_sync(0xffffffff, value, mask); }

constexpr bool KERNELS_OVERLAP = CUDA_TARGET >= 900;
#if CUDA_TARGET >= 900
DEVICE void release_next() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
// Into the L2 cache. Whole waves call this.
template <int BYTES> DEVICE void prefetch_bytes(const void* start) {
  if (lane() == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "n"(BYTES));
}
#else
DEVICE void release_next() {}
DEVICE void await_previous() {}
template <int BYTES> DEVICE void prefetch_bytes(const void* start) {
  for (u32 at = lane() * 32; at < BYTES; at += 1024)
    asm volatile("prefetch.global.L2 [%0];" ::"l"((const char*)start + at));
}
#endif

DEVICE Part load_once(const Part* part) {
  Part p;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
               : "l"(part));
  return p;
}

DEVICE u32 load_once(const u32* word) {
  u32 value;
  asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(value) : "l"(word));
  return value;
}

// As `load_once`, for what the kernel before this one may have written.
DEVICE Part load_streamed(const Part* part) {
  Part p;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];"
               : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
               : "l"(part));
  return p;
}

#define COPIES_NEED_REGISTERS 0
// Copies to shared memory are closed in groups, and `await_copies` leaves the last OPEN in flight.
DEVICE Part start_copy(Part* target, const Part* source) {
  const u32 address = __cvta_generic_to_shared(target);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
  return {};
}
DEVICE void land_copy(Part*, Part) {}
DEVICE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int OPEN>
DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(OPEN) : "memory"); }

constexpr bool SIGN_OF_ZERO_COUNTS = false;
// A lane holds a quarter of rows `lane / 4` and `lane / 4 + 8`.
constexpr int PARTS = 2;
constexpr int NARROW_PARTS = 1;
struct Fragment { Part parts[PARTS]; };
// The compiler puts off no work on the fragment until after `await_previous`.
DEVICE Fragment settled(Fragment fragment) {
#pragma unroll
  for (int i = 0; i < 8; i++) asm volatile("" : "+r"(fragment.parts[i / 4][i % 4]));
  return fragment;
}
DEVICE u32 part_index(int part) { return part * 32 + lane(); }
DEVICE u32 a_row(int element) { return lane() / 4 + element % 4 / 2 * 8; }
DEVICE u32 b_row(int element) { return element / 4 * 8 + lane() % 4 * 2 + element % 2; }

template <bool FEW_ROWS>
DEVICE void multiply(Accumulator& sum, const Fragment& a, const Fragment& b) {
#pragma unroll
  for (int word = 0; word < 4; word += 2) {
#pragma unroll
    for (int half = 0; half < (FEW_ROWS ? 1 : 2); half++) {
      float* c = &sum[4 * half];
      asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                   "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                   : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                   : "r"(a.parts[0][word]), "r"(a.parts[1][word]), "r"(a.parts[0][word + 1]),
                     "r"(a.parts[1][word + 1]), "r"(b.parts[half][word]),
                     "r"(b.parts[half][word + 1]));
    }
  }
}

// A share is the same as a fragment.
typedef Fragment Share;
#define ROWS_LIE_IN_QUADS 1
// The value of that lane among this one's four.
DEVICE float from_quad(float value, u32 source) { return __shfl_sync(0xffffffff, value, source, 4); }
DEVICE u32 share_index(int part) { return part_index(part); }
DEVICE u32 other_row(u32 row) { return row % 8 / 2 * 8 + row / 8 * 2 + row % 2; }
DEVICE int share_half(int, int column) { return column / 4; }
DEVICE int share_element(int part, int column) { return column / 2 % 2 * 4 + part * 2 + column % 2; }
DEVICE float across_row(const float (&values)[2], int part, u32 mask) {
  return float_of(shuffle_xor(bits_of(values[part]), mask));
}
DEVICE Fragment fragment_of(const Share& share) { return share; }
DEVICE void multiply_own(Accumulator& sum, const Fragment& own, const Fragment& other) {
  multiply<false>(sum, own, other);
}

#endif

// Where a part of a tile lies in shared memory, so that eight rows of one column use every bank.
DEVICE u32 swizzled(u32 index) { return index ^ index / 8 % 4; }

DEVICE Fragment load_swizzled(const Part* tile) {
  Fragment fragment;
#pragma unroll
  for (int part = 0; part < PARTS; part++) fragment.parts[part] = tile[swizzled(part_index(part))];
  return fragment;
}
