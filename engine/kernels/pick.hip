// The greedy choice and the softmax denominator.
//
// Tiling: a block takes a slice of a row, and the last block of the row combines the slices.
// Order: thread `t` takes tokens `t, t + THREADS, ...` of its slice; then lanes, waves and slices.
// Bytes: each logit once.

constexpr u32 THREADS = 256, EACH = 16, SLICE = THREADS * EACH;

struct Best { float logit; u32 token; };

DEVICE Best better(Best a, Best b) {
  return b.logit > a.logit || (b.logit == a.logit && b.token < a.token) ? b : a;
}

DEVICE Best best_of_wave(Best best) {
#pragma unroll
  for (u32 mask = 16; mask > 0; mask /= 2)
    best = better(best, {shuffle_xor(best.logit, mask), shuffle_xor(best.token, mask)});
  return best;
}

struct Slice { float logit; u32 token; float mass; };

// Minus infinity weighs nothing, even beside itself.
DEVICE float weigh(float logit, float top) {
  return power_of_two((logit - larger(-1e30f, top)) * LOG2_E);
}

KERNEL(THREADS) pick(const Output* outputs, u32 vocab, const float* all_logits, Picked* picks,
                     Slice* all_slices, u32* tickets) {
  SHARED Best bests[THREADS / 32];
  SHARED float masses[THREADS / 32];
  const u32 count = (vocab + SLICE - 1) / SLICE, row = block_index() / count;
  const float* logits = all_logits + u64(row) * vocab;
  const Best nothing = {float_of(0xff800000), 0};
  await_previous();

  float own[EACH];
  Best best = nothing;
#pragma unroll
  for (u32 i = 0; i < EACH; i++) {
    const u32 token = block_index() % count * SLICE + i * THREADS + thread_index();
    own[i] = token < vocab ? logits[token] : nothing.logit;
    best = better(best, {own[i], token});
  }
  best = best_of_wave(best);
  if (lane() == 0) bests[wave()] = best;
  block_sync();
  best = best_of_wave(bests[lane() % (THREADS / 32)]);

  float mass = 0;
#pragma unroll
  for (u32 i = 0; i < EACH; i++) mass += weigh(own[i], best.logit);
  mass = lane_sum<32>(mass);
  if (lane() == 0) masses[wave()] = mass;
  block_sync();
  mass = lane_sum<THREADS / 32>(masses[lane() % (THREADS / 32)]);
  if (thread_index() == 0) all_slices[block_index()] = {best.logit, best.token, mass};
  if (!is_last(tickets + row, count) || wave() > 0) return;

  const FRESH Slice* slices = all_slices + row * count;
  best = nothing, mass = 0;
  for (u32 i = lane(); i < count; i += 32) best = better(best, {slices[i].logit, slices[i].token});
  best = best_of_wave(best);
  for (u32 i = lane(); i < count; i += 32) mass += slices[i].mass * weigh(slices[i].logit, best.logit);
  mass = lane_sum<32>(mass);
  if (lane() > 0) return;
  const u32 forced = outputs[row].forced;
  picks[row] = {best.token, best.logit, mass, forced == NONE ? best.logit : logits[forced]};
}
