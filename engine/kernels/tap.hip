// Copies rows aside: the residual stream, or the heads of a recurrent state. One block to a row.
//
// The next kernel may start at once, but writes nothing until this one has ended.

KERNEL(256) tap(const float* residual, u32 width, float* out, u32 stride, float multiplier) {
  const u64 row = block_index();
  release_next();
  await_previous();
  for (u32 column = thread_index(); column < width; column += 256) {
    out[row * stride + column] = multiplier * residual[row * width + column];
  }
}
