// An allocation lies against an unmapped fence: above it in the forward order, and below it in
// reverse. So the two orders together catch a stray read on either side. The slack on the other
// side is poison, which is checked when the allocation is freed.
#include "memory.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "simulator.h"

namespace {

constexpr size_t PAGE = 4096, FENCE = 1 << 20;
// The widest access that a kernel makes.
constexpr size_t ALIGNMENT = 16;
// NaN as F32 and as BF16.
constexpr char POISON = char(0xff);

struct Allocation { size_t bytes; int device; char *pages, *pages_end; };
std::map<char*, Allocation> live;

size_t round_up(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

void report_faults() {
  struct sigaction action = {};
  action.sa_flags = SA_ONSTACK;
  action.sa_handler = [](int) {
    static const char message[] = "simulated " VENDOR ": an access left its allocation's bounds\n";
    _exit(write(STDERR_FILENO, message, sizeof message - 1) < 0 ? 71 : 70);
  };
  sigaction(SIGSEGV, &action, nullptr);
}

}  // namespace

char* allocate(size_t bytes, int device) {
  report_faults();
  const size_t span = round_up(bytes, PAGE);
  void* mapping = mmap(nullptr, span + 2 * FENCE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* pages = (char*)mapping + FENCE;
  if (mapping == MAP_FAILED || mprotect(pages, span, PROT_READ | PROT_WRITE) != 0) return nullptr;
  if (!is_counting()) memset(pages, POISON, span);
  char* start = reversed() ? pages : pages + span - round_up(bytes, ALIGNMENT);
  live[start] = {bytes, device, pages, pages + span};
  return start;
}

void release(char* start, int device) {
  if (owner(start, 0, device) != start) violation("a pointer into an allocation was freed");
  const Allocation allocation = live[start];
  const auto intact = [](char* from, char* to) { return std::count(from, to, POISON) == to - from; };
  const bool is_intact = intact(allocation.pages, start) && intact(start + allocation.bytes, allocation.pages_end);
  if (!is_intact && !is_counting()) violation("a write left its allocation's bounds");
  mmap(allocation.pages, allocation.pages_end - allocation.pages, PROT_NONE,
       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  live.erase(start);
}

char* owner(const void* address, size_t bytes, int device) {
  auto found = live.upper_bound((char*)address);
  if (found == live.begin() || (--found, (char*)address + bytes > found->first + found->second.bytes))
    violation("a range lies in no live allocation");
  if (found->second.device != device) violation("a pointer belongs to another device, or to the host");
  return found->first;
}

Range allocation_at(const void* address) {
  auto found = live.upper_bound((char*)address);
  if (found == live.begin()) return {};
  --found;
  const Range range = {found->first, found->first + found->second.bytes};
  return address < range.end ? range : Range{};
}
