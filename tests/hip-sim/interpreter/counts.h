// What a launch does, from which `bound.py` models its time.
#pragma once

#include <unordered_set>

#include "../memory.h"
#include "../simulator.h"
#include "instruction.h"

class CodeObject;

struct Counts {
  u64 instructions = 0, vector_instructions = 0, matrix_instructions = 0;
  // The longest chain of loads in any block, of which each waits for the one before.
  u32 trips = 0;
  // The lines of memory that were loaded, by the start of their allocation.
  const bool has_lines = is_counting();
  std::map<char*, std::unordered_set<u64>> lines;

  void add(const Instruction& instruction) {
    instructions++;
    matrix_instructions += instruction.is_matrix;
    vector_instructions += instruction.is_vector & !instruction.is_matrix;
  }
  void add_load(Range allocation, u64 address) { lines[allocation.start].insert(address / LINE_BYTES); }
  // The fields of a JSON object, for a launch of `scale` times the blocks that were run.
  std::string fields(double scale) const;

  static constexpr u64 LINE_BYTES = 64;
};

// Appends a line to the file that PROOFMARK_SIM_COUNTS names.
void log_launch(const CodeObject& kernel, unsigned blocks, unsigned threads, const std::vector<u64>& words,
                const std::string& fields);
