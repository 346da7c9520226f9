// The HIP calls that the engine makes, stricter than any real runtime. `cuda/aliases.ld` gives them CUDA's names.
//
// Work stays pending until its stream is synchronised. Nothing that pending work uses may be
// released, a capture allows launches only, and everything must be released by exit.
//
// PROOFMARK_SIM_FAIL=N fails the Nth call, and NAME:N the Nth call of that function. With `:CODE`
// after that, it fails with that error. PROOFMARK_SIM_FLAW=N adds 0.01 to the last F32 of the allocation
// that the Nth copy to the host reads.
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <set>
#include <vector>

#include "memory.h"
#include "simulator.h"

void violation(const std::string& what) {
  fprintf(stderr, "simulated " VENDOR ": %s\n", what.c_str());
  _exit(70);
}

bool reversed() {
  static const char* const order = getenv("PROOFMARK_SIM_ORDER");
  static const bool reverse = order && strcmp(order, "reverse") == 0;
  return reverse;
}

namespace {

enum Error { SUCCESS = 0, OUT_OF_MEMORY = 2, INVALID_DEVICE = 101, NO_BINARY = 209, NOT_FOUND = 500,
             NOT_READY = 600, CAPTURE_INVALIDATED = 901, UNKNOWN = 999 };
constexpr unsigned MAX_THREADS = 1024;
// Of `hipDeviceProp_tR0600`, as `hip_runtime_api.h` lays it out.
constexpr size_t PROPERTIES_BYTES = 1472, INTEGRATED_OFFSET = 396, ARCHITECTURE_OFFSET = 1160;

struct Work { std::function<void()> run; std::set<const void*> uses; };
struct Stream { int device; bool capturing = false, spoiled = false; std::vector<Work> pending, captured; };
struct Graph { int device; std::vector<Work> nodes; };
struct Event { bool reached = false; std::chrono::steady_clock::time_point at; };
struct Loaded { int device; Kernel* kernel; };

size_t most_shared_bytes(const std::string& architecture) {
  return (architecture == "sm_90" ? 227 : architecture.starts_with("sm_") ? 48 : 64) << 10;
}

thread_local int current_device = 0;
std::set<Stream*> streams;

struct Resources : std::map<const void*, std::string> {
  ~Resources() {
    if (!empty()) violation(std::to_string(size()) + " resources leaked, such as " + begin()->second);
  }
} resources;

template <class T>
int created(T** out, T* resource, const char* kind) {
  resources[*out = resource] = kind;
  return SUCCESS;
}

void require_live(const void* resource, const char* use) {
  if (!resources.count(resource)) violation(std::string(use) + " uses something that was released");
}

void forbid_capture(const char* call) {
  for (Stream* stream : streams)
    if (stream->capturing) violation(std::string(call) + " during a capture");
}

void retire(const void* resource, const char* call) {
  require_live(resource, call);
  for (Stream* stream : streams)
    for (const Work& work : stream->pending)
      if (work.uses.count(resource)) violation(std::string(call) + " under pending work");
  resources.erase(resource);
}

void submit(Stream* stream, int device, Work work) {
  require_live(stream, "a submission");
  if (device != stream->device) violation("work was submitted to another device's stream");
  (stream->capturing ? stream->captured : stream->pending).push_back(std::move(work));
}

// The error to return for this call, if it is the one that is to fail.
int injected(const std::string& call) {
  static const char* const wanted = getenv("PROOFMARK_SIM_FAIL");
  static std::map<std::string, int> counts;
  if (!wanted) return SUCCESS;
  for (const std::string& prefix : {std::string(), call + ":"}) {
    const std::string name = prefix + std::to_string(++counts[prefix]) + ":";
    const std::string text = wanted + std::string(":");
    if (text.rfind(name, 0) != 0) continue;
    fprintf(stderr, "simulated " VENDOR ": failing %s\n", call.c_str());
    const int code = atoi(text.c_str() + name.size());
    return code ? code : call.find("Malloc") != std::string::npos ? OUT_OF_MEMORY : UNKNOWN;
  }
  return SUCCESS;
}

int allocate_on(int device, char** out, size_t bytes) {
  char* start = allocate(bytes, device);
  return start ? created(out, start, "an allocation") : OUT_OF_MEMORY;
}

int copy(char* target, int target_side, char* source, int source_side, size_t bytes, Stream* stream) {
  const std::set<const void*> uses = {owner(target, bytes, target_side), owner(source, bytes, source_side)};
  submit(stream, stream->device, {[=] { memcpy(target, source, bytes); }, uses});
  return SUCCESS;
}

}  // namespace

// A call that fails does nothing. One that releases or waits does its work, and then fails.
#define MAY_FAIL if (int error = injected(__func__)) return error

extern "C" {

const char* hipGetErrorName(int error) { return error == OUT_OF_MEMORY ? "hipErrorOutOfMemory" : "hipError"; }
int hipInit(unsigned) { return injected(__func__); }
int hipRuntimeGetVersion(int* version) { return *version = 0, SUCCESS; }
int hipGetDeviceCount(int* count) { return *count = std::size(ARCHITECTURES), injected(__func__); }

int hipSetDevice(int device) {
  MAY_FAIL;
  if (unsigned(device) >= std::size(ARCHITECTURES)) return INVALID_DEVICE;
  return current_device = device, SUCCESS;
}

int hipGetDevicePropertiesR0600(char* properties, int device) {
  MAY_FAIL;
  if (unsigned(device) >= std::size(ARCHITECTURES)) return INVALID_DEVICE;
  memset(properties, 0, PROPERTIES_BYTES);
  sprintf(properties, "%s device %d", EXECUTOR, device);
  properties[INTEGRATED_OFFSET] = getenv("PROOFMARK_SIM_APU") != nullptr;
  sprintf(properties + ARCHITECTURE_OFFSET, "%s:xnack-", ARCHITECTURES[device].c_str());
  return SUCCESS;
}

int hipMemGetInfo(size_t* free, size_t* total) {
  const char* given = getenv("PROOFMARK_SIM_MEMORY");
  return *free = *total = given ? strtoull(given, nullptr, 10) : size_t(1) << 40, SUCCESS;
}

int hipMalloc(char** out, size_t bytes) {
  forbid_capture(__func__);
  MAY_FAIL;
  return allocate_on(current_device, out, bytes);
}

int hipHostMalloc(char** out, size_t bytes, unsigned) {
  forbid_capture(__func__);
  MAY_FAIL;
  return allocate_on(PINNED, out, bytes);
}

int hipFree(char* start) {
  forbid_capture(__func__), retire(start, __func__), release(start, current_device);
  return injected(__func__);
}

int hipHostFree(char* start) {
  forbid_capture(__func__), retire(start, __func__), release(start, PINNED);
  return injected(__func__);
}

int hipMemcpyHtoDAsync(char* target, char* source, size_t bytes, Stream* stream) {
  MAY_FAIL;
  return copy(target, stream->device, source, PINNED, bytes, stream);
}

int hipMemcpyDtoHAsync(char* target, char* source, size_t bytes, Stream* stream) {
  MAY_FAIL;
  static const char* const flawed = getenv("PROOFMARK_SIM_FLAW");
  static int downloads = 0;
  if (flawed && ++downloads == atoi(flawed)) {
    float* last = (float*)allocation_at(source).end - 1;
    submit(stream, stream->device, {[=] { *last += 0.01f; }, {}});
  }
  return copy(target, PINNED, source, stream->device, bytes, stream);
}

int hipStreamCreateWithFlags(Stream** out, unsigned) {
  MAY_FAIL;
  created(out, new Stream{current_device, false, false, {}, {}}, "a stream");
  return streams.insert(*out), SUCCESS;
}

int hipStreamSynchronize(Stream* stream) {
  forbid_capture(__func__), require_live(stream, __func__);
  for (const Work& work : stream->pending) work.run();
  stream->pending.clear();
  return injected(__func__);
}

int hipStreamDestroy(Stream* stream) {
  forbid_capture(__func__), retire(stream, __func__);
  if (!stream->pending.empty()) violation("hipStreamDestroy under pending work");
  streams.erase(stream), delete stream;
  return injected(__func__);
}

int hipEventCreateWithFlags(Event** out, unsigned) {
  MAY_FAIL;
  return created(out, new Event, "an event");
}

int hipEventRecord(Event* event, Stream* stream) {
  forbid_capture(__func__), require_live(event, __func__);
  MAY_FAIL;
  event->reached = false;
  const auto reach = [=] { *event = {true, std::chrono::steady_clock::now()}; };
  return submit(stream, stream->device, {reach, {event}}), SUCCESS;
}

int hipEventElapsedTime(float* ms, Event* start, Event* stop) {
  MAY_FAIL;
  if (!start->reached || !stop->reached) return NOT_READY;
  return *ms = std::chrono::duration<float, std::milli>(stop->at - start->at).count(), SUCCESS;
}

int hipEventDestroy(Event* event) { return retire(event, __func__), injected(__func__); }

int hipModuleLoadData(Loaded** out, const char* code) {
  forbid_capture(__func__);
  MAY_FAIL;
  Kernel* kernel = load_kernel(code);
  if (kernel->architecture != ARCHITECTURES[current_device]) return NO_BINARY;
  return created(out, new Loaded{current_device, kernel}, "a module");
}

int hipModuleGetFunction(Loaded** out, Loaded* loaded, const char* name) {
  MAY_FAIL;
  return loaded->kernel->name == name ? (*out = loaded, SUCCESS) : NOT_FOUND;
}

int hipModuleUnload(Loaded* loaded) { return retire(loaded, __func__), injected(__func__); }

int hipModuleLaunchKernel(Loaded* loaded, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                          unsigned threads, unsigned threads_y, unsigned threads_z, unsigned dynamic_bytes,
                          Stream* stream, void** arguments, void**) {
  if (int error = injected(__func__)) return stream->spoiled = stream->capturing, error;
  require_live(loaded, __func__);
  if (blocks_y * blocks_z * threads_y * threads_z != 1 || dynamic_bytes != 0)
    violation("only one-dimensional launches with static shared memory are simulated");
  Kernel* kernel = loaded->kernel;
  if (blocks == 0 || threads == 0 || threads > MAX_THREADS || threads % 32 != 0)
    violation(kernel->name + ": an empty grid, or a block that is not 1 to 32 waves");
  if (kernel->shared_bytes > most_shared_bytes(kernel->architecture)) violation(kernel->name + ": too much shared memory");
  std::vector<uint64_t> values(kernel->signature.size());
  std::set<const void*> uses = {loaded};
  for (size_t i = 0; i < values.size(); i++) {
    const char kind = kernel->signature[i];
    memcpy(&values[i], arguments[i], kind == 'p' ? sizeof(void*) : kind - '0');
    if (kind == 'p' && values[i] != 0) uses.insert(owner((void*)values[i], 0, stream->device));
  }
  const auto run = [=] { kernel->run(blocks, threads, values); };
  return submit(stream, loaded->device, {run, uses}), SUCCESS;
}

int hipStreamBeginCapture(Stream* stream, unsigned) {
  forbid_capture(__func__);
  MAY_FAIL;
  return stream->capturing = true, stream->spoiled = false, stream->captured.clear(), SUCCESS;
}

int hipStreamEndCapture(Stream* stream, Graph** out) {
  if (!stream->capturing) violation("hipStreamEndCapture without a capture");
  stream->capturing = false;
  MAY_FAIL;
  if (stream->spoiled) return *out = nullptr, CAPTURE_INVALIDATED;
  return created(out, new Graph{stream->device, stream->captured}, "a graph");
}

int hipGraphInstantiateWithFlags(Graph** out, Graph* graph, unsigned long long) {
  require_live(graph, __func__);
  MAY_FAIL;
  return created(out, new Graph(*graph), "an executable graph");
}

int hipGraphLaunch(Graph* executable, Stream* stream) {
  forbid_capture(__func__), require_live(executable, __func__);
  MAY_FAIL;
  for (Work node : executable->nodes) {
    for (const void* used : node.uses) require_live(used, "a graph");
    node.uses.insert(executable);
    submit(stream, executable->device, node);
  }
  return SUCCESS;
}

// Handles are never deleted, so that a stale one is never mistaken for a new one.
int hipGraphDestroy(Graph* graph) { return retire(graph, __func__), injected(__func__); }
int hipGraphExecDestroy(Graph* executable) { return retire(executable, __func__), injected(__func__); }
}
