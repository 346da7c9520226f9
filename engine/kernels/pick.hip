// The greedy choice and the softmax denominator. One block to a row, in two passes over it.
//
// Order: thread `t` takes tokens `t, t + THREADS, ...`; then lanes, then waves.

constexpr u32 THREADS = 1024;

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

KERNEL(THREADS) pick(const Output* outputs, u32 vocab, const float* all_logits, Picked* picks) {
  SHARED Best bests[32];
  SHARED float masses[32];
  const float* logits = all_logits + u64(block_index()) * vocab;

  Best best = {float_of(0xff800000), 0};
#pragma unroll 16
  for (u32 token = thread_index(); token < vocab; token += THREADS)
    best = better(best, {logits[token], token});
  best = best_of_wave(best);
  if (lane() == 0) bests[wave()] = best;
  block_sync();
  best = best_of_wave(bests[lane()]);

  float mass = 0;
#pragma unroll 16
  for (u32 token = thread_index(); token < vocab; token += THREADS)
    mass += power_of_two((logits[token] - best.logit) * LOG2_E);
  mass = lane_sum<32>(mass);
  if (lane() == 0) masses[wave()] = mass;
  block_sync();
  mass = lane_sum<32>(masses[lane()]);

  if (thread_index() > 0) return;
  const u32 forced = outputs[block_index()].forced;
  picks[block_index()] = {best.token, best.logit, mass, forced == NONE ? best.logit : logits[forced]};
}
