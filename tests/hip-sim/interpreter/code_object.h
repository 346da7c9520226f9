// A code object from hiprtc: an ELF file with one kernel.
#pragma once

#include "../simulator.h"
#include "instruction.h"

class CodeObject : public Kernel {
 public:
  explicit CodeObject(const char* elf);
  void run(unsigned blocks, unsigned threads, std::vector<u64> arguments) override;

  // `address` counts from the kernel's entry. An instruction is decoded when it is first reached.
  const Instruction& at(u32 address) {
    if (address / 4 < decoded.size() && decoded[address / 4]) return *decoded[address / 4];
    return decode(address);
  }
  // Whether its blocks meet through atomic operations on device memory.
  bool has_atomics();

  int generation;
  u32 vector_registers, scratch_bytes, argument_bytes;
  // The scalar register in which a wave finds the number of its block.
  u16 block_register;
  std::vector<u32> argument_offsets;

 private:
  void read_descriptor(const char* descriptor);
  void read_metadata(const std::string& note);
  std::string disassemble(u32 address, u64& bytes) const;
  const Instruction& decode(u32 address);

  std::string code;
  std::vector<const Instruction*> decoded;
};
