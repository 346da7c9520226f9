// What the simulator's parts of PTX share.
#pragma once

#include <algorithm>
#include <deque>

#include "../fibers.h"
#include "ptx.h"

// Returns the place of so many bytes of shared memory, which must be aligned to their size.
char* shared_place(unsigned address, unsigned bytes);
bool has_group_products_in_flight();

// Work that has been started, in groups that end in order.
template <class Work>
class InFlight {
  std::deque<std::pair<unsigned, Work>> started;
  unsigned closed_groups = 0;

 public:
  void start(Work work) { started.emplace_back(closed_groups, std::move(work)); }
  void close_group() { closed_groups++; }
  bool is_empty() const { return started.empty(); }

  // Finishes the closed groups, but for the last few.
  void wait(unsigned open_groups) {
    for (; !is_empty() && closed_groups - started.front().first > open_groups; started.pop_front())
      started.front().second.finish();
  }

  void wait_for_all() {
    for (; !is_empty(); started.pop_front()) started.front().second.finish();
  }
};
