// What a kernel that g++ has compiled and the executor of `fibers.cpp` know of each other.
#pragma once

// The one symbol that a compiled kernel exports, as `simulated_module`.
struct Module {
  const char* name;
  const char* architecture;
  void (*entry)(void** arguments);
  // One character for each argument: `p` for a pointer, or else its size.
  const char* signature;
  char *shared_start, *shared_end;
};

namespace simulator {

// The running thread's place, and the size of its grid.
extern unsigned thread, block, blocks;

// Whole waves call these.
void block_barrier();
void wave_barrier();
unsigned value_of_lane(unsigned lane, unsigned own_value);

}  // namespace simulator
