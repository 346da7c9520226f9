// One wave's running softmax over cache blocks, for up to 16 queries that share a KV head.
//
// Both products use the matrix unit, with the cache as A and the queries or weights as B. So a
// block's keys and values are read once for the whole group. Lanes `q` and `q + 16` keep the
// softmax of query `q`, and each takes half of a block's 32 keys. Scores are in powers of two.

constexpr u32 GROUP = HEADS / KV_HEADS;
constexpr int KEY_STEPS = SIZE / 32;
// The sums for a wide head would not fit in registers, so its values are taken in two slices.
constexpr u32 SLICES = SIZE > 128 ? 2 : 1, SLICE = SIZE / SLICES;
constexpr int VALUE_TILES = SLICE / 16;
constexpr int EARLY_TILES = PARTS > 2 || FP8 ? 0 : 8;
// Below any score, and finite, so that a query that has seen no key yet gives no NaN.
constexpr float FLOOR = -1e30f;

// One wave's shared memory.
struct Exchange {
  alignas(16) u16 weights[TILE];
  float scores[16][33];
  float factors[16];
};

struct Running {
  float peak, mass;
  Accumulator mixed[VALUE_TILES];
};

DEVICE const float* head_gates(const float* gates, u32 row, u32 head) {
  return gates + (u64(row) * QKV_HEADS + 2 * head + 1) * SIZE;
}

DEVICE float gated(float value, const float* gate) { return GATED ? value * sigmoid(*gate) : value; }

// Zeroes the columns from `count` on. What a cache block holds there may be NaN.
DEVICE void keep_columns(Fragment& fragment, int count) {
#pragma unroll
  for (int part = 0; part < PARTS; part++)
#pragma unroll
    for (int word = 0; word < 4; word++) {
      const int left = count - int(part_index(part) % 4 * 8 + word * 2);
      fragment.parts[part][word] &= left > 1 ? 0xffffffff : left == 1 ? 0xffff : 0;
    }
}

// `visible` is how many of the block's keys this lane's query may see, and `written` how many
// exist. Either may lie outside 0 to 32.
template <bool FEW_ROWS>
DEVICE void attend_block(Running& running, Exchange& exchange, const u16* queries,
                         const Cached* keys, const Cached* values, int visible, int written) {
  Accumulator scores[2] = {};
#pragma unroll
  for (int step = 0; step < KEY_STEPS; step++) {
    // Left to itself, the compiler loads more of a wide head than the registers hold.
    if (SIZE > 128) keep_order();
    const Fragment query = load<FEW_ROWS>(queries + step * TILE);
#pragma unroll
    for (int half = 0; half < 2; half++)
      multiply<FEW_ROWS>(scores[half], load_cached(keys + (half * KEY_STEPS + step) * TILE), query);
  }
#pragma unroll
  for (int half = 0; half < 2; half++)
#pragma unroll
    for (int e = 0; e < 8; e++) exchange.scores[b_row(e)][half * 16 + a_row(e)] = scores[half][e];
  // As many values as the registers hold load during the softmax.
  constexpr int EARLY = VALUE_TILES < EARLY_TILES ? VALUE_TILES : EARLY_TILES;
  Fragment early[VALUE_TILES];
#pragma unroll
  for (int tile = 0; tile < EARLY; tile++) early[tile] = load_cached(values + tile * TILE);
  wave_sync();

  const int query = lane() % 16, first = lane() / 16 * 16;
  const float scale = LOG2_E * inverse_sqrt(SIZE);
  float own[16], peak = running.peak, mass = 0;
#pragma unroll
  for (int key = 0; key < 16; key++) {
    own[key] = first + key < visible ? exchange.scores[query][first + key] * scale : FLOOR;
    peak = larger(peak, own[key]);
  }
  peak = larger(peak, shuffle_xor(peak, 16));
#pragma unroll
  for (int key = 0; key < 16; key++) {
    const float weight = first + key < visible ? power_of_two(own[key] - peak) : 0;
    exchange.weights[query * 32 + first + key] = narrow(weight);
    mass += weight;
  }
  const float decay = power_of_two(running.peak - peak);
  running.mass = running.mass * decay + (mass + shuffle_xor(mass, 16));
  running.peak = peak;
  if (first == 0) exchange.factors[query] = decay;
  wave_sync();

  const Fragment weights = load<FEW_ROWS>(exchange.weights);
#pragma unroll
  for (int tile = 0; tile < VALUE_TILES; tile++) {
    Fragment value = tile < EARLY ? early[tile] : load_cached(values + tile * TILE);
    // With the largest fragments, the branch would cost more registers than there are.
    if (PARTS > 2 || written < 32) keep_columns(value, written);
#pragma unroll
    for (int e = 0; e < 8; e++) running.mixed[tile][e] *= exchange.factors[b_row(e)];
    multiply<FEW_ROWS>(running.mixed[tile], value, weights);
  }
  wave_sync();
}
