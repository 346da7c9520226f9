// hiprtc and the code object manager. A "code object" is a host library from g++, after its size.
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

namespace {

struct Program { std::string source, log, code; };

constexpr int ERROR_COMPILATION = 6;
constexpr const char* ISAS[] = {"amdgcn-amd-amdhsa--gfx1100", "amdgcn-amd-amdhsa--gfx1200"};

std::string read(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

// The name after the last `KERNEL(threads)`.
std::string kernel_name(const std::string& source) {
  const size_t start = source.find(") ", source.rfind("\nKERNEL(")) + 2;
  return source.substr(start, source.find('(', start) - start);
}

int give_size(const std::string& text, size_t* size) { return *size = text.size(), 0; }
int give(const std::string& text, char* out) { return memcpy(out, text.data(), text.size()), 0; }

}  // namespace

extern "C" {

int amd_comgr_get_isa_count(size_t* count) { return *count = std::size(ISAS), 0; }
int amd_comgr_get_isa_name(size_t index, const char** name) { return *name = ISAS[index], 0; }
int hiprtcVersion(int* major, int* minor) { return *major = 0, *minor = STAMP, 0; }

int hiprtcCreateProgram(Program** program, const char* source, const char*, int, const char**,
                        const char**) {
  const std::string shared = "__attribute__((shared))";
  std::string text = source;
  text.replace(text.find(shared), shared.size(), "__attribute__((section(\"lds\")))");
  return *program = new Program{text, "", ""}, 0;
}

int hiprtcCompileProgram(Program* program, int count, const char** options) {
  const std::string prefix = "--offload-arch=";
  std::string architecture;
  for (int i = 0; i < count; i++)
    if (strncmp(options[i], prefix.c_str(), prefix.size()) == 0) architecture = options[i] + prefix.size();

  char folder[] = "/tmp/hip-sim-XXXXXX";
  if (!mkdtemp(folder)) return ERROR_COMPILATION;
  const std::string base = std::string(folder) + "/kernel";
  std::ofstream(base + ".cpp") << "#define __AMDGCN__\n#define __GFX" << architecture.substr(3, 2)
                               << "__\n#include \"" DEVICE_HEADER "\"\n#line 1\n" << program->source
                               << "\nEXPORT_MODULE(" << kernel_name(program->source) << ", \""
                               << architecture << "\")\n";
  // An access past an array traps, and so does a shift past a word. A GPU's compiler may drop either, or let it through unseen.
  const std::string command = "g++ -std=c++17 -O1 -w -shared -fPIC -fvisibility=hidden -nostdlib "
                              "-fsanitize=bounds-strict,object-size,shift-exponent -fsanitize-undefined-trap-on-error "
                              "-fno-exceptions -fno-strict-aliasing -fno-gnu-unique " + base + ".cpp -lgcc -o " +
                              base + ".so >" + base + ".log 2>&1";
  const bool built = system(command.c_str()) == 0;
  const std::string library = read(base + ".so");
  const uint64_t size = library.size();
  program->log = read(base + ".log");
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
