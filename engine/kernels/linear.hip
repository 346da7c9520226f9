// operand x weights, with the norm's scale, the activation or the residual fused on.
//
// Tiling: a block has K_WAVES x N_WAVES x M_WAVES waves. Each multiplies N_TILES rows of weight
// tiles by M_TILES rows of operand tiles, straight from memory, with a ring of loads in flight.
// Order: wave `k` sums steps `k, k + K_WAVES, ...` of 32 inputs, and the waves are then added in
// order. So only K_WAVES affects the bits, and it depends on the phase alone.
// Bytes: each weight once for each block of rows, and the operand once for each block of outputs.

#define PROJECT 0
#define GATED 1
#define RESIDUAL 2

constexpr int GROUPS = N_WAVES * M_WAVES;
constexpr int THREADS = 32 * K_WAVES * GROUPS;
constexpr int STEPS = INPUTS / 32;
constexpr int TURNS = (STEPS + K_WAVES - 1) / K_WAVES;
constexpr int BLOCK_ROWS = 16 * M_TILES * M_WAVES;
// Larger fragments get a shorter ring, so that it takes the same registers.
constexpr int RING = DEPTH * 2 / PARTS;

DEVICE Fragment load_weights(const u16* tile) {
  // Several waves of a prefill block read the same weights, so those should stay in the cache.
  if (M_WAVES > 1) return load(tile);
  Fragment fragment;
#pragma unroll
  for (int part = 0; part < PARTS; part++)
    fragment.parts[part] = load_once((const Part*)tile + part_index(part));
  return fragment;
}

// Eight lanes to a row.
DEVICE void compute_scales(float* scales, const float* squares, u32 first, u32 rows, float epsilon) {
  for (u32 row = thread_index() / 8; row < BLOCK_ROWS; row += THREADS / 8) {
    float sum = 0;
    if (first + row < rows) {
#pragma unroll 20
      for (u32 group = lane() % 8; group < INPUTS / 16; group += 8)
        sum += squares[u64(first + row) * (INPUTS / 16) + group];
    }
    sum = lane_sum<8>(sum);
    if (lane() % 8 == 0) scales[row] = inverse_rms(sum, INPUTS, epsilon);
  }
}

KERNEL(THREADS) linear(const u16* operand, const u16* weights, u32 rows, u32 outputs,
#if FINISH == RESIDUAL
                       float* residual, u16* next_operand, float* next_squares, const float* gain
#else
                       const float* squares, float epsilon, void* out
#endif
) {
  SHARED float partial[GROUPS][K_WAVES][N_TILES][16][17];
  const u32 row_blocks = (rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
  const u32 first_row = block_index() % row_blocks * BLOCK_ROWS;
  const u32 first_tile = block_index() / row_blocks * N_TILES * N_WAVES;
  const u32 k = wave() % K_WAVES, group = wave() / K_WAVES;
  const u32 wave_row = first_row + group / N_WAVES * M_TILES * 16;
  const u16* a = weights + (u64(first_tile + group % N_WAVES * N_TILES) * STEPS + k) * TILE;
  const u16* b = operand + (u64(wave_row / 16) * STEPS + k) * TILE;
  const int turns = wave_row < rows ? (STEPS - int(k) + K_WAVES - 1) / K_WAVES : 0;

  Fragment ring_a[RING][N_TILES], ring_b[RING][M_TILES];
  auto fetch = [&](int place, int turn) {
    if (turn >= turns) return;
#pragma unroll
    for (int n = 0; n < N_TILES; n++)
      ring_a[place][n] = load_weights(a + (n * STEPS + turn * K_WAVES) * TILE);
#pragma unroll
    for (int m = 0; m < M_TILES; m++)
      ring_b[place][m] = load<NARROW>(b + (m * STEPS + turn * K_WAVES) * TILE);
  };
#pragma unroll
  for (int place = 0; place < RING; place++) fetch(place, place);

#if FINISH != RESIDUAL
  SHARED float scales[BLOCK_ROWS];
  compute_scales(scales, squares, first_row, rows, epsilon);
#endif

  Accumulator sums[M_TILES][N_TILES] = {};
#pragma unroll 1
  for (int start = 0; start < TURNS; start += RING) {
#pragma unroll
    for (int place = 0; place < RING; place++) {
      if (start + place >= turns) continue;
#pragma unroll
      for (int m = 0; m < M_TILES; m++)
#pragma unroll
        for (int n = 0; n < N_TILES; n++)
          multiply<NARROW>(sums[m][n], ring_a[place][n], ring_b[place][m]);
      fetch(place, start + place + RING);
    }
  }

  // Results pass through shared memory, which adds the waves and hides the accumulator's layout.
#pragma unroll
  for (int m = 0; m < M_TILES; m++) {
    if (m > 0) block_sync();
#pragma unroll
    for (int n = 0; n < N_TILES; n++)
#pragma unroll
      for (int e = 0; e < 8; e++) partial[group][k][n][b_row(e)][a_row(e)] = sums[m][n][e];
    block_sync();

    for (u32 item = thread_index(); item < GROUPS * N_TILES * 256; item += THREADS) {
      const u32 i = item % 16, j = item / 16 % 16, n = item / 256 % N_TILES;
      const u32 g = item / 256 / N_TILES;
      const u32 local_row = (g / N_WAVES * M_TILES + m) * 16 + j, row = first_row + local_row;
      const u32 tile = first_tile + g % N_WAVES * N_TILES + n, column = tile * 16 + i;
      const bool live = row < rows && column < outputs;
      float sum = 0;
#pragma unroll
      for (int w = 0; w < K_WAVES; w++) sum += partial[g][w][n][j][i];
#if FINISH == PROJECT
      if (live) ((float*)out)[u64(row) * outputs + column] = sum * scales[local_row];
#elif FINISH == GATED
      // A weight tile holds eight gate rows, then their eight up rows.
      const float gate = sum * scales[local_row], up = shuffle_xor(gate, 8);
      const float activated = gate / (1 + power_of_two(-gate * LOG2_E)) * up;
      if (live && i < 8) ((u16*)out)[tiled(row, tile * 8 + i, outputs / 2)] = narrow(activated);
#else
      if (live) sum += residual[u64(row) * outputs + column];
      write_stream({residual, next_operand, next_squares, gain}, live, row, column, outputs, sum);
#endif
    }
  }
}
