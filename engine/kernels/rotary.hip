// The head norm, the rotary embedding and the write to the KV cache, for one head of one row.
//
// A wave takes the head. A lane takes pairs `lane, lane + 32, ...` of its dimensions, and sums their
// squares in that order. The first pairs are those that turn. Two kernels include this, and must give
// the same bits, so no sum leaves the compiler a choice of products to fuse.

constexpr u32 ALL_HEADS = HEADS + 2 * KV_HEADS;
constexpr u32 HALF = SIZE / 2, TURNED = ROTATED / 2;
constexpr int PAIRS = (HALF + 31) / 32;

struct Rotary { const float *qkv, *gains; float epsilon; const float *angles, *biases; float query_multiplier; };
#define ROTARY_ARGUMENTS \
  const float *qkv, const float *gains, float epsilon, const float *angles, const float *biases, float query_multiplier
#define ROTARY {qkv, gains, epsilon, angles, biases, query_multiplier}

DEVICE bool turns(u32 pair) { return ROTATED == SIZE || pair < TURNED; }
DEVICE u32 first_of(u32 pair) { return turns(pair) ? pair : pair + TURNED; }
DEVICE u32 second_of(u32 pair) { return turns(pair) ? pair + TURNED : pair + HALF; }

// The heads are the queries, then the keys, and then the values. `store_query` takes a dimension and its value.
template <class StoreQuery>
DEVICE void rotate_head(Rotary rotary, Row row, u32 row_index, u32 head, Cached* keys, Cached* values,
                        StoreQuery store_query) {
  const bool is_query = head < HEADS, is_value = head >= HEADS + KV_HEADS;
  if (!is_query && row.cache_row == NONE) return;

  // The constants load while the product before this finishes.
  const float* turn = rotary.angles + u64(row.position) * ROTATED;
  float cos[PAIRS], sin[PAIRS], low_gain[PAIRS], high_gain[PAIRS];
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    const u32 i = smaller(pair * 32 + lane(), HALF - 1);
    const float* gain = rotary.gains + (is_query ? 0 : SIZE);
    cos[pair] = turns(i) ? turn[i] : 1, sin[pair] = turns(i) ? turn[TURNED + i] : 0;
    if (NORMED) low_gain[pair] = gain[first_of(i)], high_gain[pair] = gain[second_of(i)];
  }
  await_previous();

  const u32 place = head + GATED * smaller(head, HEADS);
  const float* source = rotary.qkv + (u64(row_index) * QKV_HEADS + place) * SIZE;
  const float* bias = rotary.biases + place * SIZE;
  float low[PAIRS], high[PAIRS], squares = 0;
#pragma unroll
  for (int pair = 0; pair < PAIRS; pair++) {
    const u32 i = pair * 32 + lane();
    low[pair] = i < HALF ? source[first_of(i)] : 0;
    high[pair] = i < HALF ? source[second_of(i)] : 0;
    if (BIASED && i < HALF) low[pair] += bias[first_of(i)], high[pair] += bias[second_of(i)];
    squares = multiply_add(low[pair], low[pair], multiply_add(high[pair], high[pair], squares));
  }
  const float scale = inverse_rms(lane_sum<32>(squares), SIZE, rotary.epsilon);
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
    const float first = multiply_add(a, cos[pair], -b * sin[pair]);
    const float second = multiply_add(b, cos[pair], a * sin[pair]);
    if (is_query) {
      store_query(i, MULTIPLIED ? first * rotary.query_multiplier : first);
      store_query(j, MULTIPLIED ? second * rotary.query_multiplier : second);
    } else {
      keys[page + tiled(token, i, SIZE)] = to_cache(first);
      keys[page + tiled(token, j, SIZE)] = to_cache(second);
    }
  }
}
