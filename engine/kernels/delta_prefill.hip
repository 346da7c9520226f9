// The Gated DeltaNet for the rows of prompts.
//
// Tiling: the recurrence takes CHUNK rows in turn, while four more waves convolve and normalise the next
// chunk. Chunks end at multiples of CHUNK positions, so that a snapshot can
// be taken between two. The last of a head's blocks to finish takes the norm, and moves the window on.
// Bytes: besides the states, the results are written and read once in F32.

constexpr u32 WAVES = STATE_WAVES + 4, THREADS = 32 * WAVES;
// How many rows a wave takes at once in the norm, and in a turn of the recurrence's loop.
constexpr int NORMED_ROWS = 4, UNROLLED_ROWS = SHARES;

// The rows from `first` to `end`. `window` has the TAPS - 1 inputs before them. A mask clears those of a fresh
// sequence, since a branch would make each load wait for the one before.
struct Sequence { const float *inputs, *window; u32 window_mask, first, end; };
struct Tapped { const float* inputs; u32 mask; };

DEVICE u32 first_row(const Row* rows, u32 count, u32 table) {
  u32 low = 0;
  for (u32 high = count; low < high;) {
    const u32 middle = (low + high) / 2;
    if (rows[middle].table < table) low = middle + 1;
    else high = middle;
  }
  return low;
}

// A row past the end repeats the last one. With no branch between them, the loads of several rows overlap.
DEVICE const float* inputs_of(const Sequence& sequence, const Head& head, u32 row) {
  return sequence.inputs + u64(smaller(row, sequence.end - 1)) * head.width;
}

// Where the convolution of `row` finds its inputs for `tap`, from `channel` to the end of that vector.
DEVICE Tapped tapped(const Sequence& sequence, const Head& head, u32 row, u32 tap, u32 channel) {
  const u32 in_window = row - sequence.first + tap;
  const bool is_earlier = tap < TAPS - 1 && in_window < TAPS - 1;
  const float* earlier = sequence.window + in_window * HEAD_CHANNELS + channel;
  const float* later = inputs_of(sequence, head, row + tap - (TAPS - 1)) + source_of(head, channel);
  return {is_earlier ? earlier : later, is_earlier ? sequence.window_mask : ~0u};
}

DEVICE float input_at(Tapped tapped, u32 offset) { return float_of(bits_of(tapped.inputs[offset]) & tapped.mask); }

// What a wave needs to convolve ROWS rows of SIZE channels. A lane has every 32nd channel.
template <u32 SIZE, int ROWS>
struct Piece { float inputs[(SIZE + 31) / 32][ROWS + TAPS - 1]; Taps taps[(SIZE + 31) / 32]; };

template <u32 SIZE, int ROWS>
DEVICE void load_piece(Piece<SIZE, ROWS>& piece, const Sequence& sequence, const Head& head, const float* constants,
                       u32 start, u32 channel) {
  auto offset_of = [](u32 i) { return i + (SIZE % 32 == 0 ? lane() : smaller(lane(), SIZE - 1 - i)); };
#pragma unroll
  for (u32 i = 0; i < SIZE; i += 32) piece.taps[i / 32] = ((const Taps*)constants + source_of(head, channel))[offset_of(i)];
#pragma unroll
  for (int tap = 0; tap < ROWS + TAPS - 1; tap++) {
    const Tapped vector = tapped(sequence, head, start, tap, channel);
#pragma unroll
    for (u32 i = 0; i < SIZE; i += 32) piece.inputs[i / 32][tap] = input_at(vector, offset_of(i));
  }
}

// Stages the chunk from `start` on. A wave takes half of its queries or keys, and a quarter of all else.
DEVICE void stage(Staged* chunk, const Sequence& sequence, const Head& head, const float* constants, u32 start,
                  u32 first_value) {
  const u32 stager = wave() - STATE_WAVES, channel = stager % 2 * KEY_SIZE;
  const u32 half = stager / 2 * (CHUNK / 2), quarter = stager * (CHUNK / 4);
  const float* scalars = constants + head.channels * TAPS + head.index;
  const float* own_row = inputs_of(sequence, head, start + quarter + lane() % (CHUNK / 4));
  const float time = own_row[head.time], strength = own_row[head.strength], rate = scalars[0], bias = scalars[head.count];
  Piece<KEY_SIZE, CHUNK / 2> vectors;
  Piece<BLOCK_VALUES, CHUNK / 4> values;
  load_piece(vectors, sequence, head, constants, start + half, channel);
  load_piece(values, sequence, head, constants, start + quarter, 2 * KEY_SIZE + first_value);
#pragma unroll
  for (int row = 0; row < CHUNK / 2; row++) {
    float vector[KEY_SIZE / 32];
#pragma unroll
    for (int own = 0; own < KEY_SIZE / 32; own++) vector[own] = convolve(vectors.inputs[own] + row, vectors.taps[own]);
    write_unit(vector, channel == 0, chunk[half + row].channels + channel);
  }
#pragma unroll
  for (int row = 0; row < CHUNK / 4; row++)
#pragma unroll
    for (u32 i = 0; i < BLOCK_VALUES; i += 32)
      if (i + lane() < BLOCK_VALUES)
        chunk[quarter + row].channels[2 * KEY_SIZE + i + lane()] = convolve(values.inputs[i / 32] + row, values.taps[i / 32]);
  if (lane() < CHUNK / 4) stage_scalars(chunk[quarter + lane()], time + bias, strength, rate);
}

// Each row recalls for the next before it answers, so that its answer fills the wait for the other lanes.
DEVICE void advance(State& state, const Staged* chunk, u32 length, float* results, u32 stride) {
  Eighth key = eighth_of(chunk[0].channels + KEY_SIZE);
  Columns recalled = recall(state, key);
#pragma unroll UNROLLED_ROWS
  for (u32 row = 0; row < length; row++, results += stride) {
    const Eighth next_key = eighth_of(chunk[smaller(row + 1, CHUNK - 1)].channels + KEY_SIZE);
    const Eighth query = eighth_of(chunk[row].channels);
    update(state, chunk[row], key, recalled);
    key = next_key;
    recalled = recall(state, key);
    answer(state, query, results);
  }
}

// Writes the window that `row` would find. That may be over the sequence's own, since an input only moves down.
DEVICE void store_window(float* record, const Sequence& sequence, const Head& head, u32 row) {
  for (u32 channel = thread_index(); channel < HEAD_CHANNELS; channel += 32 * STATE_WAVES) {
    float inputs[TAPS - 1];
#pragma unroll
    for (int tap = 0; tap + 1 < TAPS; tap++) inputs[tap] = input_at(tapped(sequence, head, row, tap, channel), 0);
#pragma unroll
    for (int tap = 0; tap + 1 < TAPS; tap++) record[WINDOW + tap * HEAD_CHANNELS + channel] = inputs[tap];
  }
}

KERNEL(THREADS, 1) delta_prefill(const Row* rows, u32 key_heads, u32 heads, u32 sharing, const float* inputs,
                                 const float* constants, float epsilon, float* states, u16* out, u32 count,
                                 float* snapshots, float* partials, u32* tickets) {
  SHARED Staged staged[2][CHUNK];
  const u32 table = block_index() / SHARES / heads, first_value = block_index() % SHARES * BLOCK_VALUES;
  const Head head = head_of(block_index() / SHARES % heads, key_heads, heads, sharing);
  const u32 first = first_row(rows, count, table), end = first_row(rows, count, table + 1);
  release_next();
  if (first == end) return;
  const Row head_row = rows[first];
  if (head_row.slot == NONE) {
    await_previous();
    for (u32 row = first; row < end && first_value == 0; row++) write_padding(out, row, head);
    return;
  }

  // The state loads while the product before this finishes.
  float* stored = record_of(states, head_row.slot, head);
  const bool fresh = head_row.position == 0;
  const Sequence sequence = {inputs, stored + WINDOW, fresh ? 0 : ~0u, first, end};
  const bool has_state = wave() < STATE_WAVES;
  State state = {};
  if (has_state && !fresh) load_state(state, stored + first_value);
  await_previous();

  // The rows from `start` to `next` are staged already.
  float* results = partials + head.index * VALUE_SIZE;
  for (u32 start = first, next = first, turn = 0; start < end; turn ^= 1) {
    if (has_state && start < next) {
      const u32 snapshot = rows[next - 1].snapshot;
      advance(state, staged[turn ^ 1], next - start, results + u64(start) * head.outputs + first_value, head.outputs);
      if (snapshot != NONE) {
        float* copy = record_of(snapshots, snapshot, head);
        store_state(state, copy + first_value);
        if (first_value == 0) store_window(copy, sequence, head, next);
      }
    } else if (!has_state && next < end) {
      stage(staged[turn], sequence, head, constants, next, first_value);
      // This tells the compiler that staging may use the state's registers.
#pragma unroll
      for (int k = 0; k < OWN_KEYS; k++) state[k] = {};
    }
    block_sync();
    start = next;
    next = smaller(next + CHUNK - (head_row.position + next - first) % CHUNK, end);
  }

  if (has_state) store_state(state, stored + first_value);
  if (SHARES > 1 && !is_last(tickets + block_index() / SHARES, SHARES)) return;
  if (has_state) store_window(stored, sequence, head, end);
  const Values gains = load_values(constants + head.channels * TAPS + 2 * heads);
  for (u32 start = first + wave() * NORMED_ROWS; start < end; start += WAVES * NORMED_ROWS) {
    Values sums[NORMED_ROWS], gates[NORMED_ROWS];
#pragma unroll
    for (int own = 0; own < NORMED_ROWS; own++) {
      sums[own] = load_values((const FRESH float*)results + u64(smaller(start + own, end - 1)) * head.outputs);
      gates[own] = load_values(inputs_of(sequence, head, start + own) + head.gate);
    }
#pragma unroll
    for (int own = 0; own < NORMED_ROWS; own++)
      write_normed(sums[own], gates[own], gains, epsilon, out, smaller(start + own, end - 1), head);
  }
}
