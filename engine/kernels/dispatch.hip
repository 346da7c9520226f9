// Copies each row's operand and squares to a place in the segments of each of its experts. One block
// to a row. Each works out for itself where the experts start, and the first lists the segments.
//
// Bytes: each row is read once, and written once for each choice.

constexpr int OWN = (EXPERTS + 31) / 32;
constexpr u32 THREADS = 256;

KERNEL(THREADS) dispatch(u32 width, u32 most_segments, const u32* counts, Choice* choices,
                         Segment* segments, const u16* from_operand, const float* from_squares, u16* operand,
                         float* squares) {
  SHARED u32 starts[OWN * 32];
  SHARED u32 places[CHOSEN];
  const u32 row = block_index();
  release_next();
  await_previous();
  if (wave() == 0) {
    Choice* choice = choices + row * CHOSEN + smaller(lane(), CHOSEN - 1);
    const u32 expert = choice->expert, rank = choice->place;
    // A lane takes adjacent experts.
    u32 own[OWN], used = 0, start = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) own[i] = lane() * OWN + i < EXPERTS ? counts[lane() * OWN + i] : 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) used += (own[i] + SEGMENT_ROWS - 1) / SEGMENT_ROWS;
#pragma unroll
    for (u32 mask = 1; mask < 32; mask *= 2) {
      const u32 other = shuffle_xor(used, mask);
      if (lane() & mask) start += other;
      used += other;
    }
#pragma unroll
    for (int i = 0; i < OWN; i++) {
      starts[lane() * OWN + i] = start;
      for (u32 first = 0; row == 0 && first < own[i]; first += SEGMENT_ROWS)
        segments[start + first / SEGMENT_ROWS] = {lane() * OWN + i, smaller(own[i] - first, SEGMENT_ROWS)};
      start += (own[i] + SEGMENT_ROWS - 1) / SEGMENT_ROWS;
    }
    for (u32 spare = used + lane(); row == 0 && spare < most_segments; spare += 32) segments[spare] = {};
    wave_sync();
    if (lane() < CHOSEN) places[lane()] = expert == NONE ? NONE : choice->place = starts[expert] * SEGMENT_ROWS + rank;
  }
  block_sync();
  if (places[0] == NONE) return;

  for (u32 column = thread_index() * 8; column < width; column += THREADS * 8) {
    const Part part = *(const Part*)(from_operand + tiled(row, column, width));
    const float group = from_squares[(u64(row) * width + column) / 16];
    for (u32 choice = 0; choice < CHOSEN; choice++) {
      *(Part*)(operand + tiled(places[choice], column, width)) = part;
      if (column % 16 == 0) squares[(u64(places[choice]) * width + column) / 16] = group;
    }
  }
}
