// Starts the residual stream from the embedding table. One block to a row.

KERNEL(256) embed(const Row* rows, const char* table, float* residual, u16* operand, float* squares,
                  const float* gain, float multiplier) {
  SHARED Part values[INPUTS / 8];
  const u32 row = block_index(), token = rows[row].token;
  const char* strip = table + u64(token / 16) * STRIP_BYTES;
  release_next();
#pragma unroll 10
  for (u32 step = wave(); step < STEPS; step += 8) {
    const Fragment tile = unpack(fetch(strip, strip + step * TILE_BYTES, step / 8));
#pragma unroll
    for (int part = 0; part < PARTS; part++)
      if (part_index(part) / 4 == token % 16)
        values[step * 4 + part_index(part) % 4] = tile.parts[part];
  }
  block_sync();
  await_previous();
  for (u32 start = wave() * 128; start < INPUTS; start += 1024) {
    const u32 own = start + lane() * 4, column = smaller(own, INPUTS - 4);
    Quad value;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      value.of[i] = widen(((const u16*)values)[column + i]) / WEIGHT_UNIT;
      if (MULTIPLIED) value.of[i] *= multiplier;
    }
    write_stream({residual, operand, squares}, own < INPUTS, row, column, INPUTS, value,
                 load_gain(gain, column));
  }
}
