// Attention for generated rows.
//
// Tiling: a sequence is cut into splits of WAVES cache blocks, one block to a wave. `spread`
// thread blocks share the splits of one row and KV head, and the last to finish combines them.
// Any further waves, up to ALL_WAVES, only help with the queries and the combining.
// Order: waves within a split, then splits, each in order. Neither depends on `spread` or ALL_WAVES.
// Bytes: each key and value once. Those of a single split are fetched into L2 while the kernel before ends.
// For longer sequences that is slower on an H100.
//
// After `rotary.hip`, this also does the work of `rope`. Each thread block then makes its own queries,
// and the one that has the last split writes the new key and value.

#ifdef ROTARY
#define FUSED_ARGUMENTS , ROTARY_ARGUMENTS
#else
#define FUSED_ARGUMENTS
#endif

constexpr u32 THREADS = 32 * ALL_WAVES;
constexpr u32 SPLIT_TOKENS = WAVES * BLOCK_TOKENS;
constexpr int PAGE_BYTES = BLOCK_TOKENS * SIZE * sizeof(Cached);
// A partial result: the mixed values of one head, then its peak and its mass.
constexpr u32 PEAK = SIZE, MASS = SIZE + 1, PARTIAL = SIZE + 2;
constexpr int EARLY_TILES = PARTS > 2 || FP8 ? 0 : 8;

// The queries, padded to a power of two. So many lanes share the softmax of each.
constexpr u32 QUERIES = GROUP > 8 ? 16 : GROUP > 4 ? 8 : GROUP > 2 ? 4 : 2, QUERY_LANES = 32 / QUERIES;
constexpr bool FEW_QUERIES = QUERIES < 16;

// One wave's shared memory.
struct Exchange {
  alignas(16) u16 weights[QUERIES * BLOCK_TOKENS];
  float scores[QUERIES][BLOCK_TOKENS + 1];
};

// One cache block's share of a slice. The peak and the mass are those of query `lane / QUERY_LANES`.
struct Attended {
  float peak, mass;
  Accumulator mixed[VALUE_TILES];
};

// Both products use the matrix unit, with the cache as A and the queries or weights as B. `written` is
// how many of the block's keys exist, or more if all do. With a few short rows, one wave's instructions
// here are most of the kernel's time.
DEVICE Attended attend_block(Exchange& exchange, const u16* queries, const Cached* keys,
                             const Cached* values, int written) {
  Accumulator scores[2][1] = {};
#pragma unroll
  for (int step = 0; step < KEY_STEPS; step++) {
    // Left to itself, the compiler loads more of a wide head than the registers hold.
    if (SIZE > 128) keep_order();
    const Fragment query = load<FEW_QUERIES>(queries + step * TILE, GROUP);
#pragma unroll
    for (int half = 0; half < 2; half++)
      multiply<FEW_QUERIES>(scores[half][0], load_cached(keys + (half * KEY_STEPS + step) * TILE), query);
  }
  // AMD's compiler would otherwise move the products into the branch below, which only some lanes take.
  pin(scores);
#pragma unroll
  for (int half = 0; half < 2; half++)
#pragma unroll
    for (int e = 0; e < 8; e++)
      if (b_row(e) < QUERIES) exchange.scores[b_row(e)][half * 16 + a_row(e)] = scores[half][0][e];
  // As many values as the registers hold load during the softmax.
  constexpr int EARLY = VALUE_TILES < EARLY_TILES ? VALUE_TILES : EARLY_TILES;
  Fragment early[VALUE_TILES];
#pragma unroll
  for (int tile = 0; tile < EARLY; tile++) early[tile] = load_cached(values + tile * TILE);
  wave_sync();

  const int query = lane() / QUERY_LANES, first = lane() % QUERY_LANES * QUERIES;
  Attended block = {FLOOR};
  float own[QUERIES];
#pragma unroll
  for (int key = 0; key < QUERIES; key++) {
    const float score = exchange.scores[query][first + key] * score_scale();
    own[key] = first + key < written ? score : FLOOR;
    block.peak = maximum(block.peak, own[key]);
  }
#pragma unroll
  for (u32 mask = 1; mask < QUERY_LANES; mask *= 2) block.peak = maximum(block.peak, shuffle_xor(block.peak, mask));
#pragma unroll
  for (int key = 0; key < QUERIES; key++) {
    const float weight = power_of_two(own[key] - block.peak);
    exchange.weights[lane() * QUERIES + key] = narrow(weight);
    block.mass += weight;
  }
  wave_sync();
  block.mass = lane_sum<QUERY_LANES>(block.mass);

  const Fragment weights = load<FEW_QUERIES>(exchange.weights, GROUP);
#pragma unroll
  for (int tile = 0; tile < VALUE_TILES; tile++) {
    Fragment value = tile < EARLY ? early[tile] : load_cached(values + tile * TILE);
    keep_columns(value, written);
    multiply<FEW_QUERIES>(block.mixed[tile], value, weights);
  }
  wave_sync();
  return block;
}

// Two adjacent dimensions of one head.
struct Merged { float peak, mass, low, high; };

// Of `count` partial results that lie `GROUP * PARTIAL` apart. CHUNK of them load at once.
template <int CHUNK, class Float>
DEVICE Merged merge(const Float* partials, u32 count, u32 dimension) {
  Merged all = {FLOOR};
  for (u32 start = 0; start < count; start += CHUNK) {
    Merged chunk[CHUNK];
    float peak = all.peak;
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      const Float* partial = partials + smaller(start + i, count - 1) * (GROUP * PARTIAL);
      chunk[i] = {partial[PEAK], partial[MASS], partial[dimension], partial[dimension + 1]};
    }
#pragma unroll
    for (int i = 0; i < CHUNK; i++) peak = maximum(peak, chunk[i].peak);
    const float decay = start == 0 ? 0 : power_of_two(all.peak - peak);
    all = {peak, all.mass * decay, all.low * decay, all.high * decay};
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      const float weight = start + i < count ? power_of_two(chunk[i].peak - peak) : 0;
      all.mass = multiply_add(weight, chunk[i].mass, all.mass);
      all.low = multiply_add(weight, chunk[i].low, all.low);
      all.high = multiply_add(weight, chunk[i].high, all.high);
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
  const bool attends = ALL_WAVES == WAVES || wave() < WAVES;
  auto find = [&](u32 split) {
    const u32 block = split * WAVES + wave();
    const int left = int(row.length) - int(block * BLOCK_TOKENS);
    if (left <= 0) return left;
    page = cache_page(tables[row.table * table_width + block], kv_head, KV_HEADS, SIZE);
    return left;
  };
  int left = attends ? find(block_index() % spread) : 0;
  if (left > 0 && splits == 1) prefetch_bytes<PAGE_BYTES>(keys + page), prefetch_bytes<PAGE_BYTES>(values + page);
  release_next();

  u16* query_tiles = (u16*)query_parts;
#ifdef ROTARY
  const bool has_last_split = (splits - 1) % spread == block_index() % spread;
  for (u32 own = wave(); own < (has_last_split ? GROUP + 2 : GROUP); own += ALL_WAVES) {
    const u32 head = own < GROUP ? kv_head * GROUP + own : HEADS + (own - GROUP) * KV_HEADS + kv_head;
    rotate_head(ROTARY, row, index, head, keys, values,
                [&](u32 dimension, float value) { query_tiles[tiled(own, dimension, SIZE)] = narrow(value); });
  }
  await_previous();
#else
  await_previous();
  for (u32 i = thread_index() * 4; i < GROUP * SIZE; i += THREADS * 4) {
    const Quad query = *(const Quad*)(queries + u64(pair) * GROUP * SIZE + i);
    store_narrowed(query_tiles + tiled(i / SIZE, i % SIZE, SIZE), query);
  }
#endif
  auto store = [&](u32 i, Merged all) {
    const float factor = row.length == 0 ? 0 : reciprocal(all.mass);
    const float* gate = head_gates(gates, index, kv_head * GROUP + i / SIZE) + i % SIZE;
    const u32 both = narrow(gated(all.low * factor, gate)) | u32(narrow(gated(all.high * factor, gate + 1))) << 16;
    *(u32*)(out + tiled(index, kv_head * GROUP * SIZE + i, HEADS * SIZE)) = both;
  };
  float* mine = partials + u64(pair) * ((table_width + WAVES - 1) / WAVES) * GROUP * PARTIAL;

  for (u32 split = block_index() % spread; split < splits; split += spread) {
    block_sync();
#pragma unroll 1
    for (u32 slice = 0; attends && slice < SIZE; slice += SLICE) {
      Attended block = {FLOOR};
      if (left > 0)
        block = attend_block(exchanges[wave()], query_tiles, keys + page, values + page + slice * BLOCK_TOKENS, left);
      if (slice + SLICE == SIZE) left = find(split + spread);
#pragma unroll
      for (int tile = 0; tile < VALUE_TILES; tile++)
#pragma unroll
        for (int e = 0; e < 8; e++)
          if (b_row(e) < GROUP)
            per_wave[wave()][b_row(e)][slice + tile * 16 + a_row(e)] = block.mixed[tile][e];
      if (const u32 query = lane() / QUERY_LANES; query < GROUP) {
        per_wave[wave()][query][PEAK] = block.peak;
        per_wave[wave()][query][MASS] = block.mass;
      }
    }
    block_sync();

    for (u32 i = thread_index() * 2; i < GROUP * SIZE; i += THREADS * 2) {
      const Merged all = merge<WAVES>(&per_wave[0][0][0] + i / SIZE * PARTIAL, WAVES, i % SIZE);
      float* partial = mine + (split * GROUP + i / SIZE) * PARTIAL;
      if (splits == 1) {
        store(i, all);
        continue;
      }
      partial[i % SIZE] = all.low, partial[i % SIZE + 1] = all.high;
      if (i % SIZE == 0) partial[PEAK] = all.peak, partial[MASS] = all.mass;
    }
  }
  if (splits == 1) return;

  if (!is_last(tickets + pair, smaller(splits, spread))) return;
  for (u32 i = thread_index() * 2; i < GROUP * SIZE; i += THREADS * 2)
    store(i, merge<20>((const FRESH float*)mine + i / SIZE * PARTIAL, splits, i % SIZE));
}
