// What the simulator needs for AMD's kernels: its devices, their branch of the source, and WMMA.
#include <cstring>

#include "compiler.h"
#include "fibers.h"
#include "simulator.h"

const std::vector<std::string> ARCHITECTURES = {"gfx1100", "gfx1200"};

extern "C" {

int amd_comgr_get_isa_count(size_t* count) { return *count = ARCHITECTURES.size(), 0; }

int amd_comgr_get_isa_name(size_t index, const char** name) {
  static std::string text;
  text = "amdgcn-amd-amdhsa--" + ARCHITECTURES[index];
  return *name = text.c_str(), 0;
}
}

Translation translation(std::string source, const std::vector<std::string>& options) {
  const std::string shared = "__attribute__((shared))";
  source.replace(source.find(shared), shared.size(), "__attribute__((section(\"lds\")))");
  const std::string architecture = value_of(options, "--offload-arch=");
  const std::string flags = "-D__AMDGCN__ -D__GFX" + architecture.substr(3, 2) + "__";
  return {architecture, source, flags + " -include '" SOURCE_FOLDER "/device.h'", "cat"};
}

void end_block() {}

namespace simulator {

void add_wmma(int generation, const short* a, const short* b, float* accumulator) {
  struct Operands { int generation; const short *a, *b; float* accumulator; } own = {generation, a, b, accumulator};
  meet([](const Lanes& lanes) {
    const auto of = [&](int lane) { return (Operands*)lanes[lane]; };
    const int generation = of(0)->generation;
    Registers a, b, d;
    for (int lane = 0; lane < 32; lane++) {
      for (int word = 0; word < (generation == 12 ? 4 : 8); word++)
        memcpy(&a[word][lane], of(lane)->a + 2 * word, 4), memcpy(&b[word][lane], of(lane)->b + 2 * word, 4);
      for (int word = 0; word < 8; word++) memcpy(&d[word][lane], of(lane)->accumulator + word, 4);
    }
    wmma(generation, a, b, d);
    for (int lane = 0; lane < 32; lane++)
      for (int word = 0; word < 8; word++) memcpy(of(lane)->accumulator + word, &d[word][lane], 4);
    return true;
  }, &own);
}

}  // namespace simulator
