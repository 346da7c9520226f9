// How the attention kernels for prompt rows divide a batch, read its queries and write its results.
//
// A sequence is cut into spans at every multiple of SPAN_ROWS positions. A thread block takes the
// spans that begin in its SPAN_ROWS rows of the batch, and each of WAVES waves takes WAVE_ROWS rows.

// A power of two, so that all the rows of a wave end in the same cache block.
constexpr u32 WAVE_ROWS = GROUP > 8 ? 1 : GROUP > 4 ? 2 : GROUP > 2 ? 4 : 16 / GROUP;
constexpr u32 SPAN_ROWS = WAVES * WAVE_ROWS;

// Rows of one sequence that follow each other, from `first` in the batch. The span's `absent`
// positions before them are in an earlier pass.
struct Span { u32 first, rows, absent, shortest; };

// The query that a part of this lane's shares belongs to.
struct Query { u32 row, head, length; bool live; };

DEVICE bool follows(const Row& row, const Row& earlier, u32 distance) {
  return row.table == earlier.table && row.length == earlier.length + distance;
}

// Whole waves call this.
DEVICE Span span_from(const Row* rows, u32 first, u32 count) {
  const u32 absent = (rows[first].length - 1) % SPAN_ROWS;
  u32 found = smaller(SPAN_ROWS - absent, count - first);
  for (u32 row = lane(); row < found; row += 32)
    if (!follows(rows[first + row], rows[first], row)) found = row;
#pragma unroll
  for (u32 mask = 16; mask > 0; mask /= 2) found = smaller(found, shuffle_xor(found, mask));
  return {first, found, absent, rows[first].length};
}

// A query that is not live repeats the span's first row, and its results are dropped.
DEVICE Query query_of(Span span, u32 kv_head, int part) {
  const u32 query = share_index(part) / 4, row = wave() * WAVE_ROWS + query / GROUP - span.absent;
  const bool live = query < WAVE_ROWS * GROUP && row < span.rows;
  const u32 offset = live ? row : 0;
  return {span.first + offset, kv_head * GROUP + query % GROUP, span.shortest + offset, live};
}

DEVICE u32 first_column(int part) { return share_index(part) % 4 * 8; }

DEVICE Part narrow_part(const float* values) {
  Part part;
#pragma unroll
  for (int word = 0; word < 4; word++)
    part[word] = narrow(values[2 * word]) | u32(narrow(values[2 * word + 1])) << 16;
  return part;
}

// The spans of the `index`th group of rows from the end: later rows see more keys, so they start first.
template <class Attend>
DEVICE void each_span(const Row* rows, u32 count, u32 index, Attend attend) {
  const u32 start = ((count - 1) / SPAN_ROWS - index) * SPAN_ROWS;
  for (u32 first = start; first < smaller(start + SPAN_ROWS, count);) {
    const Span span = span_from(rows, first, count);
    const bool began_earlier = span.absent > 0 && first > 0 && follows(rows[first], rows[first - 1], 1);
    first += span.rows;
    await_previous();
    if (!began_earlier) attend(span);
  }
}

// 32 dimensions of this wave's queries.
DEVICE Share load_queries(const float* queries, const Query (&own)[2], int step) {
  Share share;
#pragma unroll
  for (int part = 0; part < 2; part++) {
    const float* query = queries + (u64(own[part].row) * HEADS + own[part].head) * SIZE;
    struct alignas(16) Columns { float of[8]; };
    const Columns columns = *(const Columns*)(query + step * 32 + first_column(part));
    share.parts[part] = narrow_part(columns.of);
  }
  return share;
}

// Writes eight dimensions from `column` on, in each of COUNT groups of 32.
template <int COUNT, class Sum>
DEVICE void store_mixed(u16* out, const float* gates, Query own, u32 column, float mass, Sum sum) {
  if (!own.live) return;
  const float factor = 1 / mass;
  const float* gate = head_gates(gates, own.row, own.head) + column;
  u16* target = out + tiled(own.row, own.head * SIZE + column, HEADS * SIZE);
#pragma unroll
  for (int pair = 0; pair < COUNT; pair++) {
    float mixed[8];
#pragma unroll
    for (int i = 0; i < 8; i++) mixed[i] = gated(sum(pair, i) * factor, gate + pair * 32 + i);
    *(Part*)(target + pair * TILE) = narrow_part(mixed);
  }
}
