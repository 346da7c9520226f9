// The executor for a kernel's source, as g++ has compiled it: one block at a time, one fiber for each thread.
//
// A wave runs until all of its lanes wait at a block barrier, and only then does the next wave
// start. So a missing barrier shows in at least one of the two orders.
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "module.h"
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

namespace {

constexpr unsigned MAX_THREADS = 1024;
// Not a power of two, so that the stacks' tops do not share a cache set.
constexpr size_t STACK_BYTES = (64 << 10) + 320;
constexpr int SAVED_REGISTERS = 6;

enum State { READY, AT_BLOCK_BARRIER, AT_WAVE_BARRIER, AT_PERMUTE, AT_WMMA, DONE };

struct Fiber {
  void* stack;
  State state;
  int address, value, generation;
  const short *a, *b;
  float* accumulator;
};

Fiber fibers[MAX_THREADS];
void* scheduler_stack;
const Module* running;
void** running_arguments;
extern Machine machine;

Fiber& current() { return fibers[machine.thread]; }

void yield(State state) {
  current().state = state;
  switch_stack(&current().stack, scheduler_stack);
}

Machine machine = {
    0,
    0,
    [] { yield(AT_BLOCK_BARRIER); },
    [] { yield(AT_WAVE_BARRIER); },
    [](int address, int value) {
      current().address = address, current().value = value;
      yield(AT_PERMUTE);
      return current().value;
    },
    [](int generation, const short* a, const short* b, float* accumulator) {
      Fiber& fiber = current();
      fiber.generation = generation, fiber.a = a, fiber.b = b, fiber.accumulator = accumulator;
      yield(AT_WMMA);
    },
};

void fiber_main() {
  running->entry(running_arguments);
  yield(DONE);
}

void start(unsigned thread) {
  static char* const stacks = (char*)mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  // `fiber_main` starts as if it had been called: one word below a 16-byte boundary.
  void** top = (void**)(stacks + (thread + 1) * STACK_BYTES);
  top[-2] = (void*)fiber_main;
  fibers[thread].stack = top - 2 - SAVED_REGISTERS;
  fibers[thread].state = READY;
}

void exchange(State state, Fiber* lanes) {
  if (state == AT_PERMUTE) {
    int values[32];
    for (int lane = 0; lane < 32; lane++) values[lane] = lanes[lanes[lane].address / 4 & 31].value;
    for (int lane = 0; lane < 32; lane++) lanes[lane].value = values[lane];
  } else if (state == AT_WMMA) {
    const int generation = lanes[0].generation;
    Registers a, b, d;
    for (int lane = 0; lane < 32; lane++) {
      for (int word = 0; word < (generation == 12 ? 4 : 8); word++)
        memcpy(&a[word][lane], lanes[lane].a + 2 * word, 4), memcpy(&b[word][lane], lanes[lane].b + 2 * word, 4);
      for (int word = 0; word < 8; word++) memcpy(&d[word][lane], lanes[lane].accumulator + word, 4);
    }
    wmma(generation, a, b, d);
    for (int lane = 0; lane < 32; lane++)
      for (int word = 0; word < 8; word++) memcpy(lanes[lane].accumulator + word, &d[word][lane], 4);
  }
}

// Returns where the wave stopped: at a block barrier, or at its end.
State run_wave(unsigned wave) {
  Fiber* lanes = fibers + wave * 32;
  while (lanes[0].state != DONE) {
    for (unsigned step = 0; step < 32; step++) {
      machine.thread = wave * 32 + ordered(step, 32);
      switch_stack(&scheduler_stack, current().stack);
    }
    const State state = lanes[0].state;
    for (int lane = 1; lane < 32; lane++)
      if (lanes[lane].state != state)
        violation(std::string(running->name) + ": only some lanes reached a barrier, shuffle or WMMA");
    if (state == AT_BLOCK_BARRIER) return state;
    exchange(state, lanes);
  }
  return DONE;
}

void run_block(unsigned waves) {
  memset(running->shared_start, 0xff, running->shared_end - running->shared_start);
  for (unsigned thread = 0; thread < waves * 32; thread++) start(thread);
  for (unsigned done = 0; done < waves;) {
    done = 0;
    for (unsigned step = 0; step < waves; step++) done += run_wave(ordered(step, waves)) == DONE;
    if (done != 0 && done != waves)
      violation(std::string(running->name) + ": only some waves reached a block barrier");
  }
}

struct Compiled : Kernel {
  const Module* module;

  void run(unsigned blocks, unsigned threads, std::vector<uint64_t> arguments) override {
    std::vector<void*> pointers;
    for (uint64_t& argument : arguments) pointers.push_back(&argument);
    running = module, running_arguments = pointers.data(), *module->machine = &machine;
    for (unsigned step = 0; step < blocks; step++) {
      machine.block = ordered(step, blocks);
      run_block(threads / 32);
    }
  }
};

}  // namespace

const char* const EXECUTOR = "simulated";
const std::vector<std::string> ARCHITECTURES = {"gfx1100", "gfx1200"};

bool is_counting() { return false; }

Kernel* load_kernel(const char* code) {
  signal(SIGILL, [](int) { violation(std::string(running->name) + ": an access left its array, or a shift its word"); });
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
