// One machine instruction, as the disassembler's text describes it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

// Scalar registers have the ISA's own numbers, and the vector ones follow.
enum Register : u16 { VCC = 106, TTMP = 108, NULL_REGISTER = 124, M0 = 125, EXEC = 126, VECTOR = 128, REGISTERS = VECTOR + 256 };

struct Operand {
  u16 first = 0;
  // A constant has no registers. Neither has `off`, which is 0.
  u16 count = 0;
  bool negated = false, absolute = false;
  u64 constant = 0;

  bool is_vector() const { return count > 0 && first >= VECTOR; }
};

struct Wave;
struct Instruction;
using Handler = std::function<void(Wave&, const Instruction&)>;

// What an instruction waits in, until a wait lets its result be used.
enum Counter { VECTOR_LOADS, SHARED, SCALAR_LOADS, COUNTERS, NO_COUNTER };

struct Opcode {
  Handler run;
  // What it may have after its operands, such as `clamp`. Any other modifier stops the interpreter.
  std::vector<std::string> modifiers = {};
  // Only for an instruction whose first operand is filled later.
  Counter fills = NO_COUNTER;
};

struct Instruction {
  const Opcode* opcode;
  std::vector<Operand> operands;
  // A flag is 1, and a list such as `[1,0,0]` is its bits from the lowest.
  std::map<std::string, int, std::less<>> modifiers;
  // These stand apart from the other modifiers because nearly every access has them.
  int offset = 0, offset0 = 0, offset1 = 0;
  // The other half of a dual instruction.
  const Instruction* twin = nullptr;
  u32 bytes;
  bool is_vector, is_matrix;
  std::string text;

  int modifier(const char* name, int otherwise = 0) const {
    const auto found = modifiers.find(name);
    return found == modifiers.end() ? otherwise : found->second;
  }
};

// By mnemonic, without its `_e32` or `_e64`.
using Opcodes = std::map<std::string, Opcode>;
void add_scalar_opcodes(Opcodes& opcodes);
void add_vector_opcodes(Opcodes& opcodes);
void add_memory_opcodes(Opcodes& opcodes);

// It stops at an opcode, an operand or a modifier that it does not know.
const Instruction* parse_instruction(const std::string& text, u32 bytes);
