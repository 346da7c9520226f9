// What both kernels of the Gated DeltaNet share: a short convolution, the delta rule, and the gated norm of its result.
//
// Tiling: SHARES blocks, 1 or 4, take one value head of one sequence. Each has its columns of the head's
// state in the registers of its first STATE_WAVES. Eight lanes share COLUMNS of those, each with an eighth
// of their rows. Adjacent lanes have the same rows, so that their reads of shared memory merge.
// Every value head keeps its own window on the query and key that it shares.
// Order: a lane's rows of the state in turn, and then the eight lanes pairwise. SHARES changes no bit.
// Bytes: each state is read once and written once.

constexpr int COLUMNS = 4 / SHARES;
constexpr u32 BLOCK_VALUES = VALUE_SIZE / SHARES, STATE_WAVES = VALUE_SIZE / 16;
// The convolution's channels, of a head and of one block.
constexpr u32 HEAD_CHANNELS = 2 * KEY_SIZE + VALUE_SIZE, CHANNELS = 2 * KEY_SIZE + BLOCK_VALUES;
constexpr int OWN_KEYS = KEY_SIZE / 8, OWN_VALUES = (VALUE_SIZE + 31) / 32;
constexpr u32 WINDOW = KEY_SIZE * VALUE_SIZE, STATE_SIZE = WINDOW + (TAPS - 1) * HEAD_CHANNELS;
constexpr float UNIT_EPSILON = 1e-6f;

// One row, as the recurrence takes it: its query, key and value, and its two scalars.
struct Staged { alignas(16) float channels[CHANNELS]; float decay, strength; };
struct alignas(4 * COLUMNS) Columns { float of[COLUMNS]; };
// One channel's weights in the convolution.
struct alignas(TAPS % 4 ? 4 : 16) Taps { float of[TAPS]; };
typedef Columns State[OWN_KEYS];
// A lane's eighth of a query or a key.
struct Eighth { float of[OWN_KEYS]; };
// A lane's values of one row: `lane`, `lane + 32`, and so on.
struct Values { float of[OWN_VALUES]; };

// Where a value head's inputs lie in a row of `width`, which starts with the convolution's `channels`.
struct Head { u32 index, count, query, key, value, gate, strength, time, channels, outputs, width; };

// `sharing` adjacent value heads have the same key head.
DEVICE Head head_of(u32 index, u32 key_heads, u32 heads, u32 sharing) {
  const u32 keys = key_heads * KEY_SIZE, outputs = heads * VALUE_SIZE, channels = 2 * keys + outputs;
  const u32 query = index / sharing % key_heads * KEY_SIZE, strength = channels + outputs + index;
  return {index, heads, query, keys + query, 2 * keys + index * VALUE_SIZE, channels + index * VALUE_SIZE,
          strength, strength + heads, channels, outputs, channels + outputs + 2 * heads};
}

// Where one of the head's channels lies in a row.
DEVICE u32 source_of(const Head& head, u32 channel) {
  if (channel >= 2 * KEY_SIZE) return head.value + channel - 2 * KEY_SIZE;
  return channel < KEY_SIZE ? head.query + channel : head.key + channel - KEY_SIZE;
}

DEVICE float* record_of(float* records, u32 index, const Head& head) {
  return records + (u64(index) * head.count + head.index) * STATE_SIZE;
}

// The last of the `inputs` is the row's own.
DEVICE float convolve(const float* inputs, const Taps& taps) {
  float sum = rounded_product(inputs[TAPS - 1], taps.of[TAPS - 1]);
#pragma unroll
  for (int tap = 0; tap + 1 < TAPS; tap++) sum = multiply_add(inputs[tap], taps.of[tap], sum);
  return rounded_product(sum, sigmoid(sum));
}

// Normalises a wave's query or key, of which a lane has every 32nd value.
DEVICE void write_unit(const float (&values)[KEY_SIZE / 32], bool is_query, float* vector) {
  float squares = 0;
#pragma unroll
  for (int own = 0; own < KEY_SIZE / 32; own++) squares = multiply_add(values[own], values[own], squares);
  const float scale = (is_query ? inverse_sqrt(KEY_SIZE) : 1) * inverse_sqrt(lane_sum<32>(squares) + UNIT_EPSILON);
#pragma unroll
  for (int own = 0; own < KEY_SIZE / 32; own++) vector[own * 32 + lane()] = values[own] * scale;
}

DEVICE void stage_scalars(Staged& row, float time, float strength, float rate) {
  const float softplus = time > 20 ? time : binary_log(1 + exponential(time)) * (1 / LOG2_E);
  row.decay = exponential(rate * softplus);
  row.strength = sigmoid(strength);
}

// The first of this lane's columns, among the block's.
DEVICE u32 own_column() { return (wave() * 4 + lane() % 4) * COLUMNS; }
// The row of the state that is this lane's `index`th.
DEVICE u32 key_index(int index) { return index / 4 * 32 + lane() / 4 * 4 + index % 4; }

// `matrix` starts at the block's first column.
DEVICE void load_state(State& state, const float* matrix) {
#pragma unroll
  for (int k = 0; k < OWN_KEYS; k++) state[k] = *(const Columns*)(matrix + key_index(k) * VALUE_SIZE + own_column());
}

DEVICE void store_state(const State& state, float* matrix) {
#pragma unroll
  for (int k = 0; k < OWN_KEYS; k++) *(Columns*)(matrix + key_index(k) * VALUE_SIZE + own_column()) = state[k];
}

DEVICE Eighth eighth_of(const float* vector) {
  Eighth eighth;
#pragma unroll
  for (int k = 0; k < OWN_KEYS; k++) eighth.of[k] = vector[key_index(k)];
  return eighth;
}

DEVICE Columns own_sums(const State& state, const Eighth& vector) {
  Columns sums = {};
#pragma unroll
  for (int k = 0; k < OWN_KEYS; k++)
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) sums.of[c] = multiply_add(state[k].of[c], vector.of[k], sums.of[c]);
  return sums;
}

// What the state holds for the key, before it decays.
DEVICE Columns recall(const State& state, const Eighth& key) {
  Columns sums = own_sums(state, key);
#pragma unroll
  for (u32 mask = 16; mask >= 4; mask /= 2)
#pragma unroll
    for (int c = 0; c < COLUMNS; c++) sums.of[c] += shuffle_xor(sums.of[c], mask);
  return sums;
}

DEVICE void update(State& state, const Staged& row, const Eighth& key, Columns recalled) {
  Columns change = *(const Columns*)(row.channels + 2 * KEY_SIZE + own_column());
  const float decay = row.decay, strength = row.strength;
#pragma unroll
  for (int c = 0; c < COLUMNS; c++) change.of[c] = multiply_add(-recalled.of[c], decay, change.of[c]) * strength;
#pragma unroll
  for (int k = 0; k < OWN_KEYS; k++)
#pragma unroll
    for (int c = 0; c < COLUMNS; c++)
      state[k].of[c] = multiply_add(key.of[k], change.of[c], rounded_product(state[k].of[c], decay));
}

// Writes the block's `results` for the query. They are summed as in `recall`, but each lane keeps only one.
DEVICE void answer(const State& state, const Eighth& query, float* results) {
  const Columns sums = own_sums(state, query);
#if SHARES > 1
  float sum = sums.of[0] + shuffle_xor(sums.of[0], 16);
  sum += shuffle_xor(sum, 8);
#else
  const bool is_upper = lane() & 16, is_odd = lane() & 8;
  float halves[2];
#pragma unroll
  for (int c = 0; c < 2; c++)
    halves[c] = (is_upper ? sums.of[2 + c] : sums.of[c]) + shuffle_xor(is_upper ? sums.of[c] : sums.of[2 + c], 16);
  float sum = (is_odd ? halves[1] : halves[0]) + shuffle_xor(is_odd ? halves[0] : halves[1], 8);
#endif
  sum += shuffle_xor(sum, 4);
  if (lane() % (32 / COLUMNS) < 4) results[own_column() + lane() * COLUMNS / 32] = sum;
}

template <class Float>
DEVICE Values load_values(const Float* row) {
  Values values;
#pragma unroll
  for (int own = 0; own < OWN_VALUES; own++) values.of[own] = row[smaller(own * 32 + lane(), VALUE_SIZE - 1)];
  return values;
}

// The gated norm of one row's result.
DEVICE void write_normed(Values result, Values gates, Values gains, float epsilon, u16* out, u32 row, const Head& head) {
  float squares = 0;
#pragma unroll
  for (int own = 0; own < OWN_VALUES; own++)
    if (own * 32 + lane() < VALUE_SIZE) squares += rounded_product(result.of[own], result.of[own]);
  const float scale = inverse_rms(lane_sum<32>(squares), VALUE_SIZE, epsilon);
#pragma unroll
  for (int own = 0; own < OWN_VALUES; own++) {
    const u32 i = own * 32 + lane();
    const float gate = gates.of[own] * sigmoid(gates.of[own]);
    if (i < VALUE_SIZE)
      out[tiled(row, head.index * VALUE_SIZE + i, head.outputs)] = narrow(result.of[own] * scale * gains.of[own] * gate);
  }
}

// A padding row has no state, and its result is zero.
DEVICE void write_padding(u16* out, u32 row, const Head& head) {
  if (thread_index() < VALUE_SIZE) out[tiled(row, head.index * VALUE_SIZE + thread_index(), head.outputs)] = 0;
}
