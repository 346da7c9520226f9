// Starts the residual stream from the embedding table. One block to a row.

KERNEL(256) embed(const Row* rows, const u16* table, u32 width, float* residual, u16* operand,
                  float* squares, const float* gain) {
  const u32 row = block_index(), token = rows[row].token;
  release_next();
  await_previous();
  for (u32 start = wave() * 128; start < width; start += 1024) {
    const u32 own = start + lane() * 4, column = smaller(own, width - 4);
    Quad value;
#pragma unroll
    for (int i = 0; i < 4; i++) value.of[i] = widen(table[tiled(token, column, width) + i]);
    write_stream({residual, operand, squares}, own < width, row, column, width, value,
                 load_gain(gain, column));
  }
}
