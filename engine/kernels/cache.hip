// The KV cache's layout and its elements: BF16, or with FP8, E4M3 that saturates at 448.

// The heads of a row of projections: its queries, each followed by its gate if they are GATED, then
// its keys, and then its values.
constexpr u32 QKV_HEADS = (1 + GATED) * HEADS + 2 * KV_HEADS;

// One head of one cache block. Keys are tiled as tokens x dimensions, and values the other way.
DEVICE u64 cache_page(u32 block, u32 head, u32 heads, u32 size) {
  return (u64(block) * heads + head) * BLOCK_TOKENS * size;
}

#if FP8

typedef unsigned char Cached;

// To the nearest, ties to even. Below 2^-6 the steps are 2^-9, as are those of an F32 near 16384.
DEVICE Cached to_cache(float value) {
  const float absolute = float_of(bits_of(value) & 0x7fffffff);
  const float magnitude = absolute > 448 ? 448 : absolute;
  const u32 bits = bits_of(magnitude);
  const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
  const u32 code = magnitude < 1.f / 64 ? bits_of(magnitude + 16384) & 15 : normal;
  return bits_of(absolute) >= 0x7f800000 ? 0x7f : code | bits_of(value) >> 24 & 0x80;
}

// As BF16, which holds every E4M3 value. The product moves the exponent's bias, subnormals included.
DEVICE u32 from_cache(u32 code) {
  const u32 low = code & 0x7f, nan = (low + 1 >> 7) * 0x7fc0;
  return bits_of(float_of(low << 20) * 0x1p120f) >> 16 | nan | (code & 0x80) << 8;
}

// Eight elements, which make one part.
struct alignas(8) CachedPart { u32 of[2]; };

DEVICE Part widen(CachedPart codes) {
  Part part;
#pragma unroll
  for (int word = 0; word < 4; word++) {
    const u32 pair = codes.of[word / 2] >> word % 2 * 16;
    part[word] = from_cache(pair) | from_cache(pair >> 8) << 16;
  }
  return part;
}

DEVICE Fragment load_cached(const Cached* tile) {
  Fragment fragment;
  // Widening every tile of a block at once would spill.
  keep_order();
#pragma unroll
  for (int part = 0; part < PARTS; part++)
    fragment.parts[part] = widen(((const CachedPart*)tile)[part_index(part)]);
  return fragment;
}

// A copy to shared memory is widened as it lands.
DEVICE CachedPart start_copy(Part*, const CachedPart* source) { return *source; }
DEVICE void land_copy(Part* target, CachedPart held) {
  keep_order();
  *target = widen(held);
}

#else

typedef u16 Cached;
typedef Part CachedPart;
DEVICE Cached to_cache(float value) { return narrow(value); }

DEVICE Fragment load_cached(const Cached* tile) {
  Fragment fragment;
#pragma unroll
  for (int part = 0; part < PARTS; part++) fragment.parts[part] = load_streamed((const Part*)tile + part_index(part));
  return fragment;
}

#endif
