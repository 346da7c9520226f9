// Attention for prompt rows.
//
// Tiling: a wave takes one slice of one KV head, and as many adjacent rows as fill 16 queries.
// Where those rows belong to several sequences, it takes them one sequence at a time.
// Order: cache blocks from the first to the last. A block that a query cannot see changes nothing.
// Bytes: each wave reads its sequence's keys and values, mostly from the cache.

constexpr u32 WAVE_ROWS = 16 / GROUP;

KERNEL(32 * WAVES) attend_prefill(const Row* rows, const u32* tables, u32 table_width,
                                  const float* queries, const float* gates, const Cached* keys,
                                  const Cached* values, u16* out, u32 count) {
  SHARED Part query_parts[WAVES][KEY_STEPS * TILE / 8];
  SHARED Exchange exchanges[WAVES];
  Exchange& exchange = exchanges[wave()];
  u16* query_tiles = (u16*)query_parts[wave()];
  const u32 slice = block_index() % SLICES * SLICE, kv_head = block_index() / SLICES % KV_HEADS;
  const u32 start = (block_index() / SLICES / KV_HEADS * WAVES + wave()) * WAVE_ROWS;
  const u32 stop = start + WAVE_ROWS < count ? start + WAVE_ROWS : count;
  release_next();
  await_previous();

  for (u32 first = start, end; first < stop; first = end) {
    const u32 table = rows[first].table;
    for (end = first + 1; end < stop && rows[end].table == table;) end++;
    const u32 live = (end - first) * GROUP;
    // Unrolled further, this spills on AMD.
#pragma unroll 2
    for (u32 i = lane() * 4; i < 16 * SIZE; i += 128) {
      const u64 group = u64(first + i / SIZE / GROUP) * KV_HEADS + kv_head;
      Quad query = {};
      if (i < live * SIZE) query = *(const Quad*)(queries + group * GROUP * SIZE + i % (GROUP * SIZE));
      store_narrowed(query_tiles + tiled(i / SIZE, i % SIZE, SIZE), query);
    }
    wave_sync();

    const int length = lane() % 16 < live ? rows[first + lane() % 16 / GROUP].length : 0;
    const int longest = rows[end - 1].length;
    Running running = {FLOOR, 0, {}};
    const u32* blocks = tables + table * table_width;
    u32 block = blocks[0];
    for (int seen = 0; seen < longest; seen += BLOCK_TOKENS) {
      const u64 page = cache_page(block, kv_head, KV_HEADS, SIZE);
      block = blocks[smaller(seen / BLOCK_TOKENS + 1, table_width - 1)];
      attend_block<false>(running, exchange, query_tiles, keys + page,
                          values + page + slice * BLOCK_TOKENS, length - seen, longest - seen);
    }

    if (lane() < 16) exchange.factors[lane()] = 1 / running.mass;
    wave_sync();
#pragma unroll
    for (int e = 0; e < 8; e++) {
      const u32 query = b_row(e), head = kv_head * GROUP + query % GROUP;
      if (query >= live) continue;
      u16* target = out + tiled(first + query / GROUP, head * SIZE + slice, HEADS * SIZE) + a_row(e);
      const float* gate = head_gates(gates, first + query / GROUP, head) + slice + a_row(e);
#pragma unroll
      for (int tile = 0; tile < VALUE_TILES; tile++) {
        const float value = running.mixed[tile][e] * exchange.factors[query];
        target[tiled(0, tile * 16, SIZE)] = narrow(gated(value, gate + tile * 16));
      }
    }
  }
}
