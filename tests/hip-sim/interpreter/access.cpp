// Loads and stores, as the ISA guides of RDNA 3, 3.5 and 4 define them. Each is held to its bounds.
#include <cstring>

#include "wave.h"

namespace {

// What one lane moves. SIGNED and PLACE are for a load of less than a word.
enum class Place { WHOLE, LOW_HALF, HIGH_HALF };
template <u32 SIZE, bool SIGNED = false, Place PLACE = Place::WHOLE>
struct Format {
  static constexpr u32 BYTES = SIZE;

  static void load(Wave& wave, const Operand& target, int word, int lane, const char* from) {
    u32 words[(SIZE + 3) / 4] = {};
    memcpy(words, from, SIZE);
    if constexpr (SIGNED) words[0] = int(words[0] << (32 - 8 * SIZE)) >> (32 - 8 * SIZE);
    const u32 old = wave.vector(target, word)[lane];
    if (PLACE == Place::LOW_HALF) words[0] = (old & 0xffff0000) | words[0];
    if (PLACE == Place::HIGH_HALF) words[0] = (old & 0xffff) | words[0] << 16;
    for (u32 at = 0; at < std::size(words); at++) wave.vector(target, word + at)[lane] = words[at];
  }

  static void store(Wave& wave, const Operand& source, int lane, char* to) {
    u32 words[(SIZE + 3) / 4];
    for (u32 at = 0; at < std::size(words); at++) words[at] = wave.vector(source, at)[lane];
    if (PLACE == Place::HIGH_HALF) words[0] >>= 16;
    memcpy(to, words, SIZE);
  }
};

// Calls `add` with the suffixes of the load and of the store that have each format.
template <class Add>
void each_format(Add add) {
  add("u8", "b8", Format<1>());
  add("i8", "", Format<1, true>());
  add("u16", "b16", Format<2>());
  add("i16", "", Format<2, true>());
  add("d16_b16", "", Format<2, false, Place::LOW_HALF>());
  add("u16_d16", "", Format<2, false, Place::LOW_HALF>());
  add("d16_hi_b16", "d16_hi_b16", Format<2, false, Place::HIGH_HALF>());
  add("u16_d16_hi", "b16_d16_hi", Format<2, false, Place::HIGH_HALF>());
  add("", "d16_hi_b8", Format<1, false, Place::HIGH_HALF>());
  add("b32", "b32", Format<4>());
  add("b64", "b64", Format<8>());
  add("b96", "b96", Format<12>());
  add("b128", "b128", Format<16>());
}

// Finds each lane's bytes in device memory. Lanes nearly always share an allocation.
struct Device {
  Wave& wave;
  const Instruction& it;
  Lanes<u64> addresses;
  Range allocation = {};

  // With a scalar base, the vector operand is an offset of 32 bits.
  Device(Wave& wave, const Instruction& it, const Operand& vector, const Operand& base) : wave(wave), it(it) {
    const u64 start = wave.scalar<u64>(base) + it.offset;
    const Lanes<u32>&low = wave.vector(vector), &high = wave.vector(vector, vector.count - 1);
    const u64 high_mask = vector.count > 1 ? ~0ull : 0;
    for (int lane = 0; lane < 32; lane++) addresses[lane] = start + (low[lane] | (u64(high[lane]) << 32 & high_mask));
  }

  char* bytes(int lane, u32 size, bool is_load) {
    char* start = (char*)addresses[lane];
    if (start < allocation.start || start + size > allocation.end) allocation = allocation_at(start);
    if (!allocation.start || start + size > allocation.end) wave.stop(it, "an access left its allocation's bounds");
    if (is_load && wave.counts->has_lines) wave.counts->add_load(allocation, addresses[lane]);
    return start;
  }
};

// The same in the lanes' private memory, to which registers spill.
struct Scratch {
  Wave& wave;
  const Instruction& it;
  Lanes<u32> addresses;

  Scratch(Wave& wave, const Instruction& it, const Operand& vector, const Operand& base)
      : wave(wave), it(it), addresses(wave.read<u32>(vector)) {
    for (u32& address : addresses) address += wave.scalar<u32>(base) + it.offset;
  }

  char* bytes(int lane, u32 size, bool) {
    const u64 own = wave.kernel->scratch_bytes;
    if (u64(addresses[lane]) + size > own) wave.stop(it, "an access left the bounds of scratch memory");
    return &wave.scratch[lane * own + addresses[lane]];
  }
};

// A flat access has no scalar base.
Operand base_of(const Instruction& it, size_t at) { return at < it.operands.size() ? it.operands[at] : Operand(); }

template <class Memory>
void add_vector_accesses(Opcodes& all, const std::string& prefix) {
  each_format([&]<class F>(const std::string& load, const std::string& store, F) {
    const Handler read = [](Wave& wave, const Instruction& it) {
      Memory memory(wave, it, it.operands[1], base_of(it, 2));
      each_lane(wave.exec(), [&](int lane) { F::load(wave, it.operands[0], 0, lane, memory.bytes(lane, F::BYTES, true)); });
      wave.issue(VECTOR_LOADS, it.operands[0]);
    };
    const Handler write = [](Wave& wave, const Instruction& it) {
      Memory memory(wave, it, it.operands[0], base_of(it, 2));
      each_lane(wave.exec(), [&](int lane) { F::store(wave, it.operands[1], lane, memory.bytes(lane, F::BYTES, false)); });
    };
    if (!load.empty()) all[prefix + "_load_" + load] = {read, {"offset"}, VECTOR_LOADS};
    if (!store.empty()) all[prefix + "_store_" + store] = {write, {"offset"}};
  });
}

template <bool WRITES, u32 SIZE>
char* shared_bytes(Wave& wave, const Instruction& it, u32 address) {
  if (!wave.shared->holds(address, SIZE)) wave.stop(it, "an access left the bounds of shared memory");
  if (wave.shared->races<WRITES, SIZE>(address, wave.index))
    wave.stop(it, "two waves race on shared memory at byte " + std::to_string(address));
  return wave.shared->at(address);
}

// A lane makes one access at each offset.
template <class F>
void load_shared(Wave& wave, const Instruction& it, std::initializer_list<int> offsets) {
  const Lanes<u32> addresses = wave.vector(it.operands[1]);
  int word = 0;
  for (const int offset : offsets) {
    each_lane(wave.exec(), [&](int lane) {
      F::load(wave, it.operands[0], word, lane, shared_bytes<false, F::BYTES>(wave, it, addresses[lane] + offset));
    });
    word += F::BYTES / 4;
  }
  wave.issue(SHARED, it.operands[0]);
}

template <class F>
void store_shared(Wave& wave, const Instruction& it, std::initializer_list<int> offsets) {
  const Lanes<u32>& addresses = wave.vector(it.operands[0]);
  const Operand* source = &it.operands[1];
  for (const int offset : offsets) {
    each_lane(wave.exec(), [&](int lane) {
      F::store(wave, *source, lane, shared_bytes<true, F::BYTES>(wave, it, addresses[lane] + offset));
    });
    source++;
  }
  wave.issue(SHARED);
}

template <class F>
void add_shared_pairs(Opcodes& all, const std::string& type) {
  for (const int stride : {1, 64}) {
    const std::string name = (stride == 1 ? "_2addr_" : "_2addr_stride64_") + type;
    const int unit = stride * F::BYTES;
    all["ds_load" + name] = {
        [=](Wave& wave, const Instruction& it) { load_shared<F>(wave, it, {it.offset0 * unit, it.offset1 * unit}); },
        {"offset0", "offset1"}, SHARED};
    all["ds_store" + name] = {
        [=](Wave& wave, const Instruction& it) { store_shared<F>(wave, it, {it.offset0 * unit, it.offset1 * unit}); },
        {"offset0", "offset1"}};
  }
}

void add_shared_accesses(Opcodes& all) {
  each_format([&]<class F>(const std::string& load, const std::string& store, F) {
    const Handler read = [](Wave& wave, const Instruction& it) { load_shared<F>(wave, it, {it.offset}); };
    const Handler write = [](Wave& wave, const Instruction& it) { store_shared<F>(wave, it, {it.offset}); };
    if (!load.empty()) all["ds_load_" + load] = {read, {"offset"}, SHARED};
    if (!store.empty()) all["ds_store_" + store] = {write, {"offset"}};
  });
  add_shared_pairs<Format<4>>(all, "b32");
  add_shared_pairs<Format<8>>(all, "b64");
  const Handler permute = [](Wave& wave, const Instruction& it) {
    if (wave.exec() != ~0u) wave.stop(it, "only some lanes reached a barrier, shuffle or WMMA");
    const Lanes<u32> addresses = wave.vector(it.operands[1]), values = wave.vector(it.operands[2]);
    for (int lane = 0; lane < 32; lane++) wave.vector(it.operands[0])[lane] = values[(addresses[lane] + it.offset) / 4 % 32];
    wave.issue(SHARED, it.operands[0]);
  };
  all["ds_bpermute_b32"] = {permute, {"offset"}, SHARED};
}

// To the check for races these are reads: they may meet each
// other, but no plain store.
void add_atomics(Opcodes& all) {
  const auto add = [](Wave& wave, const Instruction& it, int lane, char* place) {
    const u32 old = *(u32*)place;
    *(u32*)place += wave.vector(it.operands[2])[lane];
    wave.vector(it.operands[0])[lane] = old;
  };
  const Handler in_device = [=](Wave& wave, const Instruction& it) {
    if (it.operands.size() != 4) wave.stop(it, "the interpreter does not know this form");
    Device memory(wave, it, it.operands[1], it.operands[3]);
    each_lane(wave.exec(), [&](int lane) { add(wave, it, lane, memory.bytes(lane, 4, true)); });
    wave.issue(VECTOR_LOADS, it.operands[0]);
  };
  const Handler in_shared = [=](Wave& wave, const Instruction& it) {
    each_lane(wave.exec(), [&](int lane) {
      add(wave, it, lane, shared_bytes<false, 4>(wave, it, wave.vector(it.operands[1])[lane] + it.offset));
    });
    wave.issue(SHARED, it.operands[0]);
  };
  all["global_atomic_add_u32"] = {in_device, {"offset"}, VECTOR_LOADS};
  const Handler with_no_result = [](Wave& wave, const Instruction& it) {
    each_lane(wave.exec(), [&](int lane) {
      *(u32*)shared_bytes<false, 4>(wave, it, wave.vector(it.operands[0])[lane] + it.offset) += wave.vector(it.operands[1])[lane];
    });
    wave.issue(SHARED);
  };
  all["ds_add_u32"] = {with_no_result, {"offset"}};
  all["ds_add_rtn_u32"] = {in_shared, {"offset"}, SHARED};
}

void load_scalars(Wave& wave, const Instruction& it) {
  const Operand& target = it.operands[0];
  const int64_t offset = it.operands[2].count ? wave.scalar<u32>(it.operands[2]) : it.operands[2].constant;
  const char* start = (const char*)((wave.scalar<u64>(it.operands[1]) + offset + it.offset) & ~3ull);
  if (start + 4 * target.count > allocation_at(start).end) wave.stop(it, "an access left its allocation's bounds");
  memcpy(wave.scalars + target.first, start, 4 * target.count);
  wave.issue(SCALAR_LOADS, target);
}

}  // namespace

void add_memory_opcodes(Opcodes& all) {
  add_vector_accesses<Device>(all, "global");
  add_vector_accesses<Device>(all, "flat");
  add_vector_accesses<Scratch>(all, "scratch");
  add_shared_accesses(all);
  add_atomics(all);
  for (const char* bits : {"32", "64", "96", "128", "256", "512"})
    all[std::string("s_load_b") + bits] = {load_scalars, {"offset"}, SCALAR_LOADS};
}
