// The product for many rows: a block copies each step's tiles to shared memory, DEPTH steps deep,
// and all of its waves read them there. K_WAVES is 1, and the weights are BF16. Where the
// architecture has a group product of this shape, that takes the place of each wave's own.
//
// The next kernel may start `lead` turns before this one ends. It has no use for `ahead`.
// Bytes: each weight once for each block of rows, and the operand once for each block of outputs.

#define GROUPED HAS_GROUP_PRODUCT(N_WAVES, M_TILES)

constexpr int A_TILES = N_TILES * N_WAVES, TILES = A_TILES + M_TILES * M_WAVES;
constexpr int COPIES = (TILES * TILE_PARTS + THREADS - 1) / THREADS;
// Group products are so quick that barriers count, so a turn takes two steps if it can.
constexpr int TURN_STEPS = GROUPED && STEPS % 2 == 0 && DEPTH >= 6 ? 2 : 1;
constexpr int TURNS = STEPS / TURN_STEPS, STAGES = DEPTH / TURN_STEPS;
// Where the registers allow, tiles are read a turn early, which also frees their stage a turn early.
constexpr int EARLY = !GROUPED && PARTS == 2 && N_TILES * M_TILES <= 10;
constexpr int AHEAD = STAGES - 1 + EARLY;
// Turns go in pairs, so that early tiles need no moving. With one left over, hiprtc spills registers.
constexpr int UNROLL = EARLY && TURNS % 2 == 0 ? 2 : 1;

// A step has every wave's first weight tile, then every wave's second, and so on, and then the
// operand's tiles. The sums take the place of the tiles once those are spent.
union alignas(512) Shared {
  Part stages[STAGES][TURN_STEPS][TILES * TILE_PARTS];
  Partial partials[WAVES];
};

KERNEL(THREADS) linear_staged(PRODUCT_ARGUMENTS) {
  SHARED Shared block;
  SHARED float scales[BLOCK_ROWS];
  const Product product = PRODUCT;
  const Corner at = corner(rows);
  const Part* sources[COPIES];
#pragma unroll
  for (int copy = 0; copy < COPIES; copy++) {
    const u32 index = copy * THREADS + thread_index(), tile = index / TILE_PARTS;
    const u32 strip = at.block_tile + tile % N_WAVES * N_TILES + tile / N_WAVES;
    const u16* row = tile < A_TILES ? (const u16*)weight_strip(weights, strip, outputs)
                                    : operand_strip(operand, at.block_row / 16 + tile - A_TILES, rows);
    sources[copy] = (const Part*)row + index % TILE_PARTS;
  }

  Part held[COPIES][TURN_STEPS];
  auto each_copy = [&](u32 turn, u32 stage, auto act) {
    if (turn >= TURNS) return;
#pragma unroll
    for (int copy = 0; copy < COPIES; copy++) {
      const u32 first = copy * THREADS;
      if (first + THREADS > TILES * TILE_PARTS && first + thread_index() >= TILES * TILE_PARTS) continue;
#pragma unroll
      for (int step = 0; step < TURN_STEPS; step++)
        act(copy, step, block.stages[stage][step] + first + swizzled(thread_index()));
    }
  };
  auto start = [&](u32 turn, u32 stage) {
    each_copy(turn, stage, [&](int copy, int step, Part* target) {
      const Part* source = sources[copy] + turn * TURN_STEPS * TILE_PARTS;
      held[copy][step] = start_copy(target, source + step * TILE_PARTS);
    });
    close_copies();
  };
  auto land = [&](u32 turn) {
    each_copy(turn, turn % STAGES, [&](int copy, int step, Part* target) {
      land_copy(target, held[copy][step]);
    });
  };

  if (lead > TURNS) release_next();
  await_previous();
#pragma unroll
  for (int turn = 0; turn < AHEAD; turn++) start(turn, turn), land(turn);
  compute_scales(scales, product, at.block_row);
  Accumulator sums[M_TILES][N_TILES] = {};

#if GROUPED
  const u32 first_a = uniform_wave() % N_WAVES / 4 * 4;
  const u32 first_b = A_TILES + uniform_wave() / N_WAVES * M_TILES;
  // Counting the stages is quicker than a remainder.
  u32 stage = 0, spent = STAGES - 1;
#pragma unroll 1
  for (u32 turn = 0; turn < TURNS; turn++) {
    await_copies<STAGES - 2>();
    publish_copies();
    block_sync();
    open_group_products();
#pragma unroll
    for (int step = 0; step < TURN_STEPS; step++)
#pragma unroll
      for (int n = 0; n < N_TILES; n++)
        multiply_group(sums, n, block.stages[stage][0], step * TILES + n * N_WAVES + first_a,
                       step * TILES + first_b);
    close_group_products();
    start(turn + AHEAD, spent);
    if (turn + lead == TURNS) release_next();
    await_group_products(sums);
    spent = stage;
    stage = stage + 1 == STAGES ? 0 : stage + 1;
  }
#else
  struct Fragments { Fragment a[N_TILES], b[M_TILES]; };
  auto read = [&](u32 turn) {
    const Part* tiles = block.stages[turn % STAGES][0];
    Fragments all;
#pragma unroll
    for (int n = 0; n < N_TILES; n++)
      all.a[n] = load_staged<true>(tiles + (n * N_WAVES + wave() % N_WAVES) * TILE_PARTS);
#pragma unroll
    for (int m = 0; m < M_TILES; m++)
      all.b[m] = load_staged<false>(tiles + (A_TILES + at.row / 16 + m) * TILE_PARTS);
    return all;
  };
  Fragments next = {};
  if (EARLY) {
    await_copies<DEPTH - 1>();
    block_sync();
    next = read(0);
  }

#pragma unroll UNROLL
  for (u32 turn = 0; turn < TURNS; turn++) {
    Fragments current = next;
    await_copies<DEPTH - 2>();
    block_sync();
    next = read(turn + EARLY);
    if (!EARLY) current = next;
    start(turn + AHEAD, (turn + AHEAD) % STAGES);
    if (turn + lead == TURNS) release_next();
#pragma unroll
    for (int m = 0; m < M_TILES; m++)
#pragma unroll
      for (int n = 0; n < N_TILES; n++) multiply<false>(sums[m][n], current.a[n], current.b[m]);
    land(turn + AHEAD);
  }
#endif
  release_next();
  const Addends addends = load_addends(product, at, 0);
  block_sync();
  finish(product, at, sums, block.partials, scales, addends);
}
