// The product for many rows on Hopper. Producer waves fill a ring of DEPTH steps, and unpack
// quantised weights on the way. Eight consumer waves multiply, and finish from their registers.
//
// A thread block takes one block of outputs after another, so the ring fills again while sums are
// written. It keeps its rows, and so its scales, unless they are those of experts. The next kernel may
// start during the last block of outputs, unless `lead` is 0. It has no use for `ahead`.
// Bytes: each weight once for each block of rows, and the operand once for each block of outputs.

constexpr int ROW_TILES = M_TILES * M_WAVES, TILES = ROW_TILES + N_TILES;
constexpr int PRODUCERS = 32 * PRODUCER_WAVES;
// So many tiles of a step are copied as they are, and so many at once.
constexpr int COPIED = BITS == 16 ? TILES : ROW_TILES, AT_ONCE = PRODUCERS / TILE_PARTS, COPIES = COPIED / AT_ONCE;
// A turn takes two steps if it can, which halves the barriers.
constexpr int TURN_STEPS = STEPS % 2 == 0 ? 2 : 1, TURNS = STEPS / TURN_STEPS, STAGES = DEPTH / TURN_STEPS;
static_assert(M_WAVES == 8 && N_WAVES == 1 && K_WAVES == 1 && N_TILES % 2 == 0 && STAGES >= 2);
// The waves share out what the block starts with: 168 registers a thread of 384, or 128 of 512.
constexpr int PRODUCER_REGISTERS = PRODUCER_WAVES == 4 ? (BITS == 16 ? 72 : 120) : 80;
constexpr int CONSUMER_REGISTERS = PRODUCER_WAVES == 4 ? (504 - PRODUCER_REGISTERS) / 2 : 256 - PRODUCER_REGISTERS;

// A step has every wave's first operand tile, then every wave's second, and then the weights' tiles.
struct alignas(512) Shared {
  Part stages[STAGES][TURN_STEPS * TILES * TILE_PARTS];
  float scales[BLOCK_ROWS];
  Ring<STAGES> ring;
};

// Where a part of a weight tile lies. A lane gets the sums of rows `2 q`, `2 q + 1` and those eight
// further on. With GATED those are two gates and their ups, and otherwise they are made to be a quad.
DEVICE u32 weight_place(u32 index) {
  const u32 row = index / 4;
  return swizzled(FINISH == GATED ? index : (row / 4 * 2 + row / 2 % 2 * 8 + row % 2) * 4 + index % 4);
}

// Fills the ring for one block of outputs.
DEVICE void produce(Shared& block, Cursor<STAGES>& cursor, const u16* operand, const char* weights,
                    Product product, Corner at) {
  const u32 thread = thread_index() - THREADS, part = thread % TILE_PARTS;
  auto strip_of = [&](u32 tile) { return weight_strip(weights, at.block_tile + tile, product.outputs); };
  const Part* sources[COPIES];
  bool is_needed[COPIES];
#pragma unroll
  for (int copy = 0; copy < COPIES; copy++) {
    const u32 tile = copy * AT_ONCE + thread / TILE_PARTS;
    const u32 row_tile = at.block_row / 16 + tile % M_WAVES * M_TILES + tile / M_WAVES;
    is_needed[copy] = !ROUTED || copy * AT_ONCE >= ROW_TILES || row_tile * 16 < product.rows;
    sources[copy] = part + (copy * AT_ONCE < ROW_TILES ? (const Part*)operand_strip(operand, row_tile, product.rows)
                                                       : (const Part*)strip_of(tile - ROW_TILES));
  }
  auto start_copies = [&] {
    block.ring.await_empty(cursor);
    Part* tiles = block.stages[cursor.stage] + thread / TILE_PARTS * TILE_PARTS;
#pragma unroll
    for (int copy = 0; copy < COPIES; copy++) {
      Part* target = tiles + copy * PRODUCERS + (copy * AT_ONCE < ROW_TILES ? swizzled(part) : weight_place(part));
#pragma unroll
      for (int step = 0; step < TURN_STEPS; step++)
        if (is_needed[copy]) start_copy(target + step * TILES * TILE_PARTS, sources[copy] + step * TILE_PARTS);
      sources[copy] += TURN_STEPS * TILE_PARTS;
    }
    block.ring.full[cursor.stage].arrive_with_copies();
  };

#if BITS == 16
#pragma unroll 1
  for (u32 turn = 0; turn < TURNS; turn++) start_copies(), cursor.advance();
#else
  // Packed tiles wait in registers, HELD turns ahead. Near the end the last turn is fetched again.
  constexpr int TURN_TILES = (TURN_STEPS * N_TILES + PRODUCER_WAVES - 1) / PRODUCER_WAVES;
  constexpr int HELD = (3 + TURN_TILES) / TURN_TILES;
  // The waves share out a turn's tiles, strip by strip. One past the end stands for the last.
  const u32 first_item = (uniform_wave() - WAVES) * TURN_TILES;
  auto item_of = [&](int own) { return smaller(first_item + own, TURN_STEPS * N_TILES - 1); };
  auto fetch_own = [&](u32 turn, int own) {
    const char* strip = strip_of(item_of(own) / TURN_STEPS);
    const u32 step = smaller(turn, TURNS - 1) * TURN_STEPS;
    return fetch(strip, strip + (step + item_of(own) % TURN_STEPS) * TILE_BYTES, step / 8);
  };
  Packed held[HELD][TURN_TILES];
#pragma unroll
  for (int i = 0; i < HELD * TURN_TILES; i++) held[i / TURN_TILES][i % TURN_TILES] = fetch_own(i / TURN_TILES, i % TURN_TILES);
#pragma unroll 1
  for (u32 first = 0; first < TURNS; first += HELD)
#pragma unroll
    for (int slot = 0; slot < HELD; slot++) {
      if (TURNS % HELD != 0 && first + slot >= TURNS) break;
      start_copies();
#pragma unroll
      for (int own = 0; own < TURN_TILES; own++) {
        const Share share = unpack_share(held[slot][own]);
        held[slot][own] = fetch_own(first + slot + HELD, own);
        const u32 place = item_of(own) % TURN_STEPS * TILES + ROW_TILES + item_of(own) / TURN_STEPS;
        Part* tile = block.stages[cursor.stage] + place * TILE_PARTS;
#pragma unroll
        for (int part = 0; part < 2; part++) tile[weight_place(share_index(part))] = share.parts[part];
      }
      wave_sync();
      if (lane() == 0) block.ring.full[cursor.stage].arrive();
      cursor.advance();
    }
#endif
}

// As `finish`. A lane has a quad of each weight tile, for two rows of each operand tile.
DEVICE void finish_own(Product product, Corner at, const Accumulator (&sums)[N_TILES][M_TILES], const float* scales) {
  constexpr int ROWS = 2 * M_TILES, BATCH = FINISH == RESIDUAL ? (BITS == 16 ? 8 : 4) / ROWS : 1;
  auto place_of = [&](int n, int own_row) {
    const u32 row = at.block_row + at.row + own_row * 8 + lane() / 4, column = (at.block_tile + n) * 16 + lane() % 4 * 4;
    return Place{0, 0, 0, row, column, row < product.rows && column < product.outputs};
  };
  float own_scales[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) own_scales[row] = IS_NORMED ? scales[at.row + row * 8 + lane() / 4] : 1;
#pragma unroll
  for (int first = 0; first < N_TILES; first += BATCH) {
    // So many load at once, since no load may pass a store.
    Addend addends[BATCH * ROWS] = {};
#pragma unroll
    for (int i = 0; i < BATCH * ROWS; i++) {
      if (FINISH != RESIDUAL || first + i / ROWS >= N_TILES) continue;
      const Place own = place_of(first + i / ROWS, i % ROWS);
      const u32 column = smaller(own.column, product.outputs - 4);
      const float* residual = (const float*)product.out + u64(smaller(own.row, product.rows - 1)) * product.outputs;
      addends[i] = {*(const Quad*)(residual + column), load_gain(product.gain, column)};
    }
#pragma unroll
    for (int i = 0; i < BATCH * ROWS; i++) {
      const int n = first + i / ROWS, row = i % ROWS;
      if (n >= N_TILES) continue;
      const Place own = place_of(n, row);
      Quad sum;
#pragma unroll
      for (int c = 0; c < 4; c++) sum.of[c] = sums[n][row / 2][c / 2 * 4 + row % 2 * 2 + c % 2] / WEIGHT_UNIT;
#if FINISH == GATED
      auto activated = [&](int c) { return activate(sum.of[c] * own_scales[row], sum.of[c + 2] * own_scales[row]); };
      const u32 pair = narrow_pair(activated(0), activated(1));
      if (own.live) *(u32*)((u16*)product.out + tiled(own.row, own.column / 2, product.outputs / 2)) = pair;
#else
      store(product, own, sum, own_scales[row], addends[i]);
#endif
    }
  }
}

DEVICE void consume(Shared& block, Cursor<STAGES>& cursor, Product product, Corner at) {
  const u32 first_of_group = uniform_wave() / 4 * 4;
  // An expert's last segment often has no rows for the second group.
  if (ROUTED && at.block_row + first_of_group * M_TILES * 16 >= product.rows) {
    for (u32 turn = 0; turn < TURNS; turn++, cursor.advance()) block.ring.await_full(cursor), block.ring.release(cursor.stage);
    return;
  }
  Accumulator sums[N_TILES][M_TILES] = {};
  u32 spent = 0;
  pin(sums);
#pragma unroll 1
  for (u32 turn = 0; turn < TURNS; turn++) {
    block.ring.await_full(cursor);
    open_group_products();
#pragma unroll
    for (int step = 0; step < TURN_STEPS; step++)
#pragma unroll
      for (int m = 0; m < M_TILES; m++)
        multiply_group(sums, m, block.stages[cursor.stage], step * TILES + m * M_WAVES + first_of_group,
                       step * TILES + ROW_TILES);
    close_group_products();
    await_group_products<1>();
    if (turn > 0) block.ring.release(spent);
    spent = cursor.stage;
    cursor.advance();
  }
  await_group_products();
  pin(sums);
  block.ring.release(spent);
  finish_own(product, at, sums, block.scales);
}

DEVICE void open_ring(Shared& block) {
  block.ring.open(PRODUCERS + (BITS == 16 ? 0 : PRODUCER_WAVES), WAVES);
  block_sync();
}

// Every consumer calls this. With experts, some may still be reading the last segment's scales.
DEVICE void share_scales(Shared& block, Product product, Corner at) {
  if (ROUTED) named_sync(2, THREADS);
  compute_scales(block.scales, product, at.block_row);
  named_sync(1, THREADS);
}

// One loop could serve both kinds, but a dense model's prompts then take 1% longer.
#if ROUTED
KERNEL(THREADS + PRODUCERS, true) linear_pipelined(PRODUCT_ARGUMENTS) {
  SHARED Shared block;
  // `act` is told where each block lies, and whether it is the last. `rows` and `weights` are then that block's.
  auto each_block = [&, all_rows = rows, all_weights = weights](auto act) {
    const u32 blocks = row_blocks(all_rows) * output_blocks(outputs);
    for (u32 index = block_index(); index < blocks; index += gridDim.x) {
      const Corner at = corner(index, all_rows, outputs);
      weights = all_weights;
      if (TAKE_SEGMENT(at)) act(at, index + gridDim.x >= blocks);
    }
  };
  Cursor<STAGES> cursor;
  open_ring(block);
  await_previous();

  if (uniform_wave() >= WAVES) {
    shrink_registers<PRODUCER_REGISTERS>();
    each_block([&](Corner at, bool) { produce(block, cursor, operand, weights, PRODUCT, at); });
    await_all_copies();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    each_block([&](Corner at, bool is_last) {
      if (IS_NORMED) share_scales(block, PRODUCT, at);
      if (lead > 0 && is_last) release_next();
      consume(block, cursor, PRODUCT, at);
    });
  }
}
#else
KERNEL(THREADS + PRODUCERS, true) linear_pipelined(PRODUCT_ARGUMENTS) {
  SHARED Shared block;
  const Product product = PRODUCT;
  const u32 leap = gridDim.x / row_blocks(rows) * N_TILES;
  Corner at = corner(block_index(), rows, outputs);
  Cursor<STAGES> cursor;
  open_ring(block);
  await_previous();

  if (uniform_wave() >= WAVES) {
    shrink_registers<PRODUCER_REGISTERS>();
    for (; at.block_tile * 16 < outputs; at.block_tile += leap) produce(block, cursor, operand, weights, product, at);
    await_all_copies();
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    share_scales(block, product, at);
    for (; at.block_tile * 16 < outputs; at.block_tile += leap) {
      if (lead > 0 && (at.block_tile + leap) * 16 >= outputs) release_next();
      consume(block, cursor, product, at);
    }
  }
}
#endif
