// Warp specialisation, on Hopper: producer waves copy tiles into a ring of stages in shared memory,
// and groups of four consumer waves multiply them there. Neither waits for the other but at the ring.

DEVICE u32 shared_address(const void* place) { return __cvta_generic_to_shared(place); }

// Every thread of a group of four waves gives up registers, or takes those that others gave up.
template <int COUNT> DEVICE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// A barrier for some of a block's threads. Number 0 is that of `block_sync`.
DEVICE void named_sync(u32 name, u32 threads) { asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory"); }
DEVICE void named_arrive(u32 name, u32 threads) { asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory"); }

// As `start_copy`, but all after the first `bytes` become zeros.
DEVICE void start_padded_copy(Part* target, const Part* source, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(target)), "l"(source), "r"(bytes)
               : "memory");
}

// A barrier in shared memory. Its phase flips each time that enough have arrived.
struct Barrier {
  u64 state;
  __device__ void expect(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
  // This thread arrives once all the copies that it has started have landed.
  __device__ void arrive_with_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void await(u32 phase) {
    asm volatile("{ .reg .pred ended; AGAIN: mbarrier.try_wait.parity.shared.b64 ended, [%0], %1; @!ended bra AGAIN; }"
                 ::"r"(shared_address(this)), "r"(phase) : "memory");
  }
};

// Where a thread stands in a ring.
template <int STAGES>
struct Cursor {
  u32 stage = 0, phase = 0;
  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

template <int STAGES>
struct Ring {
  Barrier full[STAGES], empty[STAGES];

  // Every thread calls this, before a `block_sync`. A stage is full after so many arrivals.
  __device__ void open(u32 arrivals, u32 consumer_waves) {
    if (thread_index() < STAGES) full[thread_index()].expect(arrivals), empty[thread_index()].expect(consumer_waves);
  }
  __device__ void await_empty(Cursor<STAGES> at) { empty[at.stage].await(at.phase ^ 1); }
  __device__ void await_full(Cursor<STAGES> at) {
    full[at.stage].await(at.phase);
    // Without this, a group product now and then reads what the stage held before.
    publish_copies();
  }
  // Whole waves call this.
  __device__ void release(u32 stage) {
    if (lane() == 0) empty[stage].arrive();
  }
};

// A thread must not end with copies in flight.
DEVICE void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
