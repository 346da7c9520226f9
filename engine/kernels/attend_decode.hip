// Attention for generated rows.
//
// Tiling: a sequence is cut into splits of WAVES cache blocks, one block to a wave. `spread`
// thread blocks share the splits of one row and KV head, and the last to finish combines them.
// Order: waves within a split, then splits, each in order. Neither depends on `spread`.
// Bytes: each key and value once. On an H100 that is slower if they are first fetched into the cache.
//
// After `rotary.hip`, this also does the work of `rope`. Each thread block then makes its own queries,
// and the one that has the last split writes the new key and value.

#ifdef ROTARY
#define FUSED_ARGUMENTS , ROTARY_ARGUMENTS
#else
#define FUSED_ARGUMENTS
#endif

constexpr u32 THREADS = 32 * WAVES;
constexpr u32 SPLIT_TOKENS = WAVES * BLOCK_TOKENS;
// A partial result: the mixed values of one head, then its peak and its mass.
constexpr u32 PEAK = SIZE, MASS = SIZE + 1, PARTIAL = SIZE + 2;
constexpr int EARLY_TILES = PARTS > 2 || FP8 ? 0 : 8;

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

// Both products use the matrix unit, with the cache as A and the queries or weights as B. Lanes `q`
// and `q + 16` keep the softmax of query `q`, and each takes half of a block's 32 keys.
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
  const float scale = score_scale();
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

struct Merged { float peak, mass, mixed; };

// Of `count` partial results that lie `GROUP * PARTIAL` apart. CHUNK of them load at once.
template <int CHUNK, class Float>
DEVICE Merged merge(const Float* partials, u32 count, u32 dimension) {
  Merged all = {FLOOR, 0, 0};
  for (u32 start = 0; start < count; start += CHUNK) {
    Merged chunk[CHUNK];
    float peak = all.peak;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      const Float* partial = partials + smaller(start + i, count - 1) * GROUP * PARTIAL;
      chunk[i] = {partial[PEAK], partial[MASS], partial[dimension]};
    }
#pragma unroll
    for (int i = 0; i < CHUNK; i++) peak = larger(peak, chunk[i].peak);
    const float decay = power_of_two(all.peak - peak);
    all = {peak, all.mass * decay, all.mixed * decay};
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      const float weight = start + i < count ? power_of_two(chunk[i].peak - peak) : 0;
      all.mass += weight * chunk[i].mass;
      all.mixed += weight * chunk[i].mixed;
    }
  }
  return all;
}

KERNEL(THREADS) attend_decode(const Row* rows, const u32* tables, u32 table_width,
                              const float* queries, const float* gates, Cached* keys,
                              Cached* values, u16* out, u32 spread, float* partials,
                              u32* tickets FUSED_ARGUMENTS) {
  SHARED Part query_parts[KEY_STEPS * TILE / 8];
  SHARED Exchange exchanges[WAVES];
  SHARED float per_wave[WAVES][GROUP][PARTIAL];
  const u32 pair = block_index() / spread, index = pair / KV_HEADS, kv_head = pair % KV_HEADS;
  const Row row = rows[index];
  // A padding row has one empty split, and so writes zeros.
  const u32 splits = row.length == 0 ? 1 : (row.length + SPLIT_TOKENS - 1) / SPLIT_TOKENS;
  if (block_index() % spread >= splits) return;

  // The page of this wave's block in a split, and how many of its keys exist.
  u64 page = 0;
  auto find = [&](u32 split) {
    const u32 block = split * WAVES + wave();
    const int left = int(row.length) - int(block * BLOCK_TOKENS);
    if (left <= 0) return left;
    page = cache_page(tables[row.table * table_width + block], kv_head, KV_HEADS, SIZE);
    return left;
  };
  int left = find(block_index() % spread);
  release_next();

  u16* query_tiles = (u16*)query_parts;
#ifdef ROTARY
  for (u32 i = GROUP * SIZE + thread_index() * 4; i < 16 * SIZE; i += THREADS * 4)
    store_narrowed(query_tiles + tiled(i / SIZE, i % SIZE, SIZE), {});
  const bool has_last_split = (splits - 1) % spread == block_index() % spread;
  for (u32 own = wave(); own < (has_last_split ? GROUP + 2 : GROUP); own += WAVES) {
    const u32 head = own < GROUP ? kv_head * GROUP + own : HEADS + (own - GROUP) * KV_HEADS + kv_head;
    rotate_head(ROTARY, row, index, head, keys, values,
                [&](u32 dimension, float value) { query_tiles[tiled(own, dimension, SIZE)] = narrow(value); });
  }
  await_previous();
#else
  await_previous();
  for (u32 i = thread_index() * 4; i < 16 * SIZE; i += THREADS * 4) {
    Quad query = {};
    if (i < GROUP * SIZE) query = *(const Quad*)(queries + u64(pair) * GROUP * SIZE + i);
    store_narrowed(query_tiles + tiled(i / SIZE, i % SIZE, SIZE), query);
  }
#endif
  auto store = [&](u32 i, Merged all) {
    float value = row.length == 0 ? 0 : all.mixed / all.mass;
    value = gated(value, head_gates(gates, index, kv_head * GROUP + i / SIZE) + i % SIZE);
    out[tiled(index, kv_head * GROUP * SIZE + i, HEADS * SIZE)] = narrow(value);
  };
  float* mine = partials + u64(pair) * ((table_width + WAVES - 1) / WAVES) * GROUP * PARTIAL;

  for (u32 split = block_index() % spread; split < splits; split += spread) {
    block_sync();
#pragma unroll 1
    for (u32 slice = 0; slice < SIZE; slice += SLICE) {
      Running running = {FLOOR, 0, {}};
      if (left > 0)
        attend_block<GROUP <= 8>(running, exchanges[wave()], query_tiles, keys + page,
                                 values + page + slice * BLOCK_TOKENS, left, left);
      if (slice + SLICE == SIZE) left = find(split + spread);
#pragma unroll
      for (int tile = 0; tile < VALUE_TILES; tile++)
#pragma unroll
        for (int e = 0; e < 8; e++)
          if (b_row(e) < GROUP)
            per_wave[wave()][b_row(e)][slice + tile * 16 + a_row(e)] = running.mixed[tile][e];
      if (lane() < GROUP) {
        per_wave[wave()][lane()][PEAK] = running.peak;
        per_wave[wave()][lane()][MASS] = running.mass;
      }
    }
    block_sync();

    for (u32 i = thread_index(); i < GROUP * SIZE; i += THREADS) {
      const Merged all = merge<WAVES>(&per_wave[0][0][0] + i / SIZE * PARTIAL, WAVES, i % SIZE);
      float* partial = mine + (split * GROUP + i / SIZE) * PARTIAL;
      if (splits == 1) {
        store(i, all);
        continue;
      }
      partial[i % SIZE] = all.mixed;
      if (i % SIZE == 0) partial[PEAK] = all.peak, partial[MASS] = all.mass;
    }
  }
  if (splits == 1) return;

  if (!is_last(tickets + pair, smaller(splits, spread))) return;
  for (u32 i = thread_index(); i < GROUP * SIZE; i += THREADS)
    store(i, merge<20>((const FRESH float*)mine + i / SIZE * PARTIAL, splits, i % SIZE));
}
