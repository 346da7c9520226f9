// What a vendor's instructions need of the executor in `fibers.cpp`.
#pragma once

#include <string>

#include "module.h"

constexpr unsigned MOST_THREADS = 1024;

// What each lane of a wave has brought to a meeting.
using Lanes = void* [32];
// Returns false if the wave must wait. It is then tried again once the other waves have had a turn.
using Action = bool (*)(const Lanes& lanes);

// Every lane of a wave calls this, and then `action` is done once for all of them.
void meet(Action action, void* own);
// The other waves get a turn before this one's next meeting.
void give_way();
// Counts this wave at a barrier, which opens once so many threads have come.
void come_to_barrier(unsigned name, unsigned threads, bool waits);

const Module& running_module();
[[noreturn]] void kernel_violation(const std::string& what);

// Each vendor defines this. It is called once every wave of a block has ended.
void end_block();
