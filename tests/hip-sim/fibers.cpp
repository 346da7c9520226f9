// The executor for a kernel's source, as g++ has compiled it: one block at a time, one fiber for each thread.
//
// A wave runs until it must wait for another, and only then does the next wave start. So a missing
// barrier shows in at least one of the two orders.
#include "fibers.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "simulator.h"

// Saves the callee-saved registers on this stack, and continues on another. `swapcontext` would
// also make a system call.
extern "C" void switch_stack(void** save, void* restore);
#if defined(__x86_64__)
asm(".text\n.hidden switch_stack\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
    "pop %rax; jmp *%rax\n");
#else
#error "the simulator needs x86-64"
#endif

unsigned simulator::thread, simulator::block, simulator::blocks;
using simulator::thread;

namespace {

// Not a power of two, so that the stacks' tops do not share a cache set.
constexpr size_t STACK_BYTES = (64 << 10) + 320;
constexpr int SAVED_REGISTERS = 6;

struct Wave {
  void* stacks[32];
  // Where each lane stands. It has ended if that is null.
  Action actions[32];
  Lanes brought;
  bool gives_way;
};

struct Barrier { unsigned threads, come, openings; };

Wave waves[MOST_THREADS / 32];
Barrier barriers[16];
unsigned block_threads;
// Whether anything has happened since the waves' last round began.
bool has_moved;
void* scheduler_stack;
const Module* running;
void** running_arguments;

bool go_on(const Lanes&) { return true; }

void fiber_main() {
  running->entry(running_arguments);
  meet(nullptr, nullptr);
}

void start(unsigned index) {
  static char* const stacks = (char*)mmap(nullptr, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // `fiber_main` starts as if it had been called: one word below a 16-byte boundary.
  void** top = (void**)(stacks + (index + 1) * STACK_BYTES);
  top[-2] = (void*)fiber_main;
  waves[index / 32].stacks[index % 32] = top - 2 - SAVED_REGISTERS;
  waves[index / 32].actions[index % 32] = go_on;
}

// Runs a wave until it waits, and returns whether it has ended.
bool run_wave(unsigned index) {
  Wave& wave = waves[index];
  while (wave.actions[0]) {
    thread = index * 32;
    if (std::exchange(wave.gives_way, false) || !wave.actions[0](wave.brought)) return false;
    has_moved = true;
    for (unsigned step = 0; step < 32; step++) {
      thread = index * 32 + ordered(step, 32);
      switch_stack(&scheduler_stack, wave.stacks[thread % 32]);
    }
    if (std::count(wave.actions, wave.actions + 32, wave.actions[0]) != 32)
      kernel_violation("only some lanes reached a barrier, a shuffle or a matrix product");
  }
  return wave.gives_way = false, true;
}

void run_block(unsigned threads) {
  memset(running->shared_start, 0xff, running->shared_end - running->shared_start);
  memset(barriers, 0, sizeof barriers);
  block_threads = threads;
  for (unsigned index = 0; index < threads; index++) start(index);
  const unsigned count = threads / 32;
  for (unsigned ended = 0; ended < count;) {
    ended = 0, has_moved = false;
    for (unsigned step = 0; step < count; step++) ended += run_wave(ordered(step, count));
    if (!has_moved) kernel_violation("some waves wait at a barrier that never opens");
  }
  for (const Barrier& barrier : barriers)
    if (barrier.come > 0) kernel_violation("a block ended with waves counted at a barrier");
  end_block();
}

struct Compiled : Kernel {
  const Module* module;

  void run(unsigned blocks, unsigned threads, std::vector<uint64_t> arguments) override {
    std::vector<void*> pointers;
    for (uint64_t& argument : arguments) pointers.push_back(&argument);
    running = module, running_arguments = pointers.data(), simulator::blocks = blocks;
    for (unsigned step = 0; step < blocks; step++) {
      simulator::block = ordered(step, blocks);
      run_block(threads);
    }
  }
};

}  // namespace

void meet(Action action, void* own) {
  Wave& wave = waves[thread / 32];
  wave.actions[thread % 32] = action, wave.brought[thread % 32] = own;
  switch_stack(&wave.stacks[thread % 32], scheduler_stack);
}

void give_way() { waves[thread / 32].gives_way = true; }

void come_to_barrier(unsigned name, unsigned threads, bool waits) {
  if (name >= std::size(barriers)) kernel_violation("there is no barrier " + std::to_string(name));
  struct Visit { Barrier& barrier; unsigned threads; bool waits, is_counted; unsigned openings; };
  Visit own = {barriers[name], threads, waits, false, 0};
  meet([](const Lanes& lanes) {
    Visit& visit = *(Visit*)lanes[0];
    Barrier& barrier = visit.barrier;
    if (visit.is_counted) return !visit.waits || barrier.openings != visit.openings;
    if (barrier.come > 0 && barrier.threads != visit.threads) kernel_violation("waves disagree on a barrier's size");
    visit.is_counted = has_moved = true, visit.openings = barrier.openings;
    barrier.threads = visit.threads, barrier.come += 32;
    if (barrier.come == barrier.threads) barrier.come = 0, barrier.openings++;
    // Even the last to come gives up its turn, so that the waves keep their order.
    return false;
  }, &own);
}

void simulator::block_barrier() { come_to_barrier(0, block_threads, true); }
void simulator::wave_barrier() { meet(go_on, nullptr); }

unsigned simulator::value_of_lane(unsigned lane, unsigned own_value) {
  struct Shuffle { unsigned lane, given, taken; } own = {lane % 32, own_value, 0};
  meet([](const Lanes& lanes) {
    for (void* lane : lanes) ((Shuffle*)lane)->taken = ((Shuffle*)lanes[((Shuffle*)lane)->lane])->given;
    return true;
  }, &own);
  return own.taken;
}

const Module& running_module() { return *running; }
void kernel_violation(const std::string& what) { violation(std::string(running->name) + ": " + what); }

const char* const EXECUTOR = "simulated";

bool is_counting() { return false; }

Kernel* load_kernel(const char* code) {
  signal(SIGILL, [](int) { kernel_violation("an access left its array or its alignment, or a shift its word"); });
  // A kernel calls this library's functions.
  Dl_info self;
  if (!dladdr((void*)load_kernel, &self) || !dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_GLOBAL))
    violation("the simulator cannot find itself");
  uint64_t size;
  memcpy(&size, code, sizeof size);
  // The descriptor stays open, since the loader knows libraries by their paths.
  const int file = memfd_create("kernel", MFD_CLOEXEC);
  if (write(file, code + sizeof size, size) != ssize_t(size)) violation("a kernel cannot be stored");
  void* library = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW);
  if (!library) violation(dlerror());
  Compiled* kernel = new Compiled;
  const Module* module = kernel->module = (const Module*)dlsym(library, "simulated_module");
  kernel->name = module->name;
  kernel->architecture = module->architecture;
  kernel->signature = module->signature;
  kernel->shared_bytes = module->shared_end - module->shared_start;
  return kernel;
}
