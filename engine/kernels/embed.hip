// Starts the residual stream from the embedding table. One block to a row.

KERNEL(256) embed(const Row* rows, const char* table, float* residual, u16* operand, float* squares,
                  const float* gain, float multiplier) {
  SHARED Part values[INPUTS / 8];
  const u32 row = block_index(), token = rows[row].token;
  const char* strip = table + u64(token / 16) * STRIP_BYTES;
  release_next();
#if BITS == 16
#pragma unroll 10
  for (u32 step = wave(); step < STEPS; step += 8) {
    const Fragment tile = fetch(strip, strip + step * TILE_BYTES, step / 8);
#pragma unroll
    for (int part = 0; part < PARTS; part++)
      if (part_index(part) / 4 == token % 16)
        values[step * 4 + part_index(part) % 4] = tile.parts[part];
  }
#else
  // A wave asks for several tiles before it waits for one.
  constexpr int TOGETHER = STEPS < 80 ? (STEPS + 7) / 8 : 10;
  constexpr bool NONE_LEFT_OVER = STEPS % (8 * TOGETHER) == 0;
  for (u32 first = wave(); first < STEPS; first += 8 * TOGETHER) {
    Packed tiles[TOGETHER];
#pragma unroll
    for (int i = 0; i < TOGETHER; i++) {
      const u32 step = NONE_LEFT_OVER ? first + 8 * i : smaller(first + 8 * i, STEPS - 1);
      tiles[i] = fetch(strip, strip + step * TILE_BYTES, step / 8);
    }
    keep_order();
#pragma unroll
    for (int i = 0; i < TOGETHER; i++) {
      const u32 step = first + 8 * i;
      if (!NONE_LEFT_OVER && step >= STEPS) break;
      const Share share = unpack_share(tiles[i]);
#pragma unroll
      for (int part = 0; part < 2; part++)
        if (share_index(part) / 4 == token % 16)
          values[step * 4 + share_index(part) % 4] = share.parts[part];
    }
  }
#endif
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
