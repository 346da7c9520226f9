// Chooses each row's experts. One wave to a row.
//
// A choice's place is, for now, its rank among those of its expert, in whatever order they come.
// No result depends on a place. `counts` starts at zero, and `combine` leaves it so.

KERNEL(128) route(const Row* rows, u32 count, const float* logits, u32 stride, Choice* choices, u32* counts) {
  const u32 row = block_index() * 4 + wave();
  release_next();
  await_previous();
  if (row >= count) return;
  Choice choice = choose(rows, row, logits, stride);
  if (lane() >= CHOSEN) return;
  if (choice.expert != NONE) choice.place = take_ticket(counts + choice.expert);
  choices[row * CHOSEN + lane()] = choice;
}
