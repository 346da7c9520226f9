// The product for few rows: tiles go straight from memory to registers, in a ring of loads.
//
// The first weights load while the kernel before this one ends, and the cache is kept `ahead`
// turns in front of the ring. The next kernel may start `lead` turns before this one ends.
// Bytes: each weight once for each block of rows, and the operand once for each block of outputs.

constexpr int TURNS = (STEPS + K_WAVES - 1) / K_WAVES;
// Larger fragments get a shorter ring, so that it takes the same registers.
constexpr int RING = DEPTH * 2 / PARTS;
constexpr int TURN = K_WAVES * TILE;
// So many turns come in whole rounds of the ring, with every wave's refill in range.
constexpr int STEADY = STEPS / K_WAVES < RING ? 0 : (STEPS / K_WAVES / RING - 1) * RING;

KERNEL(THREADS) linear_direct(PRODUCT_ARGUMENTS) {
  SHARED Partial partials[WAVES];
  SHARED float scales[BLOCK_ROWS];
  const Product product = PRODUCT;
  const Corner at = corner(rows);
  const u32 k = wave() % K_WAVES, first_row = at.block_row + at.row;
  const u32 turns = STEPS % K_WAVES == 0 ? TURNS : (STEPS + K_WAVES - 1 - k) / K_WAVES;
  const u16 *a[N_TILES], *b[M_TILES];
#pragma unroll
  for (int n = 0; n < N_TILES; n++)
    a[n] = tile_row(weights, at.block_tile + at.tile + n, outputs) + k * TILE;
#pragma unroll
  for (int m = 0; m < M_TILES; m++) b[m] = tile_row(operand, first_row / 16 + m, rows) + k * TILE;

  // These count turns from where `a` and `b` stand.
  Fragment ring_a[RING][N_TILES], ring_b[RING][M_TILES];
  auto fetch_weights = [&](int turn) {
#pragma unroll
    for (int n = 0; n < N_TILES; n++)
#pragma unroll
      for (int part = 0; part < PARTS; part++)
        ring_a[turn % RING][n].parts[part] =
            load_once((const Part*)(a[n] + turn * TURN) + part_index(part));
  };
  auto fetch_operand = [&](int turn) {
#pragma unroll
    for (int m = 0; m < M_TILES; m++)
      ring_b[turn % RING][m] = load<NARROW>(b[m] + turn * TURN, NARROW ? rows : 16);
  };
  auto prefetch = [&](int first, int turn) {
#pragma unroll
    for (int n = 0; n < N_TILES; n++) prefetch_tile(a[n] + first * TURN + turn * TURN);
  };

#pragma unroll
  for (int turn = 0; turn < RING; turn++)
    if (turn < turns) fetch_weights(turn);
#pragma unroll 1
  for (int turn = RING; turn < smaller(RING + ahead, turns); turn++) prefetch(turn, 0);
  if (lead > TURNS) release_next();
  await_previous();
#pragma unroll
  for (int turn = 0; turn < RING; turn++)
    if (turn < turns) fetch_operand(turn);
  const Addends addends = load_addends(product, at, 0);
  compute_scales(scales, product, at.block_row);

  Accumulator sums[M_TILES][N_TILES] = {};
  auto take = [&](int start, int turn, bool refill) {
    if (start + turn + lead == TURNS) release_next();
    if (ahead > 0 && start + turn + RING + ahead < turns) prefetch(ahead, turn + RING);
#pragma unroll
    for (int m = 0; m < M_TILES; m++)
#pragma unroll
      for (int n = 0; n < N_TILES; n++)
        multiply<NARROW>(sums[m][n], ring_a[turn % RING][n], ring_b[turn % RING][m]);
    if (refill) fetch_weights(turn + RING), fetch_operand(turn + RING);
  };
#pragma unroll 1
  for (int start = 0; start < STEADY; start += RING) {
#pragma unroll
    for (int turn = 0; turn < RING; turn++) take(start, turn, true);
#pragma unroll
    for (int n = 0; n < N_TILES; n++) a[n] += RING * TURN;
#pragma unroll
    for (int m = 0; m < M_TILES; m++) b[m] += RING * TURN;
  }
#pragma unroll
  for (int turn = 0; turn < TURNS - STEADY; turn++)
    if (STEADY + turn < turns) take(STEADY, turn, STEADY + turn + RING < turns);
  release_next();
  finish(product, at, sums, partials, scales, addends);
}
