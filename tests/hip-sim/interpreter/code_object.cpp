// The layouts are those of LLVM's guide to its AMDGPU back end.
#include "code_object.h"

#include <dlfcn.h>
#include <elf.h>

#include <algorithm>
#include <cstring>

namespace {

struct Descriptor {
  u32 shared_bytes, scratch_bytes, argument_bytes, reserved[8];
  u32 resources3, resources1, resources2;
  u16 properties;
};
// Waves of 32 lanes, which are given the address of the arguments and no other user register.
constexpr u16 PROPERTIES = 1 << 10 | 1 << 3;
// Round to nearest even, and keep subnormals.
constexpr u32 FLOAT_MODE = 0xf0;

// The engine has loaded comgr by now, as a part of its compiler.
template <class Function>
Function* comgr(const char* name) {
  for (const char* library : {"libamd_comgr.so.3", "libamd_comgr.so.2"})
    if (void* handle = dlopen(library, RTLD_NOW | RTLD_NOLOAD)) return (Function*)dlsym(handle, name);
  violation("the interpreter needs the real hiprtc, whose comgr is its decoder");
}

struct Disassembly { const std::string& code; std::string text; };

u64 read_code(u64 from, char* to, u64 size, Disassembly* job) { return job->code.copy(to, size, from); }
void keep_text(const char* text, Disassembly* job) { job->text = text + strspn(text, " \t"); }
void ignore_address(u64, Disassembly*) {}

// Finds a key of the MessagePack note from `at` on, and leaves `at` on its value.
bool seek(const std::string& note, const std::string& key, size_t& at) {
  at = note.find(char(0xa0 | key.size()) + key, at);
  return at != std::string::npos && (at += 1 + key.size());
}

u32 number_at(const std::string& note, size_t at) {
  const auto byte = [&](int index) { return u32((unsigned char)note[at + index]); };
  return byte(0) < 0x80 ? byte(0) : byte(0) == 0xcc ? byte(1) : byte(1) << 8 | byte(2);
}

std::string text_at(const std::string& note, size_t at) {
  return note[at] == char(0xd9) ? note.substr(at + 2, note[at + 1]) : note.substr(at + 1, note[at] & 31);
}

}  // namespace

CodeObject::CodeObject(const char* elf) {
  if (memcmp(elf, ELFMAG, SELFMAG) != 0) violation("the interpreter was given no code object");
  const Elf64_Ehdr* header = (const Elf64_Ehdr*)elf;
  const Elf64_Shdr* sections = (const Elf64_Shdr*)(elf + header->e_shoff);
  const char* descriptor = nullptr;
  for (const Elf64_Shdr* section = sections; section < sections + header->e_shnum; section++) {
    if (section->sh_type == SHT_NOTE) read_metadata({elf + section->sh_offset, section->sh_size});
    if (section->sh_type != SHT_DYNSYM) continue;
    for (size_t index = 1; index < section->sh_size / sizeof(Elf64_Sym); index++) {
      const Elf64_Sym& symbol = ((const Elf64_Sym*)(elf + section->sh_offset))[index];
      const std::string symbol_name = elf + sections[section->sh_link].sh_offset + symbol.st_name;
      const Elf64_Shdr& home = sections[symbol.st_shndx];
      const char* start = elf + home.sh_offset + symbol.st_value - home.sh_addr;
      if (symbol_name.ends_with(".kd")) descriptor = start;
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC) name = symbol_name, code.assign(start, symbol.st_size);
    }
  }
  if (!descriptor || architecture.empty()) violation("a code object has no kernel");
  generation = stoi(architecture.substr(3, 2));
  read_descriptor(descriptor);
  decoded.resize(code.size() / 4);
}

void CodeObject::read_descriptor(const char* bytes) {
  Descriptor descriptor;
  memcpy(&descriptor, bytes, sizeof descriptor);
  if (descriptor.properties != PROPERTIES || (descriptor.resources1 >> 12 & 0xff) != FLOAT_MODE)
    violation(name + " asks for a start that the interpreter does not give");
  shared_bytes = descriptor.shared_bytes;
  scratch_bytes = descriptor.scratch_bytes;
  argument_bytes = descriptor.argument_bytes;
  vector_registers = ((descriptor.resources1 & 63) + 1) * 8;
  block_register = generation == 12 ? TTMP + 9 : descriptor.resources2 >> 1 & 31;
}

// An argument's keys come in the order of the alphabet.
void CodeObject::read_metadata(const std::string& note) {
  size_t at = 0;
  if (!seek(note, "amdhsa.target", at)) return;
  const std::string target = text_at(note, at);
  architecture = target.substr(target.find("gfx"));
  for (at = 0; seek(note, ".offset", at);) {
    const u32 offset = number_at(note, at);
    seek(note, ".size", at);
    const u32 size = number_at(note, at);
    seek(note, ".value_kind", at);
    const std::string kind = text_at(note, at);
    if (kind.starts_with("hidden_")) continue;
    signature += kind == "global_buffer" ? 'p' : '0' + size;
    argument_offsets.push_back(offset);
  }
}

std::string CodeObject::disassemble(u32 address, u64& bytes) const {
  using Create = int(const char*, decltype(read_code), decltype(keep_text), decltype(ignore_address), u64*);
  static const auto create = comgr<Create>("amd_comgr_create_disassembly_info");
  static const auto step = comgr<int(u64, u64, Disassembly*, u64*)>("amd_comgr_disassemble_instruction");
  static std::map<std::string, u64> disassemblers;
  u64& disassembler = disassemblers[architecture];
  if (!disassembler)
    create(("amdgcn-amd-amdhsa--" + architecture).c_str(), read_code, keep_text, ignore_address, &disassembler);
  Disassembly job = {code, ""};
  if (address >= code.size() || step(disassembler, address, &job, &bytes) != 0)
    violation(name + " has no instruction at " + std::to_string(address));
  return job.text;
}

const Instruction& CodeObject::decode(u32 address) {
  u64 bytes;
  const std::string text = disassemble(address, bytes);
  const Instruction* instruction = parse_instruction(text, bytes);
  for (const Instruction* half = instruction; half; half = half->twin)
    for (const Operand& operand : half->operands)
      if (operand.first + operand.count > int(VECTOR + vector_registers))
        violation(name + " uses more registers than it asks for, in `" + text + "`");
  return *(decoded[address / 4] = instruction);
}

bool CodeObject::has_atomics() {
  for (u64 address = 0, bytes; address < code.size(); address += bytes)
    if (disassemble(address, bytes).starts_with("global_atomic")) return true;
  return false;
}
