// The head norms, the rotary embedding and the write to the KV cache.
//
// One wave to each query, key or value head of each row. A lane takes dimensions `i` and
// `i + SIZE / 2` for `i = lane, lane + 32, ...`, and sums their squares in that order.

constexpr u32 ALL_HEADS = HEADS + 2 * KV_HEADS;
constexpr u32 HALF = SIZE / 2;
constexpr int PAIRS = (HALF + 31) / 32;

KERNEL(128) rope(const Row* rows, u32 count, const float* qkv, const float* gains, float epsilon,
                 const float* angles, float* queries, Cached* keys, Cached* values) {
  const u32 index = block_index() * 4 + wave(), head = index % ALL_HEADS;
  release_next();
  if (index >= count * ALL_HEADS) return;
  const Row row = rows[index / ALL_HEADS];
  const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
  if (!is_query && row.slot == NONE) return;

  // The constants load while the product before this finishes.
  const float* turn = angles + u64(row.position) * SIZE;
  float cos[PAIRS], sin[PAIRS], low_gain[PAIRS], high_gain[PAIRS];
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    const u32 i = smaller(pair * 32 + lane(), HALF - 1), gain = (is_query ? 0 : SIZE) + i;
    cos[pair] = turn[i], sin[pair] = turn[HALF + i];
    if (NORMED) low_gain[pair] = gains[gain], high_gain[pair] = gains[HALF + gain];
  }
  await_previous();

  float low[PAIRS], high[PAIRS], squares = 0;
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    const u32 i = pair * 32 + lane();
    low[pair] = i < HALF ? qkv[u64(index) * SIZE + i] : 0;
    high[pair] = i < HALF ? qkv[u64(index) * SIZE + HALF + i] : 0;
    squares += low[pair] * low[pair] + high[pair] * high[pair];
  }
  const float scale = inverse_rms(lane_sum<32>(squares), SIZE, epsilon);
  const u32 token = row.slot % BLOCK_TOKENS, kv_head = (head - HEADS) % KV_HEADS;
  const u64 page = cache_page(row.slot / BLOCK_TOKENS, kv_head, KV_HEADS, SIZE);

#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    const u32 i = pair * 32 + lane();
    if (i >= HALF) continue;
    float a = low[pair], b = high[pair];
    if (is_value) {
      values[page + i * BLOCK_TOKENS + token] = to_cache(a);
      values[page + (HALF + i) * BLOCK_TOKENS + token] = to_cache(b);
      continue;
    }
    if (NORMED) a = a * scale * low_gain[pair], b = b * scale * high_gain[pair];
    const float first = a * cos[pair] - b * sin[pair], second = b * cos[pair] + a * sin[pair];
    if (is_query) {
      float* query = queries + (u64(index / ALL_HEADS) * HEADS + head) * SIZE;
      query[i] = first;
      query[HALF + i] = second;
    } else {
      keys[page + tiled(token, i, SIZE)] = to_cache(first);
      keys[page + tiled(token, HALF + i, SIZE)] = to_cache(second);
    }
  }
}
