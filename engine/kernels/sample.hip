// Draws a token for each row that samples, as `sampler.rs` defines it. It follows `pick`.
//
// Tiling: one block to a row. Both filters and the draw are searches for a threshold, two bits in
// each pass. They go over a shortlist of the likeliest tokens, if that holds all that the filters
// keep. Without one, top-p first finds its bin of a histogram, and the draw the wave whose slice of the
// row it falls in.
// Order: weights are integers, so no sum depends on its order, nor on that of the shortlist.
// Bytes: the row once without filters, and two or three times with a shortlist. Without one, top-p
// reads it three times more, and top-k 16 times.

constexpr u32 WAVES = THREADS / 32, ROOM = 2 * THREADS;

struct Sums { u64 of[3]; };
struct Item { u32 key, weight; };
struct Bin { u32 key; u64 weight; };
// The two halves of each bin's weight.
struct Histogram { u32 low[THREADS], high[THREADS]; };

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
    const auto item = item_of(index);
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
  for (u32 i = 0; i < 3; i++) sums.of[i] = wave_sum(lane() < WAVES ? waves[lane()].of[i] : 0);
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

// Lists the likeliest tokens, at least `wanted` of them, and says how many. Only `ROOM` are kept.
// The bar is set among the threads' own best tokens, so `wanted` is at most `THREADS`.
DEVICE u32 shortlist(Sums* waves, const float* logits, u32 vocab, u32 wanted, u32* list, u32* length) {
  u32 best = 0;
#pragma unroll 8
  for (u32 token = thread_index(); token < vocab; token += THREADS) {
    const u32 rank = rank_of(logits[token]);
    best = rank > best ? rank : best;
  }
  const u32 bar = threshold(waves, THREADS, 32, wanted, [&](u32) { return Item{best, 1}; });
  if (thread_index() == 0) *length = 0;
  block_sync();
  if (best >= bar) {
#pragma unroll 8
    for (u32 token = thread_index(); token < vocab; token += THREADS) {
      const u32 at = rank_of(logits[token]) >= bar ? take_ticket(length) : ROOM;
      if (at < ROOM) list[at] = token;
    }
  }
  block_sync();
  return *length;
}

// As `threshold` over the whole row. It searches only the tokens of the bin in which that lies, if `list` has room
// for them. A token's bin rises with its key.
template <class Items, class Bins>
DEVICE u32 threshold_by_bins(Sums* waves, u32 vocab, u64 needed, Items item_of, Bins bin_of, u32* list, u32* length) {
  SHARED Histogram histogram;
  block_sync();
  histogram.low[thread_index()] = histogram.high[thread_index()] = 0;
  if (thread_index() == 0) *length = 0;
  block_sync();
#pragma unroll 8
  for (u32 token = thread_index(); token < vocab; token += THREADS) {
    const u32 weight = item_of(token).weight, bin = bin_of(token);
    if (weight > 0 && fetch_add(histogram.low + bin, weight) > ~weight) fetch_add(histogram.high + bin, 1);
  }
  block_sync();
  auto own_bin = [&](u32 bin) { return Bin{bin, u64(histogram.high[bin]) << 32 | histogram.low[bin]}; };
  const u32 found = threshold(waves, THREADS, 10, needed, own_bin);
  const u64 above = weigh(waves, THREADS, found + 1, 0, own_bin).of[0];
#pragma unroll 8
  for (u32 token = thread_index(); token < vocab; token += THREADS) {
    const u32 at = bin_of(token) == found ? take_ticket(length) : ROOM;
    if (at < ROOM) list[at] = token;
  }
  block_sync();
  const bool listed = *length <= ROOM;
  return threshold(waves, listed ? *length : vocab, 32, listed ? needed - above : needed,
                   [&](u32 index) { return item_of(listed ? list[index] : index); });
}

KERNEL(THREADS) sample(const Output* outputs, u32 vocab, const float* all_logits, Picked* picks) {
  SHARED Sums waves[WAVES];
  SHARED u64 slices[WAVES];
  SHARED u32 list[ROOM], length;
  const Draw draw = outputs[block_index()].draw;
  const float* logits = all_logits + u64(block_index()) * vocab;
  await_previous();
  const Picked picked = picks[block_index()];
  if (draw.inverse_temperature == 0 || !(picked.mass >= 0)) return;

  // The searches go over `count` tokens: those of the list, or those from `first` on.
  bool listed = false;
  u32 first = 0, count = vocab, least = 0;
  auto token_at = [&](u32 index) { return listed ? list[index] : first + index; };
  auto exponent_of = [&](u32 token) { return (logits[token] - picked.top_logit) * draw.inverse_temperature * LOG2_E; };
  auto item_of = [&](u32 token) {
    const float weight = power_of_two(exponent_of(token));
    return Item{rank_of(logits[token]), u32(weight * (1 << 30))};
  };
  // The bins span 32 powers of two, and a token below them has no weight.
  auto bin_of = [&](u32 token) { return u32(maximum(exponent_of(token) * (THREADS / 32) + (THREADS - 1), 0)); };
  auto weighed = [&](u32 index) { return item_of(token_at(index)); };
  auto counted = [&](u32 index) { return Item{rank_of(logits[token_at(index)]), 1}; };
  auto mass = [&] { return weigh(waves, count, least, 0, weighed).of[0]; };
  auto kept = [&](u32 token) {
    const Item item = item_of(token);
    return item.key >= least ? item.weight : 0;
  };

  const bool has_k = draw.top_k > 0 && draw.top_k < vocab, has_p = draw.top_p != NONE;
  u64 whole = has_p && !has_k ? mass() : 0;
  if (has_k ? draw.top_k <= THREADS : has_p) {
    count = shortlist(waves, logits, vocab, has_k ? draw.top_k : THREADS / 2, list, &length);
    listed = count <= ROOM;
    if (listed && !has_k) listed = mass() >= share(whole, draw.top_p);
    if (!listed) count = vocab;
  }
  if (has_k) least = threshold(waves, count, 32, draw.top_k, counted);
  if (has_k && has_p) whole = mass();
  if (has_p) {
    const u64 nucleus = share(whole, draw.top_p);
    least = listed ? threshold(waves, count, 32, nucleus, weighed)
                   : threshold_by_bins(waves, vocab, nucleus, item_of, bin_of, list, &length);
  }

  u64 needed = listed ? share(mass(), draw.uniform) : 0;
  if (!listed) {
    const u32 width = (vocab + WAVES - 1) / WAVES, end = smaller(vocab, (wave() + 1) * width);
    u64 own = 0;
#pragma unroll 8
    for (u32 token = wave() * width + lane(); token < end; token += 32) own += kept(token);
    own = wave_sum(own);
    if (lane() == 0) slices[wave()] = own;
    block_sync();
    needed = share(wave_sum(lane() < WAVES ? slices[lane()] : 0), draw.uniform);
    u32 slice = WAVES - 1;
    while (slice > 0 && slices[slice] < needed) needed -= slices[slice--];
    first = slice * width, count = smaller(width, vocab - first);
  }
  int bits = 2;
  while ((vocab - 1) >> bits) bits += 2;
  const u32 token = threshold(waves, count, bits, needed, [&](u32 index) {
    return Item{token_at(index), kept(token_at(index))};
  });
  if (thread_index() == 0) picks[block_index()] = {token, picked.top_logit, picked.mass, logits[token]};
}
