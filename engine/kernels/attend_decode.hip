// Attention for generated rows.
//
// Tiling: a sequence is cut into splits of WAVES cache blocks, one block to a wave. `spread`
// thread blocks share the splits of one row and KV head, and the last to finish combines them.
// Order: waves within a split, then splits, each in order. Neither depends on `spread`.
// Bytes: each key and value once.

constexpr u32 THREADS = 32 * WAVES;
constexpr u32 SPLIT_TOKENS = WAVES * BLOCK_TOKENS;
// A partial result: the mixed values of one head, then its peak and its mass.
constexpr u32 PEAK = SIZE, MASS = SIZE + 1, RECORD = SIZE + 2;

struct Merged { float peak, mass, mixed; };

// Of `count` records that lie `GROUP * RECORD` apart.
template <class Float>
DEVICE Merged merge(const Float* records, u32 count, u32 dimension) {
  Merged all = {FLOOR, 0, 0};
  for (u32 i = 0; i < count; i++) all.peak = larger(all.peak, records[i * GROUP * RECORD + PEAK]);
  for (u32 i = 0; i < count; i++) {
    const Float* record = records + i * GROUP * RECORD;
    const float weight = power_of_two(record[PEAK] - all.peak);
    all.mass += weight * record[MASS];
    all.mixed += weight * record[dimension];
  }
  return all;
}

KERNEL(THREADS) attend_decode(const Row* rows, const u32* tables, u32 table_width,
                              const float* queries, const u16* keys, const u16* values, u16* out,
                              u32 spread, float* partials, u32* tickets) {
  SHARED Part query_parts[KEY_STEPS * TILE / 8];
  SHARED Exchange exchanges[WAVES];
  SHARED float records[WAVES][GROUP][RECORD];
  SHARED u32 ticket;
  const u32 pair = block_index() / spread, index = pair / KV_HEADS, kv_head = pair % KV_HEADS;
  const Row row = rows[index];
  // A padding row has one empty split, and so writes zeros.
  const u32 splits = row.length == 0 ? 1 : (row.length + SPLIT_TOKENS - 1) / SPLIT_TOKENS;
  if (block_index() % spread >= splits) return;

  u16* query_tiles = (u16*)query_parts;
  for (u32 i = thread_index(); i < 16 * SIZE; i += THREADS) {
    const float query = i < GROUP * SIZE ? queries[u64(pair) * GROUP * SIZE + i] : 0;
    query_tiles[tiled(i / SIZE, i % SIZE, SIZE)] = narrow(query);
  }
  auto store = [&](u32 i, Merged all) {
    const float value = row.length == 0 ? 0 : all.mixed / all.mass;
    out[tiled(index, kv_head * GROUP * SIZE + i, HEADS * SIZE)] = narrow(value);
  };
  float* mine = partials + u64(pair) * ((table_width + WAVES - 1) / WAVES) * GROUP * RECORD;

  for (u32 split = block_index() % spread; split < splits; split += spread) {
    block_sync();
    const u32 block = split * WAVES + wave();
    const int left = int(row.length) - int(block * BLOCK_TOKENS);
    Running running = {FLOOR, 0, {}};
    if (left > 0) {
      const u64 page = cache_page(tables[row.table * table_width + block], kv_head, KV_HEADS, SIZE);
      attend_block<GROUP <= 8>(running, exchanges[wave()], query_tiles, keys + page, values + page,
                               left, left);
    }
#pragma unroll
    for (int tile = 0; tile < VALUE_TILES; tile++)
#pragma unroll
      for (int e = 0; e < 8; e++)
        if (b_row(e) < GROUP) records[wave()][b_row(e)][tile * 16 + a_row(e)] = running.mixed[tile][e];
    if (lane() < GROUP) {
      records[wave()][lane()][PEAK] = running.peak;
      records[wave()][lane()][MASS] = running.mass;
    }
    block_sync();

    for (u32 i = thread_index(); i < GROUP * SIZE; i += THREADS) {
      const Merged all = merge(&records[0][0][0] + i / SIZE * RECORD, WAVES, i % SIZE);
      float* record = mine + (split * GROUP + i / SIZE) * RECORD;
      if (splits == 1) {
        store(i, all);
        continue;
      }
      record[i % SIZE] = all.mixed;
      if (i % SIZE == 0) record[PEAK] = all.peak, record[MASS] = all.mass;
    }
  }
  if (splits == 1) return;

  device_fence();
  block_sync();
  if (thread_index() == 0) ticket = take_ticket(tickets + pair);
  block_sync();
  if (ticket + 1 != (splits < spread ? splits : spread)) return;
  device_fence();
  for (u32 i = thread_index(); i < GROUP * SIZE; i += THREADS)
    store(i, merge((const volatile float*)mine + i / SIZE * RECORD, splits, i % SIZE));
  if (thread_index() == 0) tickets[pair] = 0;
}
