// The executor for the code objects that the real hiprtc makes: one block at a time, and each of its
// waves up to the next barrier.
#include <cstring>

#include "wave.h"

namespace {

// A larger grid is counted from this many of its blocks, evenly spaced.
constexpr unsigned SAMPLED_BLOCKS = 16;

Wave waves[32];
SharedMemory shared;

void run_block(CodeObject& kernel, u32 block, u32 count, const char* arguments, Counts& counts) {
  shared.start_block(kernel.shared_bytes);
  for (u32 index = 0; index < count; index++) {
    Wave& wave = waves[index];
    wave.kernel = &kernel, wave.shared = &shared, wave.counts = &counts, wave.index = index;
    wave.start(block, arguments);
  }
  for (u32 done = 0; done < count;) {
    u32 trips = 0;
    for (u32 step = 0; step < count; step++) {
      Wave& wave = waves[ordered(step, count)];
      wave.run();
      done += wave.state == State::DONE;
      trips = std::max(trips, wave.trips);
    }
    if (done != 0 && done != count) violation(kernel.name + ": only some waves reached a block barrier");
    for (u32 index = 0; index < count; index++) waves[index].trips = trips;
    counts.trips = std::max(counts.trips, trips);
    shared.pass_barrier();
  }
}

// Runs `sampled` of the blocks.
Counts run_grid(CodeObject& kernel, u32 blocks, u32 sampled, u32 threads, const std::vector<u64>& arguments) {
  // The compiler may widen the last load of arguments up to a multiple of its size.
  char* segment = allocate((kernel.argument_bytes + 63) / 64 * 64, PINNED);
  for (size_t at = 0; at < arguments.size(); at++) {
    const char kind = kernel.signature[at];
    memcpy(segment + kernel.argument_offsets[at], &arguments[at], kind == 'p' ? 8 : kind - '0');
  }
  Counts counts;
  for (u32 step = 0; step < sampled; step++) {
    const u64 block = u64(ordered(step, sampled)) * (blocks - 1) / std::max(sampled - 1, 1u);
    run_block(kernel, block, threads / 32, segment, counts);
  }
  release(segment, PINNED);
  return counts;
}

}  // namespace

const char* const EXECUTOR = "interpreted";
const std::vector<std::string> ARCHITECTURES = {"gfx1151", "gfx1200", "gfx1100"};

Kernel* load_kernel(const char* code) { return new CodeObject(code); }

void CodeObject::run(unsigned blocks, unsigned threads, std::vector<u64> arguments) {
  if (!is_counting()) {
    run_grid(*this, blocks, blocks, threads, arguments);
    return;
  }
  std::vector<u64> words;
  for (size_t at = 0; at < arguments.size(); at++)
    if (signature[at] != 'p') words.push_back(arguments[at]);
  // Every layer of a pass does the same work, so each launch runs once between two embeddings.
  static std::map<std::tuple<CodeObject*, unsigned, std::vector<u64>>, std::string> counted;
  static std::map<CodeObject*, bool> needs_every_block;
  if (name == "embed") counted.clear();
  if (!needs_every_block.count(this)) needs_every_block[this] = has_atomics();
  std::string& fields = counted[{this, blocks, words}];
  const unsigned sampled = needs_every_block[this] ? blocks : std::min(blocks, SAMPLED_BLOCKS);
  if (fields.empty() || blocks <= SAMPLED_BLOCKS)
    fields = run_grid(*this, blocks, sampled, threads, arguments).fields(double(blocks) / sampled);
  log_launch(*this, blocks, threads, words, fields);
}
