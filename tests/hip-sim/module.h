// What a compiled kernel and the simulated runtime know of each other.
#pragma once

// The operations of a GPU thread that involve other threads.
struct Machine {
  unsigned thread, block;
  void (*block_barrier)();
  void (*wave_barrier)();
  int (*permute)(int byte_address, int value);
  void (*wmma)(int generation, const short* a, const short* b, float* accumulator);
};

// The one symbol that a compiled kernel exports, as `simulated_module`.
struct Module {
  const char* name;
  const char* architecture;
  Machine** machine;
  void (*entry)(void** arguments);
  // One character for each argument: `p` for a pointer, or else its size.
  const char* signature;
  char *shared_start, *shared_end;
};
