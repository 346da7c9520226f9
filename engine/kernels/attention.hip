// What both attention kernels share. Each keeps a running softmax over cache blocks, for up to 16
// queries that share a KV head in each wave. Scores are in powers of two.

constexpr u32 GROUP = HEADS / KV_HEADS;
constexpr int KEY_STEPS = SIZE / 32;
// The sums for a wide head would not fit in registers, so its values are taken in two slices.
constexpr u32 SLICES = SIZE > 128 ? 2 : 1, SLICE = SIZE / SLICES;
constexpr int VALUE_TILES = SLICE / 16;
// Below any score, and finite, so that a query that has seen no key yet gives no NaN.
constexpr float FLOOR = -1e30f;

DEVICE float score_scale() { return LOG2_E * inverse_sqrt(SIZE); }

DEVICE const float* head_gates(const float* gates, u32 row, u32 head) {
  return gates + (u64(row) * QKV_HEADS + 2 * head + 1) * SIZE;
}

DEVICE float gated(float value, const float* gate) { return GATED ? value * sigmoid(*gate) : value; }

// Zeroes the columns from `count` on. What a cache block holds there may be NaN.
DEVICE void keep_columns(Fragment& fragment, int count) {
#pragma unroll
  for (int part = 0; part < PARTS; part++)
#pragma unroll
    for (int word = 0; word < 4; word++) {
      const int left = count - int(part_index(part) % 4 * 8 + word * 2);
      fragment.parts[part][word] &= left > 1 ? 0xffffffff : left == 1 ? 0xffff : 0;
    }
}
