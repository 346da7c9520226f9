// A matrix of INPUTS columns, in strips of 16 rows, and how a lane gets its share of one tile.
//
// With 16 BITS a tile is BF16. Otherwise it is as `packed.rs` describes. A plane of four words
// a row goes row by row, and in the others each word of row `r` lies beside that of row `r + 8`.
// Unpacking gives each weight's exact value in WEIGHT_UNITs, and rounds that to the nearest BF16.

// The kinds of SCALES, as `quant/mod.rs` describes them.
enum { STEP, WIDE_STEP, STEP_AND_MINIMUM, FACTORS, NARROW_FACTORS, SIGNED_FACTORS };

constexpr int STEPS = INPUTS / 32;
#if BITS == 16
constexpr u32 TILE_BYTES = 2 * TILE;
#else
constexpr u32 TILE_BYTES = 64 * BITS + (SCALES == STEP_AND_MINIMUM ? 64 : 32);
#endif
constexpr u32 STRIP_BYTES = STEPS * TILE_BYTES + (K_TYPE ? STEPS / 8 * 64 : 0);
// From the matrix unit every code comes 16 times as large, so that an upper nibble needs no shift.
#ifdef MATRIX_UNPACKS
constexpr float UNIT_OF_CODES = 16 * CODE_UNIT;
#else
constexpr float UNIT_OF_CODES = CODE_UNIT;
#endif
constexpr float WEIGHT_UNIT = BITS == 16 ? 1 : UNIT_OF_CODES * STEP_UNIT;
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

constexpr int LOW = BITS < 4 ? 2 : 4, HIGH = BITS - LOW;
constexpr bool HAS_MINIMUM = SCALES == STEP_AND_MINIMUM || SCALES == FACTORS || SCALES == NARROW_FACTORS;
// The four lanes of a quad may have parts of the same two rows. If four bytes make those rows' scales, each takes one.
constexpr bool SHARES_SCALES = ROWS_LIE_IN_QUADS && (SCALES == FACTORS || SCALES == SIGNED_FACTORS);
// A lane unpacks only its share, so that no weight is unpacked twice in a wave.
struct Packed { u32 low[2], high[2], own[2], scales[2]; };
struct alignas(8) Twins { u32 of[2]; };

#ifdef LEVELS_0
constexpr bool HAS_LEVELS = true;
constexpr float ZERO = 128, UNIT = 1.f / DIVISOR;

// The level of the code in each byte.
DEVICE u32 levels(u32 codes) {
  const u32 within = codes & 0x07070707, upper = (codes >> 3 & 0x01010101) * 255;
  return pick_bytes(LEVELS_0, LEVELS_4, within) & ~upper | pick_bytes(LEVELS_8, LEVELS_12, within) & upper;
}
#else
constexpr bool HAS_LEVELS = false;
constexpr float ZERO = 1 << (BITS - 1), UNIT = 1;
DEVICE u32 levels(u32 codes) { return codes; }
#endif

// The word that holds part `index` of a plane with fewer than four WORDS a row.
template <int WORDS>
DEVICE u32 narrow_word(const u32* plane, u32 index) {
  return ((const Twins*)plane)[index / 4 % 8 * WORDS + index % 4 * WORDS / 4].of[index / 32];
}

// The tile lies in this block of 256 columns of its strip.
DEVICE Packed fetch(const char* strip, const char* tile, u32 block) {
  const u32 *low = (const u32*)tile, *high = low + 16 * LOW, *own = high + 16 * HIGH;
  const Twins* blocks = (const Twins*)(strip + STEPS * TILE_BYTES) + block * 8;
  Packed packed = {};
#pragma unroll
  for (int part = 0; part < 2; part++) {
    const u32 index = share_index(part), row = index / 4 % 8, twin = index / 32;
    if (HIGH == 4) packed.high[part] = high[index];
    else if (HIGH > 0) packed.high[part] = narrow_word<HIGH>(high, index);
    if (SHARES_SCALES) continue;
    if (SCALES == STEP_AND_MINIMUM) packed.scales[part] = narrow_word<1>(own, index);
    else packed.own[part] = own[row];
    if (K_TYPE) packed.scales[part] = blocks[row].of[twin];
  }
  if (SHARES_SCALES) {
    packed.own[0] = SCALES == FACTORS ? ((const unsigned char*)own)[lane()] : ((const signed char*)own)[lane()];
    packed.scales[0] = ((const u16*)blocks)[SCALES == FACTORS ? lane() : lane() / 2 * 2];
  }
  // Apart from the loads above, so that the compiler can merge those.
#pragma unroll
  for (int part = 0; part < 2; part++)
    packed.low[part] = LOW == 4 ? load_once(low + share_index(part)) : narrow_word<LOW>(low, share_index(part));
  return packed;
}

// A step in STEP_UNITs, and a minimum in WEIGHT_UNITs.
struct Scale { float step, least; };

DEVICE Scale own_scale(u32 own, u32 both, u32 half) {
  if (SCALES == STEP_AND_MINIMUM) return {from_half(both) * STEP_UNIT, from_half(both >> 16) * WEIGHT_UNIT};
  const u32 of_half = own >> half * 8;
  if (SCALES == NARROW_FACTORS) own = of_half & 15 | of_half << 4 & 0x0f00;
  if (HAS_MINIMUM)
    return {times_half(byte_times(own, 0, STEP_UNIT), both), times_half(byte_times(own, 1, WEIGHT_UNIT), both >> 16)};
  constexpr float FACTOR = UNIT * STEP_UNIT;
  float step = SCALES == WIDE_STEP ? widen(own) : from_half(K_TYPE ? both : own);
  step *= K_TYPE ? byte_times(own ^ 0x8080, half, FACTOR) - 128 * FACTOR : FACTOR;
  return {step, step * (ZERO * UNIT_OF_CODES)};
}

DEVICE Scale scale_of(const Packed& packed, int part) {
  // Which half of the tile's columns this part is in.
  const u32 half = share_index(part) % 4 / 2;
#if ROWS_LIE_IN_QUADS
  if (SHARES_SCALES) {
    const float unit = SCALES == FACTORS && lane() % 2 == 1 ? WEIGHT_UNIT : UNIT * STEP_UNIT;
    const float own = times_half(int(packed.own[0]) * unit, packed.scales[0]);
    if (SCALES == FACTORS) return {from_quad(own, 2 * part), from_quad(own, 2 * part + 1)};
    const float step = from_quad(own, 2 * part + half);
    return {step, step * (ZERO * UNIT_OF_CODES)};
  }
#endif
  const u32 first = share_index(part) / 32 * 2;
  return own_scale(opaque(packed.own[part] >> first * 8), packed.scales[part], half);
}

// The first four codes of a part, or its `odd` four, in a byte each.
DEVICE u32 codes_of(const Packed& packed, int part, int odd) {
  const u32 quarter = share_index(part) % 4;
  const u32 low = packed.low[part] >> (LOW == 4 ? 4 * odd : quarter % 2 * 4 + 2 * odd);
  const u32 high = rotated_left(packed.high[part], LOW - (quarter * 2 + odd) * HIGH % 8);
  return levels(low & ((1 << LOW) - 1) * 0x01010101u | high & ((1 << HIGH) - 1) * (0x01010101u << LOW));
}

DEVICE float code_of(const Packed& packed, int part, int odd, int byte) {
#ifdef MATRIX_UNPACKS
  if (BITS == 4 && !HAS_LEVELS && odd)
    return matrix_code({packed.low[0] & 0xf0f0f0f0, packed.low[1] & 0xf0f0f0f0}, part, byte, 1);
  return matrix_code({codes_of(packed, 0, odd), codes_of(packed, 1, odd)}, part, byte, 16);
#else
  return byte_code(codes_of(packed, part, odd), byte);
#endif
}

// Whole waves call this.
DEVICE Share unpack_share(const Packed& packed) {
  Share share;
#pragma unroll
  for (int part = 0; part < 2; part++) {
    const auto [step, least] = scale_of(packed, part);
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
#pragma unroll
      for (int pair = 0; pair < 2; pair++) {
        float values[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
          const float code = code_of(packed, part, odd, 2 * pair + i);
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
