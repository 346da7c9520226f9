// The head norms, the rotary embedding and the write to the KV cache.
//
// One wave to each query, key or value head of each row. A lane takes pairs `lane, lane + 32, ...`
// of its dimensions, and sums their squares in that order. The first pairs are those that turn.

constexpr u32 ALL_HEADS = HEADS + 2 * KV_HEADS;
constexpr u32 HALF = SIZE / 2, TURNED = ROTATED / 2;
constexpr int PAIRS = (HALF + 31) / 32;

DEVICE bool turns(u32 pair) { return ROTATED == SIZE || pair < TURNED; }
DEVICE u32 first_of(u32 pair) { return turns(pair) ? pair : pair + TURNED; }
DEVICE u32 second_of(u32 pair) { return turns(pair) ? pair + TURNED : pair + HALF; }

KERNEL(128) rope(const Row* rows, u32 count, const float* qkv, const float* gains, float epsilon,
                 const float* angles, float* queries, Cached* keys, Cached* values,
                 const float* biases, float query_multiplier) {
  const u32 index = block_index() * 4 + wave(), head = index % ALL_HEADS;
  release_next();
  if (index >= count * ALL_HEADS) return;
  const Row row = rows[index / ALL_HEADS];
  const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
  if (!is_query && row.cache_row == NONE) return;

  // The constants load while the product before this finishes.
  const float* turn = angles + u64(row.position) * ROTATED;
  float cos[PAIRS], sin[PAIRS], low_gain[PAIRS], high_gain[PAIRS];
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    const u32 i = smaller(pair * 32 + lane(), HALF - 1);
    const float* gain = gains + (is_query ? 0 : SIZE);
    cos[pair] = turns(i) ? turn[i] : 1, sin[pair] = turns(i) ? turn[TURNED + i] : 0;
    if (NORMED) low_gain[pair] = gain[first_of(i)], high_gain[pair] = gain[second_of(i)];
  }
  await_previous();

  const u32 place = head + GATED * smaller(head, HEADS);
  const float* source = qkv + (u64(index / ALL_HEADS) * QKV_HEADS + place) * SIZE;
  float low[PAIRS], high[PAIRS], squares = 0;
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    const u32 i = pair * 32 + lane();
    low[pair] = i < HALF ? source[first_of(i)] : 0;
    high[pair] = i < HALF ? source[second_of(i)] : 0;
    if (BIASED && i < HALF) low[pair] += biases[place * SIZE + first_of(i)], high[pair] += biases[place * SIZE + second_of(i)];
    squares += low[pair] * low[pair] + high[pair] * high[pair];
  }
  const float scale = inverse_rms(lane_sum<32>(squares), SIZE, epsilon);
  const u32 token = row.cache_row % BLOCK_TOKENS, kv_head = (head - HEADS) % KV_HEADS;
  const u64 page = cache_page(row.cache_row / BLOCK_TOKENS, kv_head, KV_HEADS, SIZE);

#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    if (pair * 32 + lane() >= HALF) continue;
    const u32 i = first_of(pair * 32 + lane()), j = second_of(pair * 32 + lane());
    float a = low[pair], b = high[pair];
    if (is_value) {
      values[page + i * BLOCK_TOKENS + token] = to_cache(a);
      values[page + j * BLOCK_TOKENS + token] = to_cache(b);
      continue;
    }
    if (NORMED) a = a * scale * low_gain[pair], b = b * scale * high_gain[pair];
    const float first = a * cos[pair] - b * sin[pair], second = b * cos[pair] + a * sin[pair];
    if (is_query) {
      float* query = queries + (u64(index / ALL_HEADS) * HEADS + head) * SIZE;
      query[i] = MULTIPLIED ? first * query_multiplier : first;
      query[j] = MULTIPLIED ? second * query_multiplier : second;
    } else {
      keys[page + tiled(token, i, SIZE)] = to_cache(first);
      keys[page + tiled(token, j, SIZE)] = to_cache(second);
    }
  }
}
