// A matrix of INPUTS columns, in strips of 16 rows, and how a lane gets its share of one tile.
//
// With 16 BITS a tile is BF16. Otherwise it is as `packed.rs` describes, row by row in each plane.
// Unpacking gives each weight's exact value, and rounds that to the nearest BF16.

constexpr int STEPS = INPUTS / 32;
constexpr u32 TILE_BYTES = BITS == 16 ? 2 * TILE : 64 * BITS + 32;
constexpr u32 STRIP_BYTES = STEPS * TILE_BYTES + (K_TYPE ? STEPS / 8 * 64 : 0);

// A strip past the end stands for the last one, and its results are dropped.
DEVICE const char* weight_strip(const char* matrix, u32 strip, u32 rows) {
  return matrix + u64(smaller(strip, (rows - 1) / 16)) * STRIP_BYTES;
}

#if BITS == 16

typedef Fragment Packed;

DEVICE Packed fetch(const char*, const char* tile, u32) {
  Fragment fragment;
#pragma unroll
  for (int part = 0; part < PARTS; part++)
    fragment.parts[part] = load_once((const Part*)tile + part_index(part));
  return fragment;
}

DEVICE Fragment unpack(const Packed& packed) { return packed; }

#else

constexpr int HIGH = BITS - 4;
constexpr bool HAS_MINIMUM = K_TYPE && BITS < 6;
struct Packed { u32 low[PARTS], high[PARTS], own[PARTS], scales[PARTS]; };

// The tile lies in this block of 256 columns of its strip.
DEVICE Packed fetch(const char* strip, const char* tile, u32 block) {
  const u32 *low = (const u32*)tile, *high = low + 64;
  const u32* blocks = (const u32*)(strip + STEPS * TILE_BYTES);
  Packed packed = {};
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    const u32 row = part_index(part) / 4, quarter = part_index(part) % 4;
    packed.low[part] = load_once(low + part_index(part));
    if (HIGH > 0) packed.high[part] = high[row * HIGH + quarter * HIGH / 4];
    packed.own[part] = ((const u16*)(high + 16 * HIGH))[row];
    if (K_TYPE) packed.scales[part] = blocks[block * 16 + row];
  }
  return packed;
}

DEVICE Fragment unpack(const Packed& packed) {
  Fragment fragment;
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    const u32 quarter = part_index(part) % 4, own = packed.own[part], both = packed.scales[part];
    float step = from_half(K_TYPE ? both : own), least = 0;
    if (HAS_MINIMUM) step *= byte_less(own, 0, 0), least = from_half(both >> 16) * byte_less(own, 1, 0);
    else if (K_TYPE) step *= byte_less((own >> quarter / 2 * 8) ^ 128, 0, 128);
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
      const u32 high = packed.high[part] >> (quarter * 2 + odd) * HIGH % 8;
      const u32 codes =
          packed.low[part] >> 4 * odd & 0x0f0f0f0f | high << 4 & ((1 << HIGH) - 1) * 0x10101010u;
#pragma unroll
      for (int pair = 0; pair < 2; pair++) {
        float values[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
          const float code = byte_less(codes, 2 * pair + i, HAS_MINIMUM ? 0 : 1 << (BITS - 1));
          values[i] = code * step - least;
        }
        fragment.parts[part][2 * odd + pair] = narrow_pair(values[0], values[1]);
      }
    }
  }
  return fragment;
}

#endif
