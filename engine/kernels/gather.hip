// Copies the rows whose logits are wanted to the front of the head's buffers. One block to a row.

KERNEL(256) gather(const Output* outputs, u32 width, const u16* from_operand,
                   const float* from_squares, u16* operand, float* squares) {
  const u32 row = block_index(), source = outputs[row].row, groups = width / 16;
  release_next();
  await_previous();
  for (u32 column = thread_index(); column < width; column += 256) {
    operand[tiled(row, column, width)] = from_operand[tiled(source, column, width)];
    if (column < groups) squares[row * groups + column] = from_squares[source * groups + column];
  }
}
