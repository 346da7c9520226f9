// The stand-in for hiprtc and NVRTC. A "code object" is a host library from g++, after its size.
#include "compiler.h"

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>

namespace {

struct Program { std::string source, log, code; };

constexpr int ERROR_COMPILATION = 6;
// An access past an array traps, and so do one off its alignment and a shift past a word. A GPU's
// compiler may drop them, or let them through unseen.
constexpr const char* BUILD =
    "g++ -std=c++17 -O1 -w -shared -fPIC -fvisibility=hidden -nostdlib -fno-exceptions -fno-strict-aliasing "
    "-fno-gnu-unique -fsanitize=bounds-strict,object-size,alignment,shift-exponent "
    "-fsanitize-undefined-trap-on-error -pipe -x c++-cpp-output - -lgcc -o kernel.so";

std::string read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// The name after the last `KERNEL(threads)`.
std::string kernel_name(const std::string& source) {
  const size_t start = source.find(')', source.rfind("\nKERNEL(")) + 2;
  return source.substr(start, source.find('(', start) - start);
}

int give_size(const std::string& text, size_t* size) { return *size = text.size(), 0; }
int give(const std::string& text, char* out) { return memcpy(out, text.data(), text.size()), 0; }

}  // namespace

extern "C" {

int hiprtcVersion(int* major, int* minor) { return *major = 0, *minor = STAMP, 0; }

int hiprtcCreateProgram(Program** program, const char* source, const char*, int, const char**,
                        const char**) {
  return *program = new Program{source, "", ""}, 0;
}

int hiprtcCompileProgram(Program* program, int count, const char** options) {
  const Translation host = translation(program->source, {options, options + count});
  char name[] = "/tmp/hip-sim-XXXXXX";
  if (!mkdtemp(name)) return ERROR_COMPILATION;
  const std::string folder = name;
  std::ofstream(folder + "/kernel.cpp") << host.source << "\nEXPORT_MODULE(" << kernel_name(host.source) << ", \""
                                        << host.architecture << "\")\n";
  const std::string command = "cd " + folder + " && exec 2>log && g++ -std=c++17 -w -E " + host.flags +
                              " kernel.cpp -o whole && " + host.filter + " <whole >host && " + BUILD + " <host";
  const bool built = system(command.c_str()) == 0;
  const std::string library = read(folder + "/kernel.so");
  const uint64_t size = library.size();
  program->log = read(folder + "/log");
  if (built) program->code = std::string((const char*)&size, sizeof size) + library;
  std::filesystem::remove_all(folder);
  return built ? 0 : ERROR_COMPILATION;
}

int hiprtcGetProgramLogSize(Program* program, size_t* size) { return give_size(program->log, size); }
int hiprtcGetProgramLog(Program* program, char* out) { return give(program->log, out); }
int hiprtcGetCodeSize(Program* program, size_t* size) { return give_size(program->code, size); }
int hiprtcGetCode(Program* program, char* out) { return give(program->code, out); }
int hiprtcDestroyProgram(Program** program) { return delete *program, 0; }
}
