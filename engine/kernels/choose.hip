// How a wave chooses a row's experts from its router logits.
//
// Order: the highest logit first, and the lower expert in a tie. The mass adds the lanes pairwise.

constexpr int OWN = (EXPERTS + 31) / 32;

// Orders floats as numbers, with room below them all for an expert that is taken or not there.
DEVICE u32 key_of(float logit) {
  const u32 bits = bits_of(logit), key = bits >> 31 ? ~bits : bits | 0x80000000;
  return key == 0 ? 1 : key;
}

DEVICE float logit_of(u32 key) { return float_of(key >> 31 ? key & 0x7fffffff : ~key); }

// The first CHOSEN lanes each get a choice, which has no place yet.
DEVICE Choice choose(const Row* rows, u32 row, const float* logits, u32 stride) {
  float own[OWN];
#pragma unroll
  for (int i = 0; i < OWN; i++) own[i] = logits[u64(row) * stride + smaller(i * 32 + lane(), EXPERTS - 1)];
  if (rows[row].length == 0) return {NONE, 0, 0};

  u32 keys[OWN], expert = 0;
#pragma unroll
  for (int i = 0; i < OWN; i++) keys[i] = i * 32 + lane() < EXPERTS ? key_of(own[i]) : 0;
  float peak = 0, share = 0;
#pragma unroll 1
  for (u32 choice = 0; choice < CHOSEN; choice++) {
    u32 best = 0, at = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++)
      if (keys[i] > best) best = keys[i], at = i * 32 + lane();
#pragma unroll
    for (u32 mask = 16; mask > 0; mask /= 2) {
      const u32 other = shuffle_xor(best, mask), other_at = shuffle_xor(at, mask);
      if (other > best || other == best && other_at < at) best = other, at = other_at;
    }
#pragma unroll
    for (int i = 0; i < OWN; i++)
      if (at == i * 32 + lane()) keys[i] = 0;
    if (choice == 0) peak = logit_of(best);
    if (lane() == choice) expert = at, share = exponential(logit_of(best) - peak);
  }
  float mass = RENORMALISES ? share : 0;
#pragma unroll
  for (int i = 0; i < OWN; i++)
    if (!RENORMALISES && i * 32 + lane() < EXPERTS) mass += exponential(own[i] - peak);
  mass = lane_sum<32>(mass);
  return {expert, 0, share * reciprocal(mass)};
}
