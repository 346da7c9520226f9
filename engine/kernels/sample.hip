// Draws a token for each row that samples, as `sampler.rs` defines it. It follows `pick`.
//
// Tiling: one block to a row. Both filters and the draw are searches for a threshold, two bits in
// each pass over the row.
// Order: weights are integers, so no sum depends on its order.
// Bytes: the row once for each pass, from the cache: 16 passes for a filter, and 9 for a draw from
// 2^18 tokens.

struct Sums { u64 of[3]; };
struct Item { u32 key, weight; };

// Rises with the logit.
DEVICE u32 rank_of(float logit) {
  const u32 bits = bits_of(logit == 0 ? 0 : logit);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// `fraction` / 2^32 of `mass`, rounded down, and one more.
DEVICE u64 share(u64 mass, u32 fraction) {
  return (mass >> 32) * fraction + ((mass & 0xffffffff) * fraction >> 32) + 1;
}

DEVICE u64 wave_sum(u64 value) {
#pragma unroll
  for (u32 mask = 16; mask > 0; mask /= 2)
    value += u64(shuffle_xor(u32(value >> 32), mask)) << 32 | shuffle_xor(u32(value), mask);
  return value;
}

// The weight of the items whose keys are at least `first`, `first + step` and `first + 2 * step`.
template <class Items>
DEVICE Sums weigh(Sums* waves, u32 count, u32 first, u32 step, Items item_of) {
  Sums sums = {};
#pragma unroll 8
  for (u32 index = thread_index(); index < count; index += THREADS) {
    const Item item = item_of(index);
#pragma unroll
    for (u32 i = 0; i < 3; i++) sums.of[i] += item.key >= first + i * step ? item.weight : 0;
  }
#pragma unroll
  for (u32 i = 0; i < 3; i++) sums.of[i] = wave_sum(sums.of[i]);
  if (THREADS == 32) return sums;
  block_sync();
  if (lane() == 0) waves[wave()] = sums;
  block_sync();
#pragma unroll
  for (u32 i = 0; i < 3; i++) sums.of[i] = wave_sum(lane() < THREADS / 32 ? waves[lane()].of[i] : 0);
  return sums;
}

// The largest key from which on the items weigh at least `needed`. Keys have an even count of bits.
template <class Items>
DEVICE u32 threshold(Sums* waves, u32 count, int bits, u64 needed, Items item_of) {
  u32 found = 0;
  for (int shift = bits - 2; shift >= 0; shift -= 2) {
    const Sums sums = weigh(waves, count, found + (1u << shift), 1u << shift, item_of);
    found += u32((sums.of[0] >= needed) + (sums.of[1] >= needed) + (sums.of[2] >= needed)) << shift;
  }
  return found;
}

KERNEL(THREADS) sample(const Output* outputs, u32 vocab, const float* all_logits, Picked* picks) {
  SHARED Sums waves[THREADS / 32];
  const Draw draw = outputs[block_index()].draw;
  const float* logits = all_logits + u64(block_index()) * vocab;
  await_previous();
  const Picked picked = picks[block_index()];
  if (draw.inverse_temperature == 0 || !(picked.mass >= 0)) return;

  auto weighed = [&](u32 token) {
    const float below = logits[token] - picked.top_logit;
    const float weight = power_of_two(below * draw.inverse_temperature * LOG2_E);
    return Item{rank_of(logits[token]), u32(weight * (1 << 30))};
  };
  auto mass = [&](u32 least) { return weigh(waves, vocab, least, 0, weighed).of[0]; };
  auto counted = [&](u32 token) { return Item{rank_of(logits[token]), 1}; };
  u32 least = 0;
  if (draw.top_k > 0 && draw.top_k < vocab) least = threshold(waves, vocab, 32, draw.top_k, counted);
  if (draw.top_p != NONE)
    least = threshold(waves, vocab, 32, share(mass(least), draw.top_p), weighed);

  int bits = 2;
  while ((vocab - 1) >> bits) bits += 2;
  const u32 token = threshold(waves, vocab, bits, share(mass(least), draw.uniform), [&](u32 token) {
    const Item item = weighed(token);
    return Item{token, item.key >= least ? item.weight : 0};
  });
  if (thread_index() == 0) picks[block_index()] = {token, picked.top_logit, picked.mass, logits[token]};
}
