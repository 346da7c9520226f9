// Attention for prompt rows on Hopper, with a BF16 cache.
//
// Tiling: a thread block takes one KV head, for its spans. Producer waves copy KEYS keys a turn into
// one ring, and their values into another. Two groups of four consumer waves take turns at the matrix
// unit: each starts the next scores and the last weights' product, and makes its weights meanwhile.
// Order: turns begin at multiples of KEYS positions. A masked term is a zero, which here adds nothing.
// Bytes: a sequence's keys and values once for each span, mostly from the cache.

constexpr int CONSUMERS = 32 * WAVES, PRODUCERS = 128;
constexpr int PAGES = SIZE > 128 ? 2 : 4, KEYS = PAGES * BLOCK_TOKENS, KEY_TILES = KEYS / 16;
constexpr int SIZE_TILES = SIZE / 16;
constexpr int STAGES = 2;
// The names of the first group's barriers. Those of the second follow.
constexpr u32 QUERIES_OF = 1, TURN_OF = 3;
static_assert(WAVES == 8 && !FP8);

struct alignas(512) Shared {
  Part queries[KEY_STEPS][WAVES * TILE_PARTS];
  Part keys[STAGES][KEY_STEPS][KEY_TILES * TILE_PARTS];
  // In each pair of tiles, dimension `r` lies in `other_row(r)`.
  Part values[STAGES][PAGES][SIZE_TILES * TILE_PARTS];
  Ring<STAGES> key_ring, value_ring;
};

struct Cursors { Cursor<STAGES> keys, values; };

DEVICE u32 length_of(Span span) { return span.shortest + span.rows - 1; }
DEVICE u32 turns_of(Span span) { return (length_of(span) + KEYS - 1) / KEYS; }

// `keys` and `values` point to this thread block's head in cache block 0.
DEVICE void produce(Shared& block, Cursors& at, Span span, const u32* blocks, const Cached* keys,
                    const Cached* values) {
  const u32 thread = thread_index() - CONSUMERS, length = length_of(span), turns = turns_of(span);
  const u32 key_part = thread / TILE_PARTS * KEY_STEPS * TILE_PARTS + thread % TILE_PARTS;
  // A page past the end stands for the last one.
  auto page_at = [&](u32 index) {
    return cache_page(blocks[smaller(index, (length - 1) / BLOCK_TOKENS)], 0, KV_HEADS, SIZE);
  };
  // The keys run a turn ahead of the values, as the consumers take them.
  for (u32 turn = 0; turn <= turns; turn++) {
    u64 pages[PAGES];
    if (turn < turns) {
#pragma unroll
      for (int page = 0; page < PAGES; page++) pages[page] = page_at(turn * PAGES + page);
      block.key_ring.await_empty(at.keys);
#pragma unroll
      for (int page = 0; page < PAGES; page++)
#pragma unroll
        for (int step = 0; step < KEY_STEPS; step++)
          start_copy(block.keys[at.keys.stage][step] + page * PRODUCERS + swizzled(thread),
                     (const Part*)(keys + pages[page]) + key_part + step * TILE_PARTS);
      block.key_ring.full[at.keys.stage].arrive_with_copies();
      at.keys.advance();
    }
    if (turn == 0) continue;
#pragma unroll
    for (int page = 0; page < PAGES; page++) pages[page] = page_at((turn - 1) * PAGES + page);
    block.value_ring.await_empty(at.values);
#pragma unroll
    for (int page = 0; page < PAGES; page++) {
      // What a cache block holds past the end may be NaN.
      const int written = length - ((turn - 1) * KEYS + page * BLOCK_TOKENS + thread % 4 * 8);
      Part* target = block.values[at.values.stage][page] + swizzled(other_row(thread / 4) * 4 + thread % 4);
      const Part* source = (const Part*)(values + pages[page]) + thread;
#pragma unroll
      for (int pair = 0; pair < KEY_STEPS; pair++)
        if (turn < turns) start_copy(target + pair * PRODUCERS, source + pair * PRODUCERS);
        else start_padded_copy(target + pair * PRODUCERS, source + pair * PRODUCERS, 2 * min(max(written, 0), 8));
    }
    block.value_ring.full[at.values.stage].arrive_with_copies();
    at.values.advance();
  }
}

// For each of a lane's two queries. The mass is that of this lane's keys alone.
struct Running { float peak[2], mass[2], decay[2]; };

// Turns a turn's scores into its weights. The keys start at position `first`.
DEVICE void weigh(Running& running, Accumulator (&scores)[KEY_TILES][1], Span span, const Query (&own)[2], u32 first) {
  auto each_score = [&](auto act) {
#pragma unroll
    for (int i = 0; i < KEY_TILES * 8; i++) act(scores[i / 8][0][i % 8], i % 4 / 2, i / 8 * 16 + i % 8 / 4 * 8 + i % 2);
  };
  if (first + KEYS > span.shortest) {
    const int visible[2] = {int(own[0].length - first - lane() % 4 * 2), int(own[1].length - first - lane() % 4 * 2)};
    each_score([&](float& score, int part, int key) { score = key < visible[part] ? score : FLOOR; });
  }
  float peaks[2] = {FLOOR, FLOOR};
  each_score([&](float score, int part, int) { peaks[part] = maximum(peaks[part], score); });
#pragma unroll
  for (int part = 0; part < 2; part++) {
#pragma unroll
    for (u32 mask = 1; mask < 4; mask *= 2) peaks[part] = maximum(peaks[part], shuffle_xor(peaks[part], mask));
    const float peak = maximum(running.peak[part], rounded_product(peaks[part], score_scale()));
    running.decay[part] = power_of_two(running.peak[part] - peak);
    running.peak[part] = peak;
    running.mass[part] = rounded_product(running.mass[part], running.decay[part]);
  }
  each_score([&](float& score, int part, int) {
    score = power_of_two(__fmaf_rn(score, score_scale(), -running.peak[part]));
    running.mass[part] += score;
  });
}

DEVICE void consume(Shared& block, Cursors& at, Span span, u32 kv_head, const float* queries, const float* gates,
                    u16* out) {
  const Query own[2] = {query_of(span, kv_head, 0), query_of(span, kv_head, 1)};
  const u32 group = uniform_wave() / 4, turns = turns_of(span);
  // The last span's products have read its queries.
  named_sync(QUERIES_OF + group, 128);
#pragma unroll
  for (int step = 0; step < KEY_STEPS; step++) {
    const Share share = load_queries(queries, own, step);
#pragma unroll
    for (int part = 0; part < 2; part++)
      block.queries[step][wave() * TILE_PARTS + swizzled(share_index(part))] = share.parts[part];
  }
  publish_copies();
  named_sync(QUERIES_OF + group, 128);

  Running running = {{FLOOR, FLOOR}, {}, {}};
  Accumulator scores[KEY_TILES][1], mixed[SIZE_TILES][1] = {};
  Part weights[KEY_TILES];
  auto start_scores = [&] {
    const u32 first_key = (block.keys[at.keys.stage][0] - block.queries[0]) / TILE_PARTS;
    open_group_products();
#pragma unroll
    for (int step = 0; step < KEY_STEPS; step++)
      multiply_group(scores, 0, block.queries[0], step * WAVES + group * 4, first_key + step * KEY_TILES, step == 0);
    close_group_products();
  };
  auto take_scores = [&](u32 turn) {
    pin(scores);
    block.key_ring.release(at.keys.stage);
    at.keys.advance();
    weigh(running, scores, span, own, turn * KEYS);
  };
  auto narrow_weights = [&] {
#pragma unroll
    for (int i = 0; i < KEY_TILES * 4; i++)
      weights[i / 4][i % 4] = narrow_pair(scores[i / 4][0][i % 4 * 2], scores[i / 4][0][i % 4 * 2 + 1]);
  };
  auto start_mixing = [&] {
#pragma unroll
    for (int i = 0; i < SIZE_TILES * 8; i++) mixed[i / 8][0][i % 8] *= running.decay[i % 4 / 2];
    block.value_ring.await_full(at.values);
    pin(mixed);
    open_group_products();
#pragma unroll
    for (int tile = 0; tile < KEY_TILES; tile++)
      multiply_group(mixed, weights[tile], block.values[at.values.stage][0], tile / 2 * SIZE_TILES, tile % 2);
    close_group_products();
  };
  auto end_mixing = [&] {
    await_group_products();
    pin(mixed);
    block.value_ring.release(at.values.stage);
    at.values.advance();
  };

  block.key_ring.await_full(at.keys);
  start_scores();
  await_group_products();
  take_scores(0);
  narrow_weights();
#pragma unroll 1
  for (u32 turn = 1; turn < turns; turn++) {
    block.key_ring.await_full(at.keys);
    named_sync(TURN_OF + group, CONSUMERS);
    start_scores();
    start_mixing();
    named_arrive(TURN_OF + 1 - group, CONSUMERS);
    await_group_products<1>();
    take_scores(turn);
    pin(scores);
    end_mixing();
    narrow_weights();
  }
  start_mixing();
  end_mixing();

#pragma unroll
  for (int part = 0; part < 2; part++)
    store_mixed<KEY_STEPS>(out, gates, own[part], first_column(part), lane_sum<4>(running.mass[part]), [&](int pair, int column) {
      return mixed[2 * pair + share_half(part, column)][0][share_element(part, column)];
    });
}

KERNEL(CONSUMERS + PRODUCERS, true)
attend_pipelined(const Row* rows, const u32* tables, u32 table_width, const float* queries, const float* gates,
                 const Cached* keys, const Cached* values, u16* out, u32 count) {
  SHARED Shared block;
  const u32 kv_head = block_index() % KV_HEADS, index = block_index() / KV_HEADS;
  Cursors at;
  block.key_ring.open(PRODUCERS, WAVES);
  block.value_ring.open(PRODUCERS, WAVES);
  block_sync();
  release_next();

  if (uniform_wave() >= WAVES) {
    shrink_registers<56>();
    const u64 head_page = cache_page(0, kv_head, KV_HEADS, SIZE);
    each_span(rows, count, index, [&](Span span) {
      produce(block, at, span, tables + rows[span.first].table * table_width, keys + head_page, values + head_page);
    });
    await_all_copies();
  } else {
    grow_registers<224>();
    // The first group has the first turn, and takes the one that is left over.
    if (uniform_wave() >= 4) named_arrive(TURN_OF, CONSUMERS);
    each_span(rows, count, index, [&](Span span) { consume(block, at, span, kv_head, queries, gates, out); });
    if (uniform_wave() < 4) named_sync(TURN_OF, CONSUMERS);
  }
}
