// The product for many rows: a block copies each step's tiles to shared memory, DEPTH steps deep,
// and all of its waves read them there. K_WAVES is 1, and the weights are BF16.
//
// The next kernel may start `lead` steps before this one ends. It has no use for `ahead`.
// Bytes: each weight once for each block of rows, and the operand once for each block of outputs.

constexpr int A_TILES = N_TILES * N_WAVES, TILES = A_TILES + M_TILES * M_WAVES;
constexpr int COPIES = (TILES * TILE_PARTS + THREADS - 1) / THREADS;
// Where the registers allow, tiles are read a step early, which also frees their stage a step early.
constexpr int EARLY = PARTS == 2 && N_TILES * M_TILES <= 10;
constexpr int AHEAD = DEPTH - 1 + EARLY, UNROLL = 1 + EARLY;

// The sums take the place of the tiles once those are spent.
union Shared {
  Part stages[DEPTH][TILES * TILE_PARTS];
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
    const u16* row = tile < A_TILES ? (const u16*)weight_strip(weights, at.block_tile + tile, outputs)
                                    : operand_strip(operand, at.block_row / 16 + tile - A_TILES, rows);
    sources[copy] = (const Part*)row + index % TILE_PARTS;
  }

  Part held[COPIES];
  auto each_copy = [&](u32 step, auto act) {
#pragma unroll
    for (int copy = 0; copy < COPIES; copy++) {
      const u32 index = copy * THREADS + thread_index();
      const bool exists = (copy + 1) * THREADS <= TILES * TILE_PARTS || index < TILES * TILE_PARTS;
      if (exists && step < STEPS) act(copy, block.stages[step % DEPTH] + index);
    }
  };
  auto start = [&](u32 step) {
    each_copy(step, [&](int copy, Part* target) {
      held[copy] = start_copy(target, sources[copy] + step * TILE_PARTS);
    });
    close_copies();
  };
  auto land = [&](u32 step) {
    each_copy(step, [&](int copy, Part* target) { land_copy(target, held[copy]); });
  };

  if (lead > STEPS) release_next();
  await_previous();
#pragma unroll
  for (int step = 0; step < AHEAD; step++) start(step), land(step);
  compute_scales(scales, product, at.block_row);

  struct Fragments { Fragment a[N_TILES], b[M_TILES]; };
  auto read = [&](u32 step) {
    const u16* stage = (const u16*)block.stages[step % DEPTH];
    Fragments all;
#pragma unroll
    for (int n = 0; n < N_TILES; n++) all.a[n] = load(stage + (at.tile + n) * TILE);
#pragma unroll
    for (int m = 0; m < M_TILES; m++) all.b[m] = load(stage + (A_TILES + at.row / 16 + m) * TILE);
    return all;
  };
  Fragments next = {};
  if (EARLY) {
    await_copies<DEPTH - 1>();
    block_sync();
    next = read(0);
  }

  Accumulator sums[M_TILES][N_TILES] = {};
#pragma unroll UNROLL
  for (u32 step = 0; step < STEPS; step++) {
    Fragments current = next;
    await_copies<DEPTH - 2>();
    block_sync();
    next = read(step + EARLY);
    if (!EARLY) current = next;
    start(step + AHEAD);
    if (step + lead == STEPS) release_next();
#pragma unroll
    for (int m = 0; m < M_TILES; m++)
#pragma unroll
      for (int n = 0; n < N_TILES; n++) multiply<false>(sums[m][n], current.a[n], current.b[m]);
    land(step + AHEAD);
  }
  release_next();
  const Addends addends = load_addends(product, at, 0);
  block_sync();
  finish(product, at, sums, block.partials, scales, addends);
}
