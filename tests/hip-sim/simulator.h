// What the simulator's own files share.
#pragma once

#include <string>

#include "module.h"

// Whatever real hardware would punish only sometimes ends the process here, every time.
[[noreturn]] void violation(const std::string& what);

// With PROOFMARK_SIM_ORDER=reverse, blocks, waves and lanes run from the last to the first.
bool reversed();

void run_grid(const Module& module, unsigned blocks, unsigned threads, void** arguments);

// A wave's operands, and its accumulators: `a[lane]` points to that lane's registers.
void wmma(int generation, const short* const a[32], const short* const b[32], float* const d[32]);
