// Hopper's group product is the quickest: four waves multiply swizzled tiles where they lie in shared
// memory, 16 adjacent columns at a time. Which columns go together decides the last bit of a sum, so
// `load_staged` and `load_as_staged` give `multiply` the same ones. Their order among themselves
// does not matter there.
#if CUDA_TARGET == 900

#define HAS_GROUP_PRODUCT(waves, tiles) (waves % 4 == 0 && tiles % 2 == 0 && tiles <= 8)

// A swizzled tile's fragment. Each side of a product wants its registers in another order.
template <bool IS_A>
DEVICE Fragment load_staged(const Part* tile) {
  Fragment fragment;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const u32 index = IS_A ? lane() % 16 * 4 + half * 2 + lane() / 16
                           : half * 32 + lane() % 8 * 4 + lane() / 8;
    const u32 address = __cvta_generic_to_shared(tile + swizzled(index));
    u32 words[4];
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
#pragma unroll
    for (int i = 0; i < 4; i++)
      fragment.parts[IS_A ? i % 2 : half][IS_A ? half * 2 + i / 2 : i] = words[i];
  }
  return fragment;
}

// Part `index` of a fragment, from a tile in device memory.
template <bool ONCE>
DEVICE Part load_as_staged(const Part* tile, u32 index) {
  struct alignas(8) Half { u32 low, high; };
  Part part;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const Half* source = (const Half*)tile + index / 4 * 8 + index % 4 + half * 4;
    Half found;
    if (ONCE)
      asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0,%1}, [%2];"
                   : "=r"(found.low), "=r"(found.high)
                   : "l"(source));
    else found = *source;
    part[2 * half] = found.low, part[2 * half + 1] = found.high;
  }
  return part;
}

// A fragment in the order of `load_as_staged`.
DEVICE Fragment as_staged(const Fragment& fragment) {
  const u32 quarter = lane() % 4;
  Fragment staged;
#pragma unroll
  for (int part = 0; part < 2; part++)
#pragma unroll
    for (int word = 0; word < 2; word++) {
      const u32 low = fragment.parts[part][word], high = fragment.parts[part][2 + word];
      const u32 first = __shfl_sync(0xffffffff, quarter < 2 ? low : high, quarter / 2 + quarter % 2 * 2, 4);
      const u32 second = __shfl_sync(0xffffffff, quarter < 2 ? high : low, quarter / 2 + 2 - quarter % 2 * 2, 4);
      staged.parts[part][word] = quarter % 2 == 0 ? first : second;
      staged.parts[part][2 + word] = quarter % 2 == 0 ? second : first;
    }
  return staged;
}

// Lets group products see this thread's finished copies, after the next `block_sync`.
DEVICE void publish_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void open_group_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_group_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last OPEN closed groups. Nothing else may touch a group's sums between
// `open_group_products` and this, so `pin` them next.
template <int OPEN = 0>
DEVICE void await_group_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(OPEN) : "memory"); }

// Adjacent tiles, swizzled in rows of 64 bytes, with 512 bytes to every eight rows. It counts in
// parts: 64 to a tile, and two to 16 columns.
DEVICE u64 describe_tiles(const Part* tiles, u32 first, int half) {
  return (u32(__cvta_generic_to_shared(tiles)) / 16 & 0x3fff) + first * 64 + 2 * half + (1 << 16) | 32ull << 32 | 2ull << 62;
}

#define SUM(m, e) \
  "+f"(sums[m][n][e]), "+f"(sums[m][n][e + 1]), "+f"(sums[m][n][e + 2]), "+f"(sums[m][n][e + 3])
#define SUMS(m) SUM(m, 0), SUM(m, 4), SUM(m + 1, 0), SUM(m + 1, 4)
#define SUMS_2 SUMS(0)
#define SUMS_4 SUMS_2, SUMS(2)
#define SUMS_6 SUMS_4, SUMS(4)
#define SUMS_8 SUMS_6, SUMS(6)
#define SUMS_10 SUMS_8, SUMS(8)
#define SUMS_12 SUMS_10, SUMS(10)
#define SUMS_14 SUMS_12, SUMS(12)
#define SUMS_16 SUMS_14, SUMS(14)
#define TILES_2 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define TILES_4 TILES_2 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TILES_6 TILES_4 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define TILES_8 TILES_6 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TILES_10 TILES_8 ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79"
#define TILES_12 TILES_10 ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define TILES_14 TILES_12 ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111"
#define TILES_16 TILES_14 ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
// The tiles, their rows, and the numbers of the operands that follow the sums.
#define EACH_WIDTH(ACT) \
  ACT(2, 32, 16, 17, 18, 19, 20) \
  ACT(4, 64, 32, 33, 34, 35, 36) \
  ACT(6, 96, 48, 49, 50, 51, 52) \
  ACT(8, 128, 64, 65, 66, 67, 68) \
  ACT(10, 160, 80, 81, 82, 83, 84) \
  ACT(12, 192, 96, 97, 98, 99, 100) \
  ACT(14, 224, 112, 113, 114, 115, 116) \
  ACT(16, 256, 128, 129, 130, 131, 132)
#define WGMMA(m, rows) "wgmma.mma_async.sync.aligned.m64n" #rows "k16.f32.bf16.bf16 {" TILES_##m "}, "
#define FROM_SHARED(m, rows, first, second, third, ...)                                          \
  if constexpr (M == m)                                                                          \
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %" #third ", 0; " WGMMA(m, rows) "%" #first \
                 ", %" #second ", adds, 1, 1, 0, 0; }" : SUMS_##m : "l"(left), "l"(right), "r"(adds));
#define FROM_REGISTERS(m, rows, a0, a1, a2, a3, b)                                                   \
  if constexpr (M == m)                                                                              \
    asm volatile(WGMMA(m, rows) "{%" #a0 ",%" #a1 ",%" #a2 ",%" #a3 "}, %" #b ", 1, 1, 1, 0;" : SUMS_##m \
                 : "r"(own[0]), "r"(own[1]), "r"(own[2]), "r"(own[3]), "l"(right));

// Four waves from a multiple of four call this. Each adds its own of the four tiles from `a` on,
// times tile `b + m`, to `sums[m][n]`, which with `fresh` start at zero. `tiles` is aligned to 512 bytes.
template <int M, int N>
DEVICE void multiply_group(Accumulator (&sums)[M][N], int n, const Part* tiles, u32 a, u32 b, bool fresh = false) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const u64 left = describe_tiles(tiles, a, half), right = describe_tiles(tiles, b, half);
    const u32 adds = half > 0 || !fresh;
    EACH_WIDTH(FROM_SHARED)
  }
}

// The same for half of the columns, which each wave has in registers: an accumulator, narrowed.
template <int M>
DEVICE void multiply_group(Accumulator (&sums)[M][1], const Part& own, const Part* tiles, u32 b, int half) {
  constexpr int n = 0;
  const u64 right = describe_tiles(tiles, b, half);
  EACH_WIDTH(FROM_REGISTERS)
}

// The index of this wave, in a register that the whole wave shares.
DEVICE u32 uniform_wave() { return __shfl_sync(0xffffffff, thread_index() / 32, 0); }

#else

#define HAS_GROUP_PRODUCT(waves, tiles) 0

template <bool IS_A>
DEVICE Fragment load_staged(const Part* tile) { return load_swizzled(tile); }

template <bool ONCE>
DEVICE Part load_as_staged(const Part* tile, u32 index) {
  return ONCE ? load_once(tile + index) : tile[index];
}

DEVICE Fragment as_staged(const Fragment& fragment) { return fragment; }

#endif
