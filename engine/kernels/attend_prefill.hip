// Attention for prompt rows.
//
// Tiling: a thread block takes one slice of one KV head, for its spans. It copies each cache block to
// shared memory, where every wave reads it for its own rows. Scores and weights stay in registers,
// as shares.
// Order: cache blocks from the first to the last. Positions alone decide which blocks are masked,
// and every masked term is the same zero, so neither the batch nor the end of a pass moves a bit.
// Bytes: a sequence's keys and values once for each span, mostly from the cache.

static_assert(WAVES == 4, "each thread copies one part of a pair of tiles");
constexpr int VALUE_PAIRS = VALUE_TILES / 2, PAIRS = KEY_STEPS + VALUE_PAIRS;

// One cache block, in pairs of tiles: every key for 32 dimensions, then 32 dimensions of every value.
struct Stage { Part pairs[PAIRS][2 * TILE_PARTS]; };

// The products with one pair of tiles.
struct Sums { Accumulator halves[2]; };

// For each part of a share. Only the parts with an odd index hold the true mass.
struct Running {
  float peak[2], mass[2];
  Sums mixed[VALUE_PAIRS];
};

DEVICE float sum_at(const Sums& sums, int part, int column) {
  return sums.halves[share_half(part, column)][share_element(part, column)];
}

// Turns a block's scores into its weights, and rescales what has been summed so far. With MASKED,
// a part sees only its first `visible` keys.
template <bool MASKED>
DEVICE Share weigh(Running& running, const Sums& scores, const int (&visible)[2]) {
  float own[2][8], peaks[2] = {running.peak[0], running.peak[1]};
#pragma unroll
  for (int part = 0; part < 2; part++)
#pragma unroll
    for (int key = 0; key < 8; key++) {
      const float score = rounded_product(sum_at(scores, part, key), score_scale());
      own[part][key] = !MASKED || key < visible[part] ? score : FLOOR;
      peaks[part] = maximum(peaks[part], own[part][key]);
    }
#pragma unroll
  for (u32 mask = 1; mask < 4; mask *= 2) {
    const float others[2] = {across_row(peaks, 0, mask), across_row(peaks, 1, mask)};
#pragma unroll
    for (int part = 0; part < 2; part++) peaks[part] = maximum(peaks[part], others[part]);
  }

  // Each half of a block's weights is added key by key, so an odd part goes on from an even one.
  Share weights;
  float starts[2] = {}, masses[2];
#pragma unroll
  for (int part = 0; part < 2; part++) {
#pragma unroll
    for (int key = 0; key < 8; key++) {
      const float weight = power_of_two(own[part][key] - peaks[part]);
      own[part][key] = !MASKED || key < visible[part] ? weight : 0;
      starts[part] += own[part][key];
    }
#pragma unroll
    for (int word = 0; word < 4; word++)
      weights.parts[part][word] = narrow_pair(own[part][2 * word], own[part][2 * word + 1]);
  }
#pragma unroll
  for (int part = 0; part < 2; part++) {
    masses[part] = across_row(starts, part, 1);
#pragma unroll
    for (int key = 0; key < 8; key++) masses[part] += own[part][key];
  }

#pragma unroll
  for (int part = 0; part < 2; part++) {
    const float decay = power_of_two(running.peak[part] - peaks[part]);
    running.mass[part] = running.mass[part] * decay + (masses[part] + across_row(masses, part, 2));
    running.peak[part] = peaks[part];
#pragma unroll
    for (int pair = 0; pair < VALUE_PAIRS; pair++)
#pragma unroll
      for (int column = 0; column < 8; column++)
        running.mixed[pair].halves[share_half(part, column)][share_element(part, column)] *= decay;
  }
  return weights;
}

// A masked weight is +0, so its product has the sign of a later token's value, or none if that token
// is in the next pass. Where that counts, a masked block takes two rounds: the positive values, and
// then the magnitudes of the negative ones with the weights negated. A masked weight stays +0.
DEVICE void keep_magnitudes(Fragment& values, bool of_negatives) {
#pragma unroll
  for (int i = 0; i < PARTS * 4; i++) {
    const u32 pair = values.parts[i / 4][i % 4], signs = (of_negatives ? pair : ~pair) & 0x80008000;
    values.parts[i / 4][i % 4] = pair & signs - (signs >> 15);
  }
}

DEVICE void negate_all_but_zeros(Fragment& weights) {
#pragma unroll
  for (int i = 0; i < PARTS * 4; i++)
    weights.parts[i / 4][i % 4] |= weights.parts[i / 4][i % 4] + 0x7fff7fff & 0x80008000;
}

// With MASKED, only the first `written` keys of the block exist for this wave.
template <bool MASKED>
DEVICE void attend_stage(Running& running, const Share (&queries)[KEY_STEPS], const Stage& stage,
                         const int (&visible)[2], int written) {
  Sums scores = {};
#pragma unroll
  for (int step = 0; step < KEY_STEPS; step++) {
    // Left to itself, the compiler loads more than the registers hold.
    keep_order();
    const Fragment query = fragment_of(queries[step]);
#pragma unroll
    for (int half = 0; half < 2; half++)
      multiply_own(scores.halves[half], query, load_swizzled(stage.pairs[step] + half * TILE_PARTS));
  }
  Fragment weights = fragment_of(weigh<MASKED>(running, scores, visible));
  constexpr int ROUNDS = MASKED && SIGN_OF_ZERO_COUNTS ? 2 : 1;
#pragma unroll 1
  for (int round = 0; round < ROUNDS; round++) {
    if (round == 1) negate_all_but_zeros(weights);
    // Or the compiler would hold every value from one round to the next.
    if (ROUNDS == 2) wave_sync();
#pragma unroll
    for (int pair = 0; pair < VALUE_PAIRS; pair++) {
      keep_order();
#pragma unroll
      for (int half = 0; half < 2; half++) {
        Fragment value = load_swizzled(stage.pairs[KEY_STEPS + pair] + half * TILE_PARTS);
        if (MASKED) keep_columns(value, written);
        if (ROUNDS == 2) keep_magnitudes(value, round == 1);
        multiply_own(running.mixed[pair].halves[half], weights, value);
      }
    }
  }
}

// `keys` and `values` point to this thread block's head and slice in cache block 0.
DEVICE Running attend_span(Span span, const Query (&own)[2], const float* queries, const u32* blocks,
                           const Cached* keys, const Cached* values) {
  SHARED Stage stages[2];
  const u32 steps = (span.shortest + span.rows - 2 + BLOCK_TOKENS) / BLOCK_TOKENS;
  const u32 row = thread_index() / 4, place = swizzled(other_row(row) * 4 + lane() % 4);
  const u32 key_part = row / 16 * KEY_STEPS * TILE_PARTS + thread_index() % TILE_PARTS;
  CachedPart held[PAIRS];
  u32 block = blocks[0];
  // The step after the last copies that block again, which is quicker than a branch.
  auto start = [&](u32 step) {
    const u64 page = cache_page(block, 0, KV_HEADS, SIZE);
    const CachedPart* key = (const CachedPart*)(keys + page) + key_part;
    const CachedPart* value = (const CachedPart*)(values + page) + thread_index();
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      const CachedPart* source =
          pair < KEY_STEPS ? key + pair * TILE_PARTS : value + (pair - KEY_STEPS) * 2 * TILE_PARTS;
      held[pair] = start_copy(stages[step % 2].pairs[pair] + place, source);
    }
    close_copies();
    block = blocks[smaller(step + 1, steps - 1)];
  };
  auto land = [&](u32 step) {
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) land_copy(stages[step % 2].pairs[pair] + place, held[pair]);
  };
  start(0), land(0);

  Share shares[KEY_STEPS];
#pragma unroll
  for (int step = 0; step < KEY_STEPS; step++) {
    keep_order();
    shares[step] = load_queries(queries, own, step);
  }

  Running running = {{FLOOR, FLOOR}, {}, {}};
  auto take = [&](u32 step, auto attend) {
    await_copies<0>();
    block_sync();
    start(step + 1);
    // The registers cannot hold the copies of a wide head through the products.
    if (SIZE > 128) land(step + 1);
    attend(stages[step % 2]);
    if (SIZE <= 128) land(step + 1);
  };
  // First come the blocks that every row of the span sees whole, the absent ones too.
  u32 step = 0;
#pragma unroll 2
  for (; (step + 1) * BLOCK_TOKENS < span.shortest - span.absent; step++)
    take(step, [&](const Stage& stage) { attend_stage<false>(running, shares, stage, {0, 0}, 0); });
  const int wave_end = smaller((wave() + 1) * WAVE_ROWS, span.absent + span.rows) - span.absent;
  for (; step < steps; step++)
    take(step, [&](const Stage& stage) {
      const int seen = step * BLOCK_TOKENS, written = span.shortest + wave_end - 1 - seen;
      const int visible[2] = {int(own[0].length - first_column(0)) - seen,
                              int(own[1].length - first_column(1)) - seen};
      if (written > 0) attend_stage<true>(running, shares, stage, visible, written);
    });
  // The next span uses the same stages.
  await_copies<0>();
  block_sync();
  return running;
}

KERNEL(32 * WAVES) attend_prefill(const Row* rows, const u32* tables, u32 table_width,
                                  const float* queries, const float* gates, const Cached* keys,
                                  const Cached* values, u16* out, u32 count) {
  const u32 slice = block_index() % SLICES * SLICE, kv_head = block_index() / SLICES % KV_HEADS;
  const u64 head_page = cache_page(0, kv_head, KV_HEADS, SIZE);
  release_next();

  each_span(rows, count, block_index() / SLICES / KV_HEADS, [&](Span span) {
    const Query own[2] = {query_of(span, kv_head, 0), query_of(span, kv_head, 1)};
    const Running running = attend_span(span, own, queries, tables + rows[span.first].table * table_width,
                                        keys + head_page, values + head_page + slice * BLOCK_TOKENS);
#pragma unroll
    for (int part = 0; part < 2; part++) {
      const float other = across_row(running.mass, part, 1);
      const float mass = share_index(part) % 2 == 1 ? running.mass[part] : other;
      store_mixed<VALUE_PAIRS>(out, gates, own[part], slice + first_column(part), mass,
                               [&](int pair, int column) { return sum_at(running.mixed[pair], part, column); });
    }
  });
}
