// The Gated DeltaNet for one row of each sequence.
//
// Tiling: one block to a value head, in which a thread convolves every THREADSth channel.

constexpr u32 THREADS = 32 * STATE_WAVES;
constexpr int OWN_CHANNELS = (CHANNELS + THREADS - 1) / THREADS;

KERNEL(THREADS) delta_decode(const Row* rows, u32 key_heads, u32 heads, u32 sharing, const float* inputs,
                             const float* constants, float epsilon, float* states, u16* out) {
  SHARED Staged staged;
  SHARED float results[VALUE_SIZE];
  const u32 row = block_index() / heads;
  const Head head = head_of(block_index() % heads, key_heads, heads, sharing);
  release_next();
  const Row own_row = rows[row];
  const u32 slot = own_row.slot;
  if (slot == NONE) {
    await_previous();
    return write_padding(out, row, head);
  }

  // The state and the constants load while the product before this finishes.
  float* stored = record_of(states, slot, head);
  const bool fresh = own_row.position == 0;
  State state = {};
  if (!fresh) load_state(state, stored);
  u32 sources[OWN_CHANNELS];
  Taps taps[OWN_CHANNELS];
  float windows[OWN_CHANNELS][TAPS];
#pragma unroll
  for (int own = 0; own < OWN_CHANNELS; own++) {
    const u32 channel = smaller(own * THREADS + thread_index(), CHANNELS - 1);
    sources[own] = source_of(head, channel);
    taps[own] = ((const Taps*)constants)[sources[own]];
#pragma unroll
    for (int tap = 0; tap + 1 < TAPS; tap++) windows[own][tap] = fresh ? 0 : stored[WINDOW + tap * HEAD_CHANNELS + channel];
  }
  const float* scalars = constants + head.channels * TAPS;
  const float rate = scalars[head.index], bias = scalars[heads + head.index];
  const Values gains = load_values(scalars + 2 * heads);
  await_previous();

  const float* input = inputs + u64(row) * head.width;
  const float time = input[head.time], strength = input[head.strength];
  const Values gates = load_values(input + head.gate);
#pragma unroll
  for (int own = 0; own < OWN_CHANNELS; own++) windows[own][TAPS - 1] = input[sources[own]];
  if (thread_index() == 0) stage_scalars(staged, time + bias, strength, rate);
#pragma unroll
  for (int own = 0; own < OWN_CHANNELS; own++) {
    const u32 channel = own * THREADS + thread_index();
    if (channel < CHANNELS) staged.channels[channel] = convolve(windows[own], taps[own]);
  }
  block_sync();
  for (u32 vector = wave(); vector < 2; vector += STATE_WAVES) {
    float* shared = staged.channels + vector * KEY_SIZE;
    float values[KEY_SIZE / 32];
#pragma unroll
    for (int own = 0; own < KEY_SIZE / 32; own++) values[own] = shared[own * 32 + lane()];
    write_unit(values, vector == 0, shared);
  }
  block_sync();

  // The recurrence.
  const Eighth key = eighth_of(staged.channels + KEY_SIZE);
  update(state, staged, key, recall(state, key));
  answer(state, eighth_of(staged.channels), results);
  block_sync();
  if (wave() == 0) write_normed(load_values(results), gates, gains, epsilon, out, row, head);

  store_state(state, stored);
#pragma unroll
  for (int own = 0; own < OWN_CHANNELS; own++) {
    const u32 channel = own * THREADS + thread_index();
#pragma unroll
    for (int tap = 0; tap + 1 < TAPS; tap++)
      if (channel < CHANNELS) stored[WINDOW + tap * HEAD_CHANNELS + channel] = windows[own][tap + 1];
  }
}
