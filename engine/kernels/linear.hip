// What both matrix products share: the tiling, and the finish with the norm's scale, the
// activation or the residual.
//
// Tiling: a block has K_WAVES x N_WAVES x M_WAVES waves. Each multiplies N_TILES rows of weight
// tiles by M_TILES rows of operand tiles.
// Order: wave `k` sums steps `k, k + K_WAVES, ...` of 32 inputs, and the waves are then added in
// order. So only K_WAVES affects the bits, and it depends on the phase alone.

#define PROJECT 0
#define GATED 1
#define RESIDUAL 2
#define PLAIN 3
#define UP 4
constexpr bool IS_NORMED = FINISH == PROJECT || FINISH == GATED || FINISH == UP;

constexpr int WAVES = K_WAVES * N_WAVES * M_WAVES;
constexpr int THREADS = 32 * WAVES;
constexpr int BLOCK_ROWS = 16 * M_TILES * M_WAVES, BLOCK_OUTPUTS = 16 * N_TILES * N_WAVES;
// Of one row of tiles, for each of the threads that share it.
constexpr int QUADS = (N_TILES * 2 + K_WAVES - 1) / K_WAVES;

// The rows of experts come in segments, and `outputs` are those of one expert. A block takes one segment, or a part of one.
#ifdef SEGMENT_ROWS
#define ROUTED 1
constexpr int ROWS_TAKEN = SEGMENT_ROWS < BLOCK_ROWS ? SEGMENT_ROWS : BLOCK_ROWS;
static_assert(SEGMENT_ROWS % ROWS_TAKEN == 0);
#define SEGMENTS , const Segment* segments
#define TAKE_SEGMENT(at) take_segment(segments, at, outputs, weights, rows)
#else
#define ROUTED 0
constexpr int ROWS_TAKEN = BLOCK_ROWS;
#define SEGMENTS
#define TAKE_SEGMENT(at) true
#endif
// The first product of experts learns its weights from the kernel before it, so it can load none early.
// It lets the next start only after that, so the others find the segments written.
constexpr bool AWAITS_SEGMENTS = ROUTED && (FINISH == PROJECT || FINISH == GATED);

// With PROJECT or PLAIN, rows of `out` lie `stride` apart. With RESIDUAL, `out` is the residual stream and
// `squares` is written. With UP, `gain` has the gates of each row. `ahead` and `lead` change only when memory is read.
#define PRODUCT_ARGUMENTS                                                                       \
  const u16 *operand, const char *weights, u32 rows, u32 outputs, void *out, u16 *next_operand, \
      float *squares, const float *gain, float epsilon, u32 stride, u32 ahead, u32 lead SEGMENTS
#define PRODUCT {rows, outputs, out, next_operand, squares, gain, epsilon, stride}

// One wave's sums for one row of tiles. Passing through this hides the accumulator's layout.
struct Partial { Quad of[N_TILES][16][5]; };
struct Addend { Quad residual, gain; };
struct Addends { Addend of[QUADS]; };

struct Product {
  u32 rows, outputs;
  void* out;
  u16* next_operand;
  float* squares;
  const float* gain;
  float epsilon;
  u32 stride;
};

// The first row, and the first row of weight tiles, of a block and of a wave within it.
struct Corner { u32 block_row, block_tile, row, tile; };

DEVICE u32 row_blocks(u32 rows) { return NARROW && !ROUTED ? 1 : (rows + ROWS_TAKEN - 1) / ROWS_TAKEN; }
DEVICE u32 output_blocks(u32 outputs) { return (outputs + BLOCK_OUTPUTS - 1) / BLOCK_OUTPUTS; }

// Neighbouring blocks share their weights. Those of experts share their rows, so that unused segments come last.
DEVICE Corner corner(u32 block, u32 rows, u32 outputs) {
  const u32 row_block = ROUTED ? block / output_blocks(outputs) : block % row_blocks(rows);
  const u32 output_block = ROUTED ? block % output_blocks(outputs) : block / row_blocks(rows);
  const u32 group = wave() / K_WAVES;
  return {row_block * ROWS_TAKEN, output_block * N_TILES * N_WAVES, group / N_WAVES * M_TILES * 16, group % N_WAVES * N_TILES};
}

#if ROUTED
// Moves `weights` to the expert of the block's segment, and ends `rows` with that. Returns whether the block has any.
DEVICE bool take_segment(const Segment* segments, Corner at, u32 outputs, const char*& weights, u32& rows) {
  if (AWAITS_SEGMENTS) await_previous();
  const u32 index = at.block_row / SEGMENT_ROWS;
  const FRESH Segment& segment = segments[index];
  weights += u64(segment.expert) * (outputs / 16) * STRIP_BYTES;
  rows = index * SEGMENT_ROWS + segment.rows;
  return at.block_row < rows;
}
#endif

// As `weight_strip`.
DEVICE const u16* operand_strip(const u16* operand, u32 tile, u32 rows) {
  return operand + u64(smaller(tile, (rows - 1) / 16)) * STEPS * TILE;
}

// A row's squares are summed as by a whole wave: lane `l` takes groups `l, l + 32, ...`, and the lanes are
// then added pairwise, neighbours first. Where rows outnumber waves, a lane stands for WIDTH of those.
DEVICE void compute_scales(float* scales, Product product, u32 first) {
  if (!IS_NORMED) return;
  constexpr u32 GROUPS = INPUTS / 16, LOADS = (GROUPS + 31) / 32;
  constexpr u32 WIDTH = NARROW && WAVES >= 8 ? 1 : GROUPS % 4 == 0 ? 4 : 2, LANES = 32 / WIDTH;
  // So many load before any is added, or each would wait for the one before.
  constexpr u32 AT_ONCE = LOADS * WIDTH < 20 ? LOADS : 20 / WIDTH;
  struct alignas(4 * WIDTH) Squares { float of[WIDTH]; };
  // A wave takes WIDTH rows at once. Those of a segment seldom fill a block.
  const u32 live = (product.rows - first + WIDTH - 1) / WIDTH * WIDTH, own_group = lane() % LANES * WIDTH;
  const u32 end = WIDTH == 1 ? live : ROUTED ? smaller(live, BLOCK_ROWS) : BLOCK_ROWS;
#pragma unroll 1
  for (u32 row = thread_index() / LANES; row < end; row += THREADS / LANES) {
    const float* squares = product.squares + u64(smaller(first + row, product.rows - 1)) * GROUPS + own_group;
    Squares sums = {};
#pragma unroll 1
    for (u32 start = 0; start < GROUPS; start += 32 * AT_ONCE) {
      Squares own[AT_ONCE] = {};
#pragma unroll
      for (u32 i = 0; i < AT_ONCE; i++)
        if (GROUPS % (32 * AT_ONCE) == 0 || start + 32 * i + own_group < GROUPS)
          own[i] = *(const Squares*)(squares + start + 32 * i);
      keep_order();
#pragma unroll
      for (u32 i = 0; i < AT_ONCE * WIDTH; i++) sums.of[i % WIDTH] += own[i / WIDTH].of[i % WIDTH];
    }
#pragma unroll
    for (u32 apart = 1; apart < 32; apart *= 2)
#pragma unroll
      for (u32 i = 0; i < WIDTH; i += 2 * apart)
        sums.of[i] += apart < WIDTH ? sums.of[(i + apart) % WIDTH] : shuffle_xor(sums.of[i], apart / WIDTH);
    if (own_group == 0) scales[row] = inverse_rms(sums.of[0], INPUTS, product.epsilon);
  }
}

// Where one of a thread's quads lies: tile `n`, its row `j` and quad `i`, and the same in the result.
struct Place { u32 n, j, i, row, column; bool live; };

DEVICE Place place(Product product, Corner at, int m, int quad) {
  const u32 item = quad * 32 * K_WAVES + thread_index() % (32 * K_WAVES);
  const u32 n = item / 64, j = item / 4 % 16, i = item % 4;
  const u32 row = at.block_row + at.row + m * 16 + j;
  const u32 column = (at.block_tile + at.tile + n) * 16 + i * 4;
  return {n, j, i, row, column, n < N_TILES && row < product.rows && column < product.outputs};
}

DEVICE Addends load_addends(Product product, Corner at, int m) {
  Addends addends = {};
#pragma unroll
  for (int quad = 0; quad < QUADS; quad++) {
    const Place own = place(product, at, m, quad);
    if (FINISH != RESIDUAL || !own.live) continue;
    const float* residual = (const float*)product.out + u64(own.row) * product.outputs;
    addends.of[quad] = {*(const Quad*)(residual + own.column), load_gain(product.gain, own.column)};
  }
  return addends;
}

DEVICE float activate(float gate, float up) { return gate * sigmoid(gate) * up; }

DEVICE void store(Product product, Place own, Quad sum, float scale, Addend addend) {
#pragma unroll
  for (int c = 0; c < 4; c++) {
    if (FINISH == RESIDUAL) sum.of[c] += addend.residual.of[c];
    else sum.of[c] *= scale;
  }
#if FINISH == PROJECT || FINISH == PLAIN
  float* target = (float*)product.out + u64(own.row) * product.stride + own.column;
  if (!own.live) return;
  if ((product.outputs | product.stride | u64(product.out) / 4) % 4 == 0) {
    *(Quad*)target = sum;
    return;
  }
#pragma unroll
  for (int c = 0; c < 4; c++)
    if (own.column + c < product.outputs) target[c] = sum.of[c];
#elif FINISH == GATED
  // A weight tile holds eight gate rows, then their eight up rows.
#pragma unroll
  for (int c = 0; c < 4; c++) sum.of[c] = activate(sum.of[c], shuffle_xor(sum.of[c], 2));
  const u64 index = tiled(own.row, own.column / 16 * 8 + own.i * 4, product.outputs / 2);
  if (own.live && own.i < 2) store_narrowed((u16*)product.out + index, sum);
#elif FINISH == UP
  if (!own.live) return;
  const Quad gates = *(const Quad*)(product.gain + u64(own.row) * product.outputs + own.column);
#pragma unroll
  for (int c = 0; c < 4; c++) sum.of[c] = activate(gates.of[c], sum.of[c]);
  store_narrowed((u16*)product.out + tiled(own.row, own.column, product.outputs), sum);
#else
  write_stream({(float*)product.out, product.next_operand, product.squares}, own.live, own.row,
               own.column, product.outputs, sum, addend.gain);
#endif
}

// The waves that share a sum meet here.
DEVICE void sum_sync() { K_WAVES == 1 ? wave_sync() : block_sync(); }

// `first` holds the addends of the first row of tiles, so that they can load early. With one K_WAVE,
// the caller has waited for the scales.
DEVICE void finish(Product product, Corner at, const Accumulator (&sums)[M_TILES][N_TILES],
                   Partial* partials, const float* scales, Addends first) {
  Addends next = first;
#pragma unroll
  for (int m = 0; m < M_TILES; m++) {
    const Addends addends = m == 0 || QUADS <= 4 ? next : load_addends(product, at, m);
    if (m + 1 < M_TILES && QUADS <= 4) next = load_addends(product, at, m + 1);
    if (m > 0) sum_sync();
#pragma unroll
    for (int n = 0; n < N_TILES; n++)
#pragma unroll
      for (int e = 0; e < 8; e++)
        partials[wave()].of[n][b_row(e)][a_row(e) / 4].of[a_row(e) % 4] =
            sums[m][n][e] / WEIGHT_UNIT;
    sum_sync();

#pragma unroll
    for (int quad = 0; quad < QUADS; quad++) {
      const Place own = place(product, at, m, quad);
      if (own.n >= N_TILES) continue;
      Quad sum = {};
#pragma unroll
      for (int k = 0; k < K_WAVES; k++) {
        const Quad part = partials[wave() / K_WAVES * K_WAVES + k].of[own.n][own.j][own.i];
#pragma unroll
        for (int c = 0; c < 4; c++) sum.of[c] += part.of[c];
      }
      const float scale = IS_NORMED ? scales[own.row - at.block_row] : 1;
      store(product, own, sum, scale, addends.of[quad]);
    }
  }
}
