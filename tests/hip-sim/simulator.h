// What the simulated runtime and its executors share.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

// Whatever real hardware would punish only sometimes ends the process here, every time.
[[noreturn]] void violation(const std::string& what);

// With PROOFMARK_SIM_ORDER=reverse, blocks, waves and lanes run from the last to the first.
bool reversed();
inline unsigned ordered(unsigned index, unsigned count) { return reversed() ? count - 1 - index : index; }

// Adjacent registers of a wave, by register and then by lane. An operand fills only four on RDNA 4.
using Registers = uint32_t[8][32];
void wmma(int generation, const Registers& a, const Registers& b, Registers& d);

// Each executor defines the rest.

// The first word of a device's name, by which the engine labels its results.
extern const char* const EXECUTOR;
// By the ordinals of the devices.
extern const std::vector<std::string> ARCHITECTURES;

struct Kernel {
  std::string name, architecture;
  // One character for each argument: `p` for a pointer, or else its size.
  std::string signature;
  size_t shared_bytes;
  virtual void run(unsigned blocks, unsigned threads, std::vector<uint64_t> arguments) = 0;
};

// It lasts as long as the process.
Kernel* load_kernel(const char* code);
// Whether launches are only counted. Memory then starts as zeros, and results mean nothing.
bool is_counting();
