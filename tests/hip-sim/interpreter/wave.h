// The state of one wave, and its operands.
#pragma once

#include <array>
#include <bit>
#include <deque>

#include "code_object.h"
#include "counts.h"
#include "shared_memory.h"

// One vector register. `Lanes` has a value of any type for each lane.
template <class T> using Lanes = std::array<T, 32>;

enum class State { RUNNING, AT_BARRIER, DONE };

struct Wave {
  CodeObject* kernel;
  SharedMemory* shared;
  Counts* counts;
  u32 index, address;
  State state;
  bool scc;
  u32 scalars[VECTOR];
  alignas(64) Lanes<u32> vectors[256];
  std::vector<char> scratch;

  // A load takes effect at once, but its registers may not be touched until a wait has retired it.
  struct Access { Operand target; u32 trips; };
  std::deque<Access> in_flight[COUNTERS];
  unsigned char filling[COUNTERS][REGISTERS], awaited[REGISTERS];
  // The longest chain so far of loads from device memory, each of which waited for the one before.
  u32 trips;

  void start(u32 block, const char* arguments);
  // Returns at a barrier, or at the end of the program.
  void run();
  void issue(Counter counter, Operand target = {});
  void retire(Counter counter, size_t may_remain);
  [[noreturn]] void stop(const Instruction& instruction, const std::string& why) const;

  u32 exec() const { return scalars[EXEC]; }
  Lanes<u32>& vector(const Operand& operand, int word = 0) { return vectors[operand.first - VECTOR + word]; }

  template <class T>
  T scalar(const Operand& operand) const {
    const u64 high = operand.count > 1 ? scalars[operand.first + 1] : 0;
    const u64 bits = operand.count ? scalars[operand.first] | high << 32 : operand.constant;
    if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(u32(bits));
    else return T(bits);
  }

  template <class T>
  void set_scalar(const Operand& operand, T value) {
    if (operand.first == NULL_REGISTER) return;
    if constexpr (std::is_same_v<T, float>) scalars[operand.first] = std::bit_cast<u32>(value);
    else scalars[operand.first] = value;
    if constexpr (sizeof(T) == 8) scalars[operand.first + 1] = u64(value) >> 32;
  }

  template <class T>
  Lanes<T> read(const Operand& operand) {
    Lanes<T> values;
    if constexpr (sizeof(T) == 4) {
      Lanes<u32> words;
      if (operand.is_vector()) words = vector(operand);
      else words.fill(scalar<u32>(operand));
      if (operand.absolute | operand.negated)
        for (u32& word : words) word = (word & ~(u32(operand.absolute) << 31)) ^ u32(operand.negated) << 31;
      return std::bit_cast<Lanes<T>>(words);
    } else if (!operand.is_vector()) {
      values.fill(scalar<T>(operand));
    } else {
      const Lanes<u32>&low = vector(operand), &high = vector(operand, sizeof(T) / 8);
      for (int lane = 0; lane < 32; lane++) values[lane] = T(low[lane] | u64(high[lane]) << 32);
    }
    return values;
  }

  // Only in the active lanes. A result of 16 bits leaves the upper half of its register alone.
  template <class T>
  void write(const Operand& operand, const Lanes<T>& values, int word = 0) {
    Lanes<u32> words;
    if constexpr (sizeof(T) == 4) {
      Lanes<u32>& target = vector(operand, word);
      words = std::bit_cast<Lanes<u32>>(values);
      const u32 active = exec();
      if (active != ~0u)
        for (u32 lane = 0; lane < 32; lane++) words[lane] = active >> lane & 1 ? words[lane] : target[lane];
      target = words;
    } else if constexpr (sizeof(T) == 2) {
      for (int lane = 0; lane < 32; lane++) words[lane] = (vector(operand)[lane] & 0xffff0000) | u16(values[lane]);
      write(operand, words);
    } else {
      for (int half = 0; half < 2; half++) {
        for (int lane = 0; lane < 32; lane++) words[lane] = u64(values[lane]) >> 32 * half;
        write(operand, words, half);
      }
    }
  }
};

// Calls `act` with each lane whose bit is set.
template <class Act>
void each_lane(u32 mask, Act act) {
  for (; mask; mask &= mask - 1) act(std::countr_zero(mask));
}
