// A block's shared memory, which knows who has touched it since the last barrier.
#pragma once

#include <algorithm>
#include <vector>

#include "instruction.h"

class SharedMemory {
 public:
  void start_block(size_t size) {
    bytes.assign(size, char(0xff));
    pass_barrier();
  }
  void pass_barrier() { epoch += MARKS; }
  bool holds(u64 address, u32 size) const { return address + size <= bytes.size(); }
  char* at(u32 address) { return &bytes[address]; }

  // Notes an access, and returns whether it races with one by another wave.
  template <bool WRITES, u32 SIZE>
  bool races(u32 address, u32 wave) {
    const u32 own = epoch + wave, since = epoch;
    u32 *readers = last_reader + address / GRAIN, *writers = last_writer + address / GRAIN;
    u32 found = 0;
    for (u32 at = 0; at < (SIZE + GRAIN - 1) / GRAIN; at++) {
      const bool another_read = (readers[at] - since < MARKS) & (readers[at] != own);
      found |= ((writers[at] - since < MARKS) & (writers[at] != own)) | (WRITES & another_read);
      if (WRITES) writers[at] = own;
      else readers[at] = another_read ? since + SEVERAL : own;
    }
    return found;
  }

 private:
  // No kernel stores less than a BF16 here.
  static constexpr u32 GRAIN = 2, GRAINS = (64 << 10) / GRAIN;
  // A mark is an epoch plus the number of a wave, or plus SEVERAL.
  static constexpr u32 SEVERAL = 32, MARKS = 64;
  std::vector<char> bytes;
  u32 epoch = MARKS;
  u32 last_reader[GRAINS] = {}, last_writer[GRAINS] = {};
};
