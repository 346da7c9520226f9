// The product for few rows, and for quantised weights: tiles go straight from memory to registers,
// in a ring of loads, and are unpacked there.
//
// The first weights load while the kernel before this one ends, and the cache is kept `ahead`
// turns in front of the ring. The next kernel may start `lead` turns before this one ends.
// Bytes: each weight once for each block of rows, and the operand once for each block of outputs.
// So at 32 rows a block reads as much operand from L2 as it does weights. The loads carry no hint
// to leave L2 early, since on an H100 that gains nothing.

constexpr int TURNS = (STEPS + K_WAVES - 1) / K_WAVES;
// Larger fragments get a shorter ring, so that it takes the same registers.
constexpr int RING = DEPTH * 2 / PARTS;
constexpr int TURN = K_WAVES * TILE, TURN_BYTES = K_WAVES * TILE_BYTES;
// Unpacking bounds a quantised decode step, so these turns are unpacked while the kernel before ends.
// No loop is then left, which only a product of moderate width can afford.
constexpr bool UNPACKS_EARLY = KERNELS_OVERLAP && !AWAITS_SEGMENTS && BITS < 16 && K_WAVES > 1 && STEPS / K_WAVES >= RING && TURNS <= 64;
constexpr int EARLY = !UNPACKS_EARLY ? 0 : N_TILES > 1 || !NARROW && RING <= 4 ? 2 : RING < 4 ? RING : 4;
// A few rows of operand come from L1 or L2, and so leave registers for more weights.
constexpr int OPERAND_RING = UNPACKS_EARLY && NARROW && RING > 2 ? (RING + 1) / 2 : RING;
// So many turns come in whole rounds of the ring, with every wave's refill in range.
constexpr int STEADY = UNPACKS_EARLY || STEPS / K_WAVES < RING ? 0 : (STEPS / K_WAVES / RING - 1) * RING;

DEVICE void multiply_directly(Product product, Corner at, const u16* operand, const char* weights, u32 ahead,
                              u32 lead, Partial* partials, float* scales) {
  const u32 rows = product.rows, outputs = product.outputs;
  const u32 k = wave() % K_WAVES, first_row = at.block_row + at.row;
  const u32 turns = STEPS % K_WAVES == 0 ? TURNS : (STEPS + K_WAVES - 1 - k) / K_WAVES;
  const char *strips[N_TILES], *a[N_TILES];
  const u16* b[M_TILES];
#pragma unroll
  for (int n = 0; n < N_TILES; n++) {
    strips[n] = weight_strip(weights, at.block_tile + at.tile + n, outputs);
    a[n] = strips[n] + k * TILE_BYTES;
  }
#pragma unroll
  for (int m = 0; m < M_TILES; m++)
    b[m] = operand_strip(operand, first_row / 16 + m, rows) + k * TILE;

  // These count turns from `start`, where `a` and `b` stand.
  Packed ring_a[RING][N_TILES];
  Fragment ring_b[OPERAND_RING][M_TILES];
  auto fetch_weights = [&](u32 start, int turn) {
#pragma unroll
    for (int n = 0; n < N_TILES; n++)
      ring_a[turn % RING][n] =
          fetch(strips[n], a[n] + turn * TURN_BYTES, (start + turn) / (8 / K_WAVES));
  };
  auto fetch_operand = [&](int turn) {
#pragma unroll
    for (int m = 0; m < M_TILES; m++)
      ring_b[turn % OPERAND_RING][m] = load<NARROW, STAGEABLE>(b[m] + turn * TURN, ROUTED ? rows - first_row - 16 * m : NARROW ? rows : 16);
  };
  auto prefetch = [&](int first, int turn) {
#pragma unroll
    for (int n = 0; n < N_TILES; n++)
      prefetch_bytes<TILE_BYTES>(a[n] + first * TURN_BYTES + turn * TURN_BYTES);
  };

#pragma unroll
  for (int turn = 0; turn < RING; turn++)
    if (turn < turns) fetch_weights(0, turn);
#if BITS == 16
#pragma unroll 1
  for (int turn = RING; turn < smaller(RING + ahead, turns); turn++) prefetch(turn, 0);
#else
  // Unpacking leaves no time to ask tile by tile, so any `ahead` fetches whole strips.
#pragma unroll
  for (int n = 0; n < N_TILES; n++)
    if (ahead > 0 && k == 0) prefetch_bytes<STRIP_BYTES>(strips[n]);
#endif
  if (lead > TURNS) release_next();
  Fragment early[EARLY + 1][N_TILES];
#pragma unroll
  for (int turn = 0; turn < EARLY; turn++) {
#pragma unroll
    for (int n = 0; n < N_TILES; n++) early[turn][n] = settled(unpack(ring_a[turn][n]));
    if (turn + RING < turns) fetch_weights(0, turn + RING);
  }
  await_previous();
#pragma unroll
  for (int turn = 0; turn < OPERAND_RING; turn++)
    if (turn < turns) fetch_operand(turn);
  const Addends addends = load_addends(product, at, 0);
  compute_scales(scales, product, at.block_row);

  Accumulator sums[M_TILES][N_TILES] = {};
  // This saves AMD's code a trip to memory.
  if (IS_NORMED && !NARROW) pin(sums);
  auto take = [&](int start, int turn, bool refill) {
    if (start + turn + lead == TURNS) release_next();
    if (BITS == 16 && ahead > 0 && start + turn + RING + ahead < turns) prefetch(ahead, turn + RING);
#pragma unroll
    for (int n = 0; n < N_TILES; n++) {
      const Fragment tile = turn < EARLY ? early[smaller(turn, EARLY)][n] : unpack(ring_a[turn % RING][n]);
#pragma unroll
      for (int m = 0; m < M_TILES; m++) multiply<NARROW>(sums[m][n], tile, ring_b[turn % OPERAND_RING][m]);
    }
    if (refill && turn >= EARLY) fetch_weights(start, turn + RING);
    if (refill || start + turn + OPERAND_RING < turns) fetch_operand(turn + OPERAND_RING);
    // Left to mix these turns, AMD's compiler takes 7% more cycles. With a residual it takes fewer.
    if (IS_NORMED && BITS < 16 && M_TILES == 1) keep_order();
  };
#pragma unroll 1
  for (int start = 0; start < STEADY; start += RING) {
#pragma unroll
    for (int turn = 0; turn < RING; turn++) take(start, turn, true);
#pragma unroll
    for (int n = 0; n < N_TILES; n++) a[n] += RING * TURN_BYTES;
#pragma unroll
    for (int m = 0; m < M_TILES; m++) b[m] += RING * TURN;
  }
#pragma unroll
  for (int turn = 0; turn < TURNS - STEADY; turn++)
    if (STEADY + turn < turns) take(STEADY, turn, STEADY + turn + RING < turns);
  release_next();
  if (K_WAVES == 1) block_sync();
  finish(product, at, sums, partials, scales, addends);
}

#ifndef PAIRED
KERNEL(THREADS) linear_direct(PRODUCT_ARGUMENTS) {
  SHARED Partial partials[WAVES];
  SHARED float scales[BLOCK_ROWS];
  const Corner at = corner(block_index(), rows, outputs);
  if (!TAKE_SEGMENT(at)) return;
  multiply_directly(PRODUCT, at, operand, weights, ahead, lead, partials, scales);
}
#endif
