// Adds each row's experts, times their weights, to the residual stream. A block takes 512 columns
// of one row. The first also clears the counts for the next `route`.
//
// Order: a row's choices in turn, then the shared expert, and then the residual.
// Bytes: each result once.

constexpr u32 THREADS = 128;

DEVICE void add_times(Quad& sum, float weight, Quad values) {
#pragma unroll
  for (int c = 0; c < 4; c++) sum.of[c] += weight * values.of[c];
}

KERNEL(THREADS) combine(u32 width, const Choice* choices, const float* results, const float* shared,
                        const float* logits, u32* counts, float* residual, u16* operand, float* squares,
                        const float* gain) {
  const u32 blocks = (width + 4 * THREADS - 1) / (4 * THREADS), row = block_index() / blocks;
  const u32 own = (block_index() % blocks * THREADS + thread_index()) * 4, column = smaller(own, width - 4);
  auto quad_of = [&](const float* rows, u32 index) { return *(const Quad*)(rows + u64(index) * width + column); };
  release_next();
  await_previous();
  for (u32 expert = thread_index(); block_index() == 0 && expert < EXPERTS; expert += THREADS) counts[expert] = 0;

  const Choice* mine = choices + row * CHOSEN;
  const Quad before = quad_of(residual, row);
  Quad sum = {};
  if (mine->expert != NONE) {
#pragma unroll 8
    for (u32 choice = 0; choice < CHOSEN; choice++) add_times(sum, mine[choice].weight, quad_of(results, mine[choice].place));
  }
  if (HAS_SHARED) add_times(sum, sigmoid(logits[u64(row) * (EXPERTS + 1) + EXPERTS]), quad_of(shared, row));
#pragma unroll
  for (int c = 0; c < 4; c++) sum.of[c] += before.of[c];
  write_stream({residual, operand, squares}, own < width, row, column, width, sum, load_gain(gain, column));
}
