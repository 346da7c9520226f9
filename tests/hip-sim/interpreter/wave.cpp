// Runs a wave, and holds it to its waits.
#include "wave.h"

#include <algorithm>
#include <cstring>

namespace {

// NaN as F32 and as BF16, and no address.
constexpr u32 POISON = 0xffe1ffe1;
// A counter has six bits, and the wave stalls when one is full.
constexpr size_t MOST_IN_FLIGHT = 63;

void require_ready(const Wave& wave, const Instruction& instruction) {
  // Loads of one kind return in order, so one may fill a register that another is still filling.
  Counter fills = instruction.opcode->fills == SCALAR_LOADS ? NO_COUNTER : instruction.opcode->fills;
  for (const Operand& operand : instruction.operands) {
    for (int at = operand.first; at < operand.first + operand.count; at++)
      if (wave.awaited[at] && (fills == NO_COUNTER || wave.awaited[at] > wave.filling[fills][at]))
        wave.stop(instruction, "a load is used before its wait");
    fills = NO_COUNTER;
  }
}

}  // namespace

void Wave::start(u32 block, const char* arguments) {
  address = 0;
  trips = 0;
  state = State::RUNNING;
  scc = POISON & 1;
  std::fill_n(scalars, VECTOR, POISON);
  for (u32 at = 0; at < kernel->vector_registers; at++) vectors[at].fill(POISON);
  scratch.assign(32 * kernel->scratch_bytes, char(0xff));
  scalars[0] = u64(arguments);
  scalars[1] = u64(arguments) >> 32;
  scalars[kernel->block_register] = block;
  scalars[NULL_REGISTER] = 0;
  scalars[EXEC] = ~0u;
  for (u32 lane = 0; lane < 32; lane++) vectors[0][lane] = index * 32 + lane;
}

void Wave::run() {
  for (state = State::RUNNING; state == State::RUNNING;) {
    const Instruction& instruction = kernel->at(address);
    address += instruction.bytes;
    counts->add(instruction);
    require_ready(*this, instruction);
    if (!instruction.twin) {
      instruction.opcode->run(*this, instruction);
      continue;
    }
    // Both halves of a dual instruction read before either writes.
    require_ready(*this, *instruction.twin);
    Lanes<u32>& target = vector(instruction.operands[0]);
    Lanes<u32> held = target;
    instruction.opcode->run(*this, instruction);
    std::swap(held, target);
    instruction.twin->opcode->run(*this, *instruction.twin);
    target = held;
  }
  if (state == State::DONE)
    for (Counter counter : {VECTOR_LOADS, SHARED, SCALAR_LOADS}) retire(counter, 0);
}

void Wave::issue(Counter counter, Operand target) {
  retire(counter, MOST_IN_FLIGHT - 1);
  in_flight[counter].push_back({target, counter == SHARED ? 0 : trips + 1});
  for (int at = target.first; at < target.first + target.count; at++) filling[counter][at]++, awaited[at]++;
}

void Wave::retire(Counter counter, size_t may_remain) {
  for (std::deque<Access>& queue = in_flight[counter]; queue.size() > may_remain; queue.pop_front()) {
    const Operand& target = queue.front().target;
    for (int at = target.first; at < target.first + target.count; at++) filling[counter][at]--, awaited[at]--;
    trips = std::max(trips, queue.front().trips);
  }
}

void Wave::stop(const Instruction& instruction, const std::string& why) const {
  violation(kernel->name + ": " + why + ", in `" + instruction.text + "` of wave " + std::to_string(index));
}
