// The Gated DeltaNet: a short convolution, the delta rule, and the gated norm of its result.
//
// Tiling: SHARES blocks, 1 or 4, take one value head of one sequence, CHUNK rows at a time. Each has
// its columns of the head's state in registers. Eight lanes share COLUMNS of those, each with an eighth
// of their rows. Every value head keeps its own window on the query and key that it shares. If a head has
// several blocks, the last to finish takes the norm, and writes that window.
// Chunks end at multiples of CHUNK positions, so that a snapshot can be taken between two.
// Order: a lane's rows of the state in turn, and then the eight lanes pairwise. SHARES changes no bit.
// Bytes: each state is read once and written once.

constexpr u32 THREADS = 2 * VALUE_SIZE, WAVES = THREADS / 32;
constexpr int COLUMNS = 4 / SHARES;
constexpr u32 BLOCK_VALUES = VALUE_SIZE / SHARES;
// The convolution's channels, of a head and of one block.
constexpr u32 HEAD_CHANNELS = 2 * KEY_SIZE + VALUE_SIZE, CHANNELS = 2 * KEY_SIZE + BLOCK_VALUES;
constexpr int OWN_CHANNELS = (CHANNELS + THREADS - 1) / THREADS;
constexpr int OWN_KEYS = KEY_SIZE / 8;
// In the norm of the result, a wave takes whole rows.
constexpr int OWN_ROWS = SHARES > 1 ? 8 : (CHUNK + WAVES - 1) / WAVES, OWN_VALUES = (VALUE_SIZE + 31) / 32;
constexpr u32 WINDOW = KEY_SIZE * VALUE_SIZE, STATE_SIZE = WINDOW + (TAPS - 1) * HEAD_CHANNELS;
constexpr float UNIT_EPSILON = 1e-6f;

// One row: its query, key and value, and what comes of them.
struct Staged { alignas(16) float channels[CHANNELS], result[BLOCK_VALUES]; float decay, strength; };
struct alignas(4 * COLUMNS) Columns { float of[COLUMNS]; };
// A lane's values of one row: `lane`, `lane + 32`, and so on.
struct Values { float of[OWN_VALUES]; };

DEVICE u32 first_row(const Row* rows, u32 count, u32 table) {
  if (CHUNK == 1) return table;
  u32 low = 0;
  for (u32 high = count; low < high;) {
    const u32 middle = (low + high) / 2;
    if (rows[middle].table < table) low = middle + 1;
    else high = middle;
  }
  return low;
}

DEVICE void normalise(float* vector, float length) {
  float squares = 0;
#pragma unroll
  for (u32 i = 0; i < KEY_SIZE; i += 32) squares += vector[i + lane()] * vector[i + lane()];
  const float scale = length * inverse_sqrt(lane_sum<32>(squares) + UNIT_EPSILON);
#pragma unroll
  for (u32 i = 0; i < KEY_SIZE; i += 32) vector[i + lane()] *= scale;
}

// The row of the state that is this lane's `index`th.
DEVICE u32 key_index(int index) { return index / 4 * 32 + lane() % 8 * 4 + index % 4; }

// As `lane_sum<8>` of each value, but a lane gets only that of value `lane % 8 * COLUMNS / 8`.
DEVICE float scattered_sum(Columns values) {
#if SHARES > 1
  return lane_sum<8>(values.of[0]);
#else
  const bool is_upper = lane() & 4, is_odd = lane() & 2;
  float halves[2];
#pragma unroll
  for (int c = 0; c < 2; c++)
    halves[c] = (is_upper ? values.of[2 + c] : values.of[c]) + shuffle_xor(is_upper ? values.of[c] : values.of[2 + c], 4);
  return lane_sum<2>((is_odd ? halves[1] : halves[0]) + shuffle_xor(is_odd ? halves[0] : halves[1], 2));
#endif
}

// Takes one row into the state, and writes the block's share of its `results`.
DEVICE void advance(Columns (&state)[OWN_KEYS], const Staged& row, float* results) {
  const u32 column = thread_index() / 8 * COLUMNS;
  Columns change = *(const Columns*)(row.channels + 2 * KEY_SIZE + column), recalled = {}, result = {};
  const float decay = row.decay, strength = row.strength;
#pragma unroll
  for (int k = 0; k < OWN_KEYS; k++)
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) recalled.of[c] += state[k].of[c] * row.channels[KEY_SIZE + key_index(k)];
#pragma unroll
  for (int c = 0; c < COLUMNS; c++)
    change.of[c] = (change.of[c] - lane_sum<8>(recalled.of[c]) * decay) * strength;
#pragma unroll
  for (int k = 0; k < OWN_KEYS; k++)
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) {
      state[k].of[c] = rounded_product(state[k].of[c], decay) + row.channels[KEY_SIZE + key_index(k)] * change.of[c];
      result.of[c] += state[k].of[c] * row.channels[key_index(k)];
    }
  const float sum = scattered_sum(result);
  if (lane() % (8 / COLUMNS) == 0) results[column + lane() % 8 * COLUMNS / 8] = sum;
}

template <class Float>
DEVICE Values load_values(const Float* row) {
  Values values;
#pragma unroll
  for (int own = 0; own < OWN_VALUES; own++) values.of[own] = row[smaller(own * 32 + lane(), VALUE_SIZE - 1)];
  return values;
}

// The gated norm of one row's result, which goes to `out` from column `first` on.
DEVICE void write_normed(Values result, Values gates, Values gains, float epsilon, u16* out, u32 row, u32 first,
                         u32 width) {
  float squares = 0;
#pragma unroll
  for (int own = 0; own < OWN_VALUES; own++)
    if (own * 32 + lane() < VALUE_SIZE) squares += rounded_product(result.of[own], result.of[own]);
  const float scale = inverse_rms(lane_sum<32>(squares), VALUE_SIZE, epsilon);
#pragma unroll
  for (int own = 0; own < OWN_VALUES; own++) {
    const u32 i = own * 32 + lane();
    const float gate = gates.of[own] * sigmoid(gates.of[own]);
    if (i < VALUE_SIZE) out[tiled(row, first + i, width)] = narrow(result.of[own] * scale * gains.of[own] * gate);
  }
}

// `sharing` adjacent value heads have the same key head.
KERNEL(THREADS, SHARES > 1) delta(const Row* rows, u32 count, u32 key_heads, u32 heads, u32 sharing,
                                  const float* inputs, const float* constants, float epsilon,
                                  float* states, float* snapshots, u16* out, float* partials, u32* tickets) {
  SHARED Staged staged[CHUNK];
  const u32 head = block_index() / SHARES % heads, sequence = block_index() / SHARES / heads;
  const u32 first_value = block_index() % SHARES * BLOCK_VALUES;
  const u32 first = first_row(rows, count, sequence), end = first_row(rows, count, sequence + 1);
  release_next();
  if (first == end) return;
  const u32 keys = key_heads * KEY_SIZE, outputs = heads * VALUE_SIZE, channels = 2 * keys + outputs;
  const u32 width = channels + outputs + 2 * heads, column = first_value + thread_index() / 8 * COLUMNS;
  const Row head_row = rows[first];
  const u32 slot = head_row.slot;
  if (slot == NONE) {
    await_previous();
    for (u32 row = first; row < end && lane() % (8 * SHARES) == 0; row++)
      store_narrowed(out + tiled(row, head * VALUE_SIZE + column, outputs), {});
    return;
  }

  // The state and the constants load while the product before this finishes.
  float* stored = states + (u64(slot) * heads + head) * STATE_SIZE;
  const bool fresh = head_row.position == 0;
  Columns state[OWN_KEYS] = {};
#pragma unroll
  for (int k = 0; k < OWN_KEYS; k++)
    if (!fresh) state[k] = *(const Columns*)(stored + key_index(k) * VALUE_SIZE + column);
  auto of_head = [&](u32 channel) { return channel < 2 * KEY_SIZE ? channel : channel + first_value; };
  u32 sources[OWN_CHANNELS];
  float taps[OWN_CHANNELS][TAPS], window[OWN_CHANNELS][TAPS - 1];
#pragma unroll
  for (int own = 0; own < OWN_CHANNELS; own++) {
    const u32 channel = of_head(smaller(own * THREADS + thread_index(), CHANNELS - 1));
    const u32 in_keys =
        channel / KEY_SIZE * keys + head / sharing % key_heads * KEY_SIZE + channel % KEY_SIZE;
    sources[own] = channel < 2 * KEY_SIZE ? in_keys : 2 * (keys - KEY_SIZE) + head * VALUE_SIZE + channel;
#pragma unroll
    for (int tap = 0; tap < TAPS; tap++) {
      taps[own][tap] = constants[sources[own] * TAPS + tap];
      if (tap + 1 < TAPS) window[own][tap] = fresh ? 0 : stored[WINDOW + tap * HEAD_CHANNELS + channel];
    }
  }
  const float* scalars = constants + channels * TAPS;
  const float rate = scalars[head], bias = scalars[heads + head];
  const Values gains = load_values(scalars + 2 * heads);
  await_previous();

  // What a thread needs of a chunk loads at once, while the recurrence takes the chunk before.
  float column_inputs[OWN_CHANNELS][CHUNK], own_time, own_strength;
  auto row_at = [&](u32 row) { return inputs + u64(smaller(row, end - 1)) * width; };
  auto load_gates = [&](u32 row) { return load_values(row_at(row) + channels + head * VALUE_SIZE); };
  auto load_chunk = [&](u32 start) {
    const float* own = row_at(start + thread_index() % CHUNK) + channels + outputs + head;
    own_strength = own[0], own_time = own[heads];
#pragma unroll
    for (u32 row = 0; row < CHUNK; row++)
#pragma unroll
      for (int own = 0; own < OWN_CHANNELS; own++) column_inputs[own][row] = row_at(start + row)[sources[own]];
  };
  load_chunk(first);

  auto store_matrix = [&](float* record) {
#pragma unroll
    for (int k = 0; k < OWN_KEYS; k++) *(Columns*)(record + key_index(k) * VALUE_SIZE + column) = state[k];
  };
  // Every block of a head has the same window on the query and the key.
  auto store_window = [&](float* record, bool with_query_and_key) {
#pragma unroll
    for (int own = 0; own < OWN_CHANNELS; own++) {
      const u32 channel = own * THREADS + thread_index();
#pragma unroll
      for (int tap = 0; tap + 1 < TAPS; tap++)
        if (channel < CHANNELS && (with_query_and_key || channel >= 2 * KEY_SIZE))
          record[WINDOW + tap * HEAD_CHANNELS + of_head(channel)] = window[own][tap];
    }
  };

  for (u32 start = first, length; start < end; start += length) {
    length = smaller(CHUNK - (head_row.position + start - first) % CHUNK, end - start);
    const u32 snapshot = CHUNK > 1 ? rows[start + length - 1].snapshot : NONE;
    if (thread_index() < length) {
      const float time = own_time + bias;
      const float softplus = time > 20 ? time : binary_log(1 + exponential(time)) * (1 / LOG2_E);
      staged[thread_index()].decay = exponential(rate * softplus);
      staged[thread_index()].strength = sigmoid(own_strength);
    }
#pragma unroll
    for (int own = 0; own < OWN_CHANNELS; own++) {
      const u32 channel = own * THREADS + thread_index();
#pragma unroll
      for (u32 row = 0; row < CHUNK; row++) {
        // A row past the end repeats the last one. With no branch between them, the rows overlap.
        if (channel >= CHANNELS) continue;
        const float input = column_inputs[own][row];
        float sum = rounded_product(input, taps[own][TAPS - 1]);
#pragma unroll
        for (int tap = 0; tap + 1 < TAPS; tap++) {
          sum += window[own][tap] * taps[own][tap];
          if (row < length) window[own][tap] = tap + 2 < TAPS ? window[own][tap + 1] : input;
        }
        staged[row].channels[channel] = sum * sigmoid(sum);
      }
    }
    block_sync();
    for (u32 item = wave(); item < 2 * length; item += WAVES)
      normalise(staged[item / 2].channels + item % 2 * KEY_SIZE, item % 2 ? 1 : inverse_sqrt(KEY_SIZE));
    block_sync();

    // The recurrence.
    if (CHUNK > 1) load_chunk(start + length);
#if SHARES > 1
    float* results = partials + u64(start) * outputs + head * VALUE_SIZE + first_value;
#pragma unroll 2
    for (u32 row = 0; row < length; row++) advance(state, staged[row], results + row * outputs);
    block_sync();
#else
    Values gates[OWN_ROWS];
#pragma unroll
    for (int own = 0; own < OWN_ROWS; own++) gates[own] = load_gates(start + own * WAVES + wave());
#pragma unroll 1
    for (u32 row = 0; row < length; row++) advance(state, staged[row], staged[row].result);
    block_sync();

#pragma unroll
    for (int own = 0; own < OWN_ROWS; own++) {
      const u32 row = own * WAVES + wave();
      if (row < length)
        write_normed(load_values(staged[row].result), gates[own], gains, epsilon, out, start + row, head * VALUE_SIZE, outputs);
    }
#endif
    if (snapshot != NONE) {
      float* copy = snapshots + (u64(snapshot) * heads + head) * STATE_SIZE;
      store_matrix(copy);
      store_window(copy, first_value == 0);
    }
  }

  store_matrix(stored);
  const bool ends_head = SHARES == 1 || is_last(tickets + block_index() / SHARES, SHARES);
  store_window(stored, ends_head);
  if (SHARES == 1 || !ends_head) return;

  for (u32 start = first + wave() * OWN_ROWS; start < end; start += WAVES * OWN_ROWS) {
    Values results[OWN_ROWS], gates[OWN_ROWS];
#pragma unroll
    for (int own = 0; own < OWN_ROWS; own++) {
      results[own] = load_values((const FRESH float*)partials + u64(smaller(start + own, end - 1)) * outputs + head * VALUE_SIZE);
      gates[own] = load_gates(start + own);
    }
#pragma unroll
    for (int own = 0; own < OWN_ROWS; own++)
      if (start + own < end) write_normed(results[own], gates[own], gains, epsilon, out, start + own, head * VALUE_SIZE, outputs);
  }
}
