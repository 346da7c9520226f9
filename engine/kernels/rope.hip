// `rotary.hip` as a kernel of its own, with one wave to each query, key or value head of each row.

KERNEL(128) rope(const Row* rows, u32 count, float* queries, Cached* keys, Cached* values, ROTARY_ARGUMENTS) {
  const u32 index = block_index() * 4 + wave(), row = index / ALL_HEADS, head = index % ALL_HEADS;
  release_next();
  if (index >= count * ALL_HEADS) return;
  float* query = queries + (u64(row) * HEADS + head) * SIZE;
  rotate_head(ROTARY, rows[row], row, head, keys, values, [&](u32 dimension, float value) { query[dimension] = value; });
}
