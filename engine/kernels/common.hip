// Layouts and helpers that all kernels share. The structs mirror `batch.rs` and `ops.rs`.

constexpr u32 NONE = 0xffffffff;
constexpr u32 TILE = 16 * 32, TILE_PARTS = TILE / 8;
constexpr u32 BLOCK_TOKENS = 32;
constexpr float LOG2_E = 1.4426950408889634f;

struct Row { u32 token, position, length, cache_row, table, slot, snapshot; };
struct Draw { float inverse_temperature; u32 top_k, top_p, uniform; };
struct Output { u32 row, forced; Draw draw; };
struct Choice { u32 expert, place; float weight; };
struct Segment { u32 expert, rows; };
struct Picked { u32 top; float top_logit, mass, forced_logit; };

DEVICE u32 wave() { return same_in_wave(thread_index() / 32); }
DEVICE u32 smaller(u32 a, u32 b) { return b < a ? b : a; }
DEVICE u32 take_ticket(u32* counter) { return fetch_add(counter, 1); }
DEVICE float larger(float a, float b) { return b > a ? b : a; }
DEVICE float shuffle_xor(float x, u32 mask) { return float_of(shuffle_xor(bits_of(x), mask)); }
DEVICE float exponential(float x) { return power_of_two(x * LOG2_E); }
DEVICE float sigmoid(float x) { return reciprocal(1 + exponential(-x)); }
DEVICE float widen(u16 value) { return float_of(u32(value) << 16); }

// The sum over each aligned group of `WIDTH` lanes, in all of them.
template <u32 WIDTH>
DEVICE float lane_sum(float value) {
#pragma unroll
  for (u32 mask = WIDTH / 2; mask > 0; mask /= 2) value += shuffle_xor(value, mask);
  return value;
}

// Whether this is the last of `count` blocks to arrive. That one sees what the others wrote, and
// leaves the counter at zero.
DEVICE bool is_last(u32* counter, u32 count) {
  SHARED u32 ticket;
  device_fence();
  block_sync();
  if (thread_index() == 0) ticket = take_ticket(counter);
  block_sync();
  if (ticket + 1 != count) return false;
  device_fence();
  if (thread_index() == 0) *counter = 0;
  return true;
}

DEVICE float inverse_rms(float sum_of_squares, u32 count, float epsilon) {
  return inverse_sqrt(sum_of_squares / count + epsilon);
}

// Weights and operands are stored tile by tile, each row of tiles contiguous.
DEVICE u64 tiled(u32 row, u32 column, u32 width) {
  return (u64(row / 16) * (width / 32) + column / 32) * TILE + row % 16 * 32 + column % 32;
}

// With `FEW_ROWS`, rows 8 to 15 of the tile may be left out, and so may their results. Those from
// `rows` on are never read, and their results mean nothing.
template <bool FEW_ROWS = false, bool AS_STAGED = false>
DEVICE Fragment load(const u16* tile, u32 rows = 16) {
  Fragment fragment = {};
#pragma unroll
  for (int part = 0; part < (FEW_ROWS ? NARROW_PARTS : PARTS); part++) {
    const u32 row = part_index(part) / 4, index = (row < rows ? row : 0) * 4 + part_index(part) % 4;
    fragment.parts[part] =
        AS_STAGED ? load_as_staged<false>((const Part*)tile, index) : ((const Part*)tile)[index];
  }
  return fragment;
}

// Four adjacent columns of one row.
struct alignas(16) Quad { float of[4]; };

DEVICE void store_narrowed(u16* target, Quad quad) {
  struct alignas(8) Narrowed { u32 low, high; };
  *(Narrowed*)target = {narrow(quad.of[0]) | u32(narrow(quad.of[1])) << 16,
                        narrow(quad.of[2]) | u32(narrow(quad.of[3])) << 16};
}

struct Stream { float* residual; u16* operand; float* squares; };

// Whole waves call this, with 16 adjacent columns in each four lanes. Only `live` lanes write.
DEVICE void write_stream(Stream stream, bool live, u32 row, u32 column, u32 width, Quad value,
                         Quad gain) {
  float squares = 0;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    squares += value.of[i] * value.of[i];
    gain.of[i] = value.of[i] * gain.of[i];
  }
  squares = lane_sum<4>(squares);
  if (!live) return;
  *(Quad*)(stream.residual + u64(row) * width + column) = value;
  store_narrowed(stream.operand + tiled(row, column, width), gain);
  if (column % 16 == 0) stream.squares[(u64(row) * width + column) / 16] = squares;
}

DEVICE Quad load_gain(const float* gain, u32 column) { return *(const Quad*)(gain + column); }
