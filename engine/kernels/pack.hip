// Writes rows `first` on of a tensor into a tiled matrix. One block to a row.
//
// The values come from a row-major `source`, or with SEEDED from the function that the protocol
// crate's `Seeded` defines. Each run of eight rows lands `stride` rows after the run before it.

DEVICE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

KERNEL(256) pack(u16* matrix, u32 width, u32 first, u32 target, u32 stride,
#if SEEDED
                 u32 key, float offset, float scale
#else
                 const u16* source
#endif
) {
  const u32 row = first + block_index();
  for (u32 column = thread_index(); column < width; column += 256) {
#if SEEDED
    const float uniform = float(mix(mix(row * width + column) + key) >> 8) / (1 << 23) - 1;
    const u16 value = narrow((offset + uniform) * scale);
#else
    const u16 value = source[u64(block_index()) * width + column];
#endif
    matrix[tiled(target + row / 8 * stride + row % 8, column, width)] = value;
  }
}
