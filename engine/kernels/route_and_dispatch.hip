// `route` and `dispatch` in one launch, for up to eight rows that have a segment for each of their choices.
// Every block chooses for all rows, with a wave to each, and then copies 2,048 columns of one.
//
// An expert takes the segment of the first choice that names it, so those of later ones stay empty.
// Bytes: each row is read once, and written once for each choice.

constexpr u32 THREADS = 256;

KERNEL(THREADS) route_and_dispatch(const Row* rows, u32 count, const float* logits, u32 stride, Choice* choices, u32 width,
                                   Segment* segments, const u16* from_operand, const float* from_squares, u16* operand,
                                   float* squares) {
  SHARED u32 experts[THREADS / 32 * CHOSEN];
  SHARED u32 places[CHOSEN];
  const u32 row = block_index() % count, column = (block_index() / count * THREADS + thread_index()) * 8;
  const u32 own = wave() * CHOSEN + lane();
  const bool has_choice = wave() < count && lane() < CHOSEN;
  release_next();
  await_previous();
  const Part part = *(const Part*)(from_operand + tiled(row, smaller(column, width - 8), width));
  const float group = from_squares[(u64(row) * width + smaller(column, width - 8)) / 16];
  Choice choice = {};
  if (wave() < count) choice = choose(rows, wave(), logits, stride);
  if (has_choice) experts[own] = choice.expert;
  block_sync();

  if (has_choice && wave() == row) {
    u32 first = own, rank = 0, all = 0;
#pragma unroll 8
    for (u32 other = 0; other < count * CHOSEN; other++)
      if (experts[other] == choice.expert) first = smaller(first, other), rank += other < own, all++;
    const bool is_padding = choice.expert == NONE;
    places[lane()] = choice.place = is_padding ? NONE : first * SEGMENT_ROWS + rank;
    if (block_index() == row) {
      choices[own] = choice;
      segments[own] = is_padding || rank > 0 ? Segment{} : Segment{choice.expert, all};
    }
  }
  block_sync();
  if (places[0] == NONE || column >= width) return;
  for (u32 index = 0; index < CHOSEN; index++) {
    *(Part*)(operand + tiled(places[index], column, width)) = part;
    if (column % 16 == 0) squares[(u64(places[index]) * width + column) / 16] = group;
  }
}
