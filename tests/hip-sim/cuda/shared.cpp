// Shared memory: its addresses, asynchronous copies to it, and the barriers that count them.
#include "shared.h"

#include <cstdint>
#include <cstring>

using ptx::u32;
using simulator::thread;

namespace {

constexpr unsigned COPY_BYTES = 16;
// A swizzle depends on an address's low bits, so those are the host's.
constexpr uintptr_t SWIZZLE_BYTES = 1024;

uintptr_t shared_base() { return uintptr_t(running_module().shared_start) / SWIZZLE_BYTES * SWIZZLE_BYTES - SWIZZLE_BYTES; }

struct Copy {
  char* target;
  const void* source;
  unsigned bytes;
  void finish() const { memset(target, 0, COPY_BYTES), memcpy(target, source, bytes); }
};

InFlight<Copy> copies[MOST_THREADS];
unsigned most_copying_threads;

// An `mbarrier`. Shared memory starts as all ones, which is no phase.
struct Barrier { uint16_t arrivals, missing; uint32_t phase; };

Barrier& barrier_at(u32 address) {
  Barrier& barrier = *(Barrier*)shared_place(address, sizeof(Barrier));
  if (barrier.phase > 1) kernel_violation("a barrier in shared memory was never set up");
  return barrier;
}

}  // namespace

char* shared_place(unsigned address, unsigned bytes) {
  char* place = (char*)(shared_base() + address);
  const Module& module = running_module();
  if (place < module.shared_start || place + bytes > module.shared_end || address % bytes != 0)
    kernel_violation("an address lies outside shared memory, or off its alignment");
  return place;
}

void end_block() {
  const bool has_copies = !std::all_of(copies, copies + most_copying_threads, [](auto& own) { return own.is_empty(); });
  if (has_copies || has_group_products_in_flight()) kernel_violation("a block ended with copies or products in flight");
  most_copying_threads = 0;
}

u32 ptx::shared_address(const void* place) { return uintptr_t(place) - shared_base(); }

void ptx::cp_async_cg_shared_global(u32 target, const void* source, u32 bytes, u32 source_bytes) {
  if (bytes != COPY_BYTES || source_bytes > bytes || uintptr_t(source) % bytes != 0)
    kernel_violation("a copy to shared memory is not of 16 aligned bytes");
  char* place = shared_place(target, bytes);
  memset(place, 0xff, bytes);
  copies[thread].start({place, source, source_bytes});
  most_copying_threads = std::max(most_copying_threads, thread + 1);
}

void ptx::cp_async_commit_group() { copies[thread].close_group(); }
void ptx::cp_async_wait_group(u32 open_groups) { copies[thread].wait(open_groups); }
void ptx::cp_async_wait_all() { copies[thread].wait_for_all(); }

void ptx::cp_async_mbarrier_arrive_noinc_shared_b64(u32 barrier) {
  cp_async_wait_all();
  mbarrier_arrive_shared_b64(barrier);
}

void ptx::mbarrier_init_shared_b64(u32 barrier, u32 arrivals) {
  *(Barrier*)shared_place(barrier, sizeof(Barrier)) = {uint16_t(arrivals), uint16_t(arrivals), 0};
}

void ptx::mbarrier_arrive_shared_b64(u32 address) {
  Barrier& barrier = barrier_at(address);
  if (--barrier.missing > 0) return;
  barrier.missing = barrier.arrivals, barrier.phase ^= 1;
  // Whoever waited goes first, so that what was released too soon is overwritten.
  give_way();
}

void ptx::mbarrier_try_wait_parity_shared_b64(bool& has_ended, u32 barrier, u32 parity) {
  if (parity > 1) kernel_violation("a barrier's parity is neither 0 nor 1");
  struct Wait { const Barrier& barrier; u32 parity; } own = {barrier_at(barrier), parity};
  meet([](const Lanes& lanes) {
    return std::all_of(lanes, lanes + 32, [](void* lane) { return ((Wait*)lane)->barrier.phase != ((Wait*)lane)->parity; });
  }, &own);
  has_ended = true;
}

void ptx::bar_sync(u32 name, u32 threads) { come_to_barrier(name, threads, true); }
void ptx::bar_arrive(u32 name, u32 threads) { come_to_barrier(name, threads, false); }
