// A matrix of INPUTS columns, in strips of 16 rows, and how a lane gets its share of one tile.
//
// With 16 BITS a tile is BF16. Otherwise it is as `packed.rs` describes. A plane of four words
// a row goes row by row, and in the others each word of row `r` lies beside that of row `r + 8`.
// Unpacking gives each weight's exact value in WEIGHT_UNITs, and rounds that to the nearest BF16.

constexpr int STEPS = INPUTS / 32;
constexpr u32 TILE_BYTES = BITS == 16 ? 2 * TILE : 64 * BITS + 32;
constexpr u32 STRIP_BYTES = STEPS * TILE_BYTES + (K_TYPE ? STEPS / 8 * 64 : 0);
constexpr float WEIGHT_UNIT = BITS == 16 ? 1 : CODE_UNIT * STEP_UNIT;
// A product that could be staged must sum in the same order when it is not.
#if K_WAVES == 1
constexpr bool STAGEABLE = true;
#else
constexpr bool STAGEABLE = false;
#endif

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
    fragment.parts[part] = STAGEABLE ? load_as_staged<true>((const Part*)tile, part_index(part))
                                     : load_once((const Part*)tile + part_index(part));
  return fragment;
}

DEVICE Fragment unpack(const Packed& packed) { return packed; }

#else

constexpr int HIGH = BITS - 4;
constexpr bool HAS_MINIMUM = K_TYPE && BITS < 6;
// A lane unpacks only its share, so that no weight is unpacked twice in a wave.
struct Packed { u32 low[2], high[2], own[2], scales[2]; };
struct alignas(8) Twins { u32 of[2]; };

// The tile lies in this block of 256 columns of its strip.
DEVICE Packed fetch(const char* strip, const char* tile, u32 block) {
  const u32 *low = (const u32*)tile, *high = low + 64, *own = high + 16 * HIGH;
  const Twins* blocks = (const Twins*)(strip + STEPS * TILE_BYTES) + block * 8;
  Packed packed = {};
#pragma unroll
  for (int part = 0; part < 2; part++) {
    const u32 index = share_index(part), row = index / 4 % 8, twin = index / 32;
    if (HIGH == 4) packed.high[part] = high[index];
    else if (HIGH > 0) packed.high[part] = ((const Twins*)high)[row * HIGH + index % 4 * HIGH / 4].of[twin];
    packed.own[part] = own[row];
    if (K_TYPE) packed.scales[part] = blocks[row].of[twin];
  }
  // Apart from the loads above, so that the compiler can merge those.
#pragma unroll
  for (int part = 0; part < 2; part++) packed.low[part] = load_once(low + share_index(part));
  return packed;
}

DEVICE Share unpack_share(const Packed& packed) {
  Share share;
#pragma unroll
  for (int part = 0; part < 2; part++) {
    const u32 quarter = share_index(part) % 4, first = share_index(part) / 32 * 2;
    const u32 own = opaque(packed.own[part] >> first * 8), both = packed.scales[part];
    float step = from_half(K_TYPE ? both : own);
    if (HAS_MINIMUM) step = times_half(byte_times(own, 0, STEP_UNIT), both);
    else if (K_TYPE) step *= byte_times(own ^ 0x8080, quarter / 2, STEP_UNIT) - 128 * STEP_UNIT;
    else step *= STEP_UNIT;
    const float least = HAS_MINIMUM ? times_half(byte_times(own, 1, WEIGHT_UNIT), both >> 16)
                                    : step * ((1 << (BITS - 1)) * CODE_UNIT);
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
          const float code = byte_code(codes, 2 * pair + i);
          values[i] = code * step - least;
        }
        share.parts[part][2 * odd + pair] = narrow_pair(values[0], values[1]);
      }
    }
  }
  return share;
}

DEVICE Fragment unpack(const Packed& packed) {
  const Fragment fragment = fragment_of(unpack_share(packed));
  return STAGEABLE ? as_staged(fragment) : fragment;
}

#endif
