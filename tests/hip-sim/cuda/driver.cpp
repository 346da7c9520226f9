// NVIDIA's devices, their branch of the source, and the calls that `aliases.ld` cannot give.
#include <cstdio>
#include <cstdlib>

#include "../compiler.h"
#include "../simulator.h"

const std::vector<std::string> ARCHITECTURES = {"sm_90", "sm_80"};

Translation translation(std::string source, const std::vector<std::string>& options) {
  const std::string version = value_of(options, "--gpu-architecture=sm_").substr(0, 2);
  std::string flags = "-D__CUDA_ARCH__=" + version + "0 -include '" SOURCE_FOLDER "/cuda/device.h'";
  for (const std::string& option : options)
    if (option.starts_with("-D")) flags += " " + option;
  return {"sm_" + version, source, flags, "python3 -S '" SOURCE_FOLDER "/cuda/ptx.py'"};
}

namespace {

enum Error { SUCCESS = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101 };
enum Attribute { MULTIPROCESSOR_COUNT = 16, INTEGRATED = 18, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
// So few that a small model's products give each processor several blocks of outputs, as a large one's do on a real card.
constexpr int PROCESSORS = 6;

// `CUlaunchConfig`, without its attributes.
struct Config { unsigned grid[3], block[3], shared_bytes; void* stream; };

}  // namespace

extern "C" {

const char* hipGetErrorName(int error);
int hipSetDevice(int device);
int hipModuleLaunchKernel(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**);

int cuGetErrorName(int error, const char** name) { return *name = hipGetErrorName(error), SUCCESS; }

int cuDeviceGet(int* device, int ordinal) {
  return *device = ordinal, unsigned(ordinal) < ARCHITECTURES.size() ? SUCCESS : INVALID_DEVICE;
}

// A context is its device's number, plus one.
int cuDevicePrimaryCtxRetain(intptr_t* context, int device) { return *context = device + 1, SUCCESS; }
int cuCtxSetCurrent(intptr_t context) { return hipSetDevice(context - 1); }
int cuCtxSetLimit(int, size_t) { return SUCCESS; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "%s device %d", EXECUTOR, device), SUCCESS; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case MULTIPROCESSOR_COUNT: return *value = PROCESSORS, SUCCESS;
    case INTEGRATED: return *value = getenv("PROOFMARK_SIM_APU") != nullptr, SUCCESS;
    case CAPABILITY_MAJOR: return *value = ARCHITECTURES.at(device)[3] - '0', SUCCESS;
    case CAPABILITY_MINOR: return *value = ARCHITECTURES.at(device)[4] - '0', SUCCESS;
    default: return INVALID_VALUE;
  }
}

// The kernel may start before the one ahead of it ends, and here never does.
int cuLaunchKernelEx(const Config* config, void* function, void** arguments, void** extra) {
  const auto& [grid, block, shared_bytes, stream] = *config;
  return hipModuleLaunchKernel(function, grid[0], grid[1], grid[2], block[0], block[1], block[2], shared_bytes,
                               stream, arguments, extra);
}
}
