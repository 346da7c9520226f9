// The product for many rows: a block copies each step's tiles to shared memory, DEPTH steps deep,
// and all of its waves read them there. K_WAVES is 1. Where the architecture has a group product of
// this shape, that takes the place of each wave's own. Where copies pass through registers, the
// weights may be quantised: each tile is then unpacked on its way, once for the whole block.
//
// The next kernel may start `lead` turns before this one ends. It has no use for `ahead`.
// Bytes: each weight once for each block of rows, and the operand once for each block of outputs.

#define GROUPED HAS_GROUP_PRODUCT(N_WAVES, M_TILES)

constexpr int A_TILES = N_TILES * N_WAVES, TILES = A_TILES + M_TILES * M_WAVES;
// The parts of a step from this one on are copied as they are.
constexpr int FIRST_COPIED = BITS == 16 ? 0 : A_TILES * TILE_PARTS;
constexpr int COPIES = (TILES * TILE_PARTS - FIRST_COPIED + THREADS - 1) / THREADS;
static_assert(BITS == 16 || COPIES_NEED_REGISTERS);
// Group products are so quick that barriers count, so a turn takes two steps if it can.
constexpr int TURN_STEPS = GROUPED && STEPS % 2 == 0 && DEPTH >= 6 ? 2 : 1;
constexpr int TURNS = STEPS / TURN_STEPS;
// Where copies pass through registers, that is where the depth lies, and two stages are enough.
constexpr int STAGES = COPIES_NEED_REGISTERS ? 2 : DEPTH / TURN_STEPS;
constexpr int MOST_HELD = COPIES_NEED_REGISTERS && COPIES <= 8 ? 8 / COPIES : 1;
constexpr int HELD = DEPTH - 1 < MOST_HELD ? DEPTH - 1 : MOST_HELD;
// Where the registers allow, tiles are read a turn early, which also frees their stage a turn early.
constexpr int EARLY = !GROUPED && !COPIES_NEED_REGISTERS && N_TILES * M_TILES <= 10;
constexpr int AHEAD = STAGES - 1 + EARLY;
// Turns go in pairs, so that early tiles need no moving.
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
  const Corner at = corner(block_index(), rows, outputs);
  if (!TAKE_SEGMENT(at)) return;
  const Product product = PRODUCT;
  auto strip_of = [&](u32 tile) {
    return weight_strip(weights, at.block_tile + tile % N_WAVES * N_TILES + tile / N_WAVES, outputs);
  };
  const Part* sources[COPIES];
#pragma unroll
  for (int copy = 0; copy < COPIES; copy++) {
    const u32 index = FIRST_COPIED + copy * THREADS + thread_index(), tile = index / TILE_PARTS;
    const u16* row = tile < A_TILES ? (const u16*)strip_of(tile)
                                    : operand_strip(operand, at.block_row / 16 + tile - A_TILES, rows);
    sources[copy] = (const Part*)row + index % TILE_PARTS;
  }

  Part held[HELD][COPIES][TURN_STEPS];
  auto each_copy = [&](u32 stage, auto act) {
#pragma unroll
    for (int copy = 0; copy < COPIES; copy++) {
      const u32 first = FIRST_COPIED + copy * THREADS;
      if (first + THREADS > TILES * TILE_PARTS && first + thread_index() >= TILES * TILE_PARTS) continue;
#pragma unroll
      for (int step = 0; step < TURN_STEPS; step++)
        act(copy, step, block.stages[stage][step] + first + swizzled(thread_index()));
    }
  };
#if BITS < 16
  constexpr int OWN_TILES = (A_TILES + WAVES - 1) / WAVES;
  Packed packed[HELD][OWN_TILES];
#endif
  auto start = [&](u32 turn, u32 stage, int slot = 0) {
    if (turn < TURNS)
      each_copy(stage, [&](int copy, int step, Part* target) {
        const Part* source = sources[copy] + turn * TURN_STEPS * TILE_PARTS;
        held[slot][copy][step] = start_copy(target, source + step * TILE_PARTS);
      });
    close_copies();
#if BITS < 16
#pragma unroll
    for (int own = 0; own < OWN_TILES; own++) {
      const char* strip = strip_of(smaller(own * WAVES + wave(), A_TILES - 1));
      if (turn < TURNS) packed[slot][own] = fetch(strip, strip + turn * TILE_BYTES, turn / 8);
    }
#endif
  };

  if (lead > TURNS) release_next();
  await_previous();
#pragma unroll
  for (int turn = 0; turn < (COPIES_NEED_REGISTERS ? HELD : AHEAD); turn++) {
    start(turn, turn % STAGES, turn % HELD);
    keep_order();
  }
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
    await_group_products();
    pin(sums);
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
  auto add_products = [&](const Fragments& all) {
#pragma unroll
    for (int m = 0; m < M_TILES; m++)
#pragma unroll
      for (int n = 0; n < N_TILES; n++) multiply<false>(sums[m][n], all.a[n], all.b[m]);
  };
#if COPIES_NEED_REGISTERS
  // A turn lands the next one's tiles, and their registers take those of HELD turns later. Near the
  // end that is the last turn again, since a branch would make the compiler wait for every load.
  auto pass_on = [&](u32 turn, int slot) {
    const u32 stage = turn % STAGES;
    each_copy(stage, [&](int copy, int step, Part* target) { land_copy(target, held[slot][copy][step]); });
#if BITS < 16
#pragma unroll
    for (int own = 0; own < OWN_TILES; own++) {
      const u32 tile = own * WAVES + wave();
      if (A_TILES % WAVES != 0 && tile >= A_TILES) continue;
      const Share share = unpack_share(packed[slot][own]);
#pragma unroll
      for (int part = 0; part < 2; part++)
        block.stages[stage][0][tile * TILE_PARTS + swizzled(share_index(part))] = share.parts[part];
    }
#endif
    start(smaller(turn + HELD, TURNS - 1), 0, slot);
  };
  auto take = [&](u32 turn, int slot) {
    keep_order();
    shared_sync();
    pass_on(turn + 1, (slot + 1) % HELD);
    keep_order();
    add_products(read(turn));
    pin(sums);
  };
  pass_on(0, 0);
#pragma unroll 1
  for (u32 first = 0; first + HELD <= TURNS; first += HELD)
#pragma unroll
    for (int slot = 0; slot < HELD; slot++) take(first + slot, slot);
#pragma unroll
  for (int slot = 0; slot < TURNS % HELD; slot++) take(TURNS / HELD * HELD + slot, slot);
#else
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
    add_products(current);
  }
#endif
#endif
  release_next();
  const Addends addends = load_addends(product, at, 0);
  block_sync();
  finish(product, at, sums, block.partials, scales, addends);
}
