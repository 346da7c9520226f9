// Starts the residual stream from the embedding table. One block to a row.

KERNEL(256) embed(const Row* rows, const u16* table, u32 width, float* residual, u16* operand,
                  float* squares, const float* gain) {
  const u32 row = block_index(), token = rows[row].token;
  for (u32 column = thread_index(); column < width; column += 256) {
    const float value = widen(table[tiled(token, column, width)]);
    write_stream({residual, operand, squares, gain}, true, row, column, width, value);
  }
}
