// Reads the text of LLVM's disassembler.
#include "instruction.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <sstream>

#include "../simulator.h"

namespace {

// They say how caches are used, and the interpreter has none.
const std::vector<std::string> CACHE_HINTS = {"glc", "slc", "dlc", "th", "scope"};
// Their operands are for the hardware's scheduling alone.
const std::vector<std::string> HINTS = {
    "s_nop", "s_clause", "s_delay_alu", "s_sendmsg", "s_set_inst_prefetch_distance", "s_waitcnt_depctr",
    "s_wait_alu", "s_wait_bvhcnt", "s_wait_samplecnt", "s_wait_expcnt", "s_waitcnt_vscnt", "s_wait_storecnt",
    "s_setprio", "v_nop", "buffer_gl0_inv", "buffer_gl1_inv", "global_inv", "global_wb", "s_barrier_wait"};
// RDNA 4's names and the dual forms, in RDNA 3's words.
const std::pair<std::string, std::string> RESPELLINGS[] = {
    {"_e32", ""}, {"_e64", ""}, {"v_dual_", "v_"}, {"_num_", "_"}, {"s_add_co_ci_", "s_addc_"},
    {"s_sub_co_ci_", "s_subb_"}, {"s_add_co_", "s_add_"}, {"s_addk_co_", "s_addk_"}, {"s_sub_co_", "s_sub_"},
    {"v_mad_co_", "v_mad_"}};
const std::map<std::string, u16> NAMED_REGISTERS = {
    {"vcc_lo", VCC}, {"vcc_hi", VCC + 1}, {"null", NULL_REGISTER}, {"m0", M0}, {"exec_lo", EXEC}};

bool lists(const std::vector<std::string>& names, const std::string& name) {
  return std::find(names.begin(), names.end(), name) != names.end();
}

const Opcodes& opcodes() {
  static const Opcodes all = [] {
    Opcodes all;
    add_scalar_opcodes(all);
    add_vector_opcodes(all);
    add_memory_opcodes(all);
    for (const std::string& hint : HINTS) all[hint] = {[](Wave&, const Instruction&) {}};
    return all;
  }();
  return all;
}

bool parse_registers(const std::string& word, Operand& operand) {
  const std::pair<std::string, u16> files[] = {{"s", 0}, {"ttmp", TTMP}, {"v", VECTOR}};
  for (const auto& [prefix, base] : files) {
    if (!word.starts_with(prefix)) continue;
    const char* rest = word.c_str() + prefix.size();
    unsigned first, last;
    int end = 0;
    if (sscanf(rest, "[%u:%u]%n", &first, &last, &end) != 2 && sscanf(rest, "%u%n", &first, &end) == 1) last = first;
    if (end == 0 || rest[end]) return false;
    operand.first = base + first;
    operand.count = last - first + 1;
    return true;
  }
  return false;
}

bool parse_operand(std::string word, Operand& operand) {
  if (word.starts_with("neg(")) word = word.substr(4, word.size() - 5), operand.negated = true;
  else if (word[0] == '-' && !isdigit(word[1])) word.erase(0, 1), operand.negated = true;
  if (word[0] == '|') word = word.substr(1, word.size() - 2), operand.absolute = true;
  if (NAMED_REGISTERS.count(word)) {
    operand.first = NAMED_REGISTERS.at(word);
    operand.count = 1;
    return true;
  }
  if (word == "off" || parse_registers(word, operand)) return true;
  char* end;
  if (word.find('.') != std::string::npos) operand.constant = std::bit_cast<u32>(strtof(word.c_str(), &end));
  else operand.constant = strtoll(word.c_str(), &end, 0);
  return *end == 0;
}

// Such as `clamp`, `offset:16`, `vmcnt(3)` and `op_sel:[1,0]`.
std::pair<std::string, int> parse_modifier(const std::string& word) {
  const size_t end = word.find_first_of(":(");
  if (end == std::string::npos) return {word, 1};
  if (word[end + 1] != '[') return {word.substr(0, end), strtol(word.c_str() + end + 1, nullptr, 0)};
  int bits = 0;
  for (size_t at = end + 2; at < word.size(); at += 2) bits |= (word[at] == '1') << (at - end - 2) / 2;
  return {word.substr(0, end), bits};
}

}  // namespace

const Instruction* parse_instruction(const std::string& text, u32 bytes) {
  const auto unknown = [&](const char* what) {
    violation(std::string("the interpreter does not know the ") + what + " of `" + text + "`");
  };
  const size_t split = text.find(" :: ");
  std::istringstream words(text.substr(0, split));
  std::string mnemonic;
  words >> mnemonic;
  for (const auto& [from, to] : RESPELLINGS)
    if (const size_t at = mnemonic.find(from); at != std::string::npos) mnemonic.replace(at, from.size(), to);
  if (!opcodes().count(mnemonic)) unknown("opcode");

  Instruction* instruction = new Instruction;
  instruction->opcode = &opcodes().at(mnemonic);
  instruction->bytes = bytes;
  instruction->text = text;
  instruction->is_vector = mnemonic.starts_with("v_");
  instruction->is_matrix = mnemonic.starts_with("v_wmma");
  if (split != std::string::npos) instruction->twin = parse_instruction(text.substr(split + 4), bytes);
  for (std::string word; !lists(HINTS, mnemonic) && words >> word;) {
    if (word.back() == ',') word.pop_back();
    if (Operand operand; parse_operand(word, operand)) {
      instruction->operands.push_back(operand);
      continue;
    }
    const auto [name, value] = parse_modifier(word);
    if (!lists(instruction->opcode->modifiers, name) && !lists(CACHE_HINTS, name)) unknown("operands");
    instruction->modifiers[name] = value;
  }
  instruction->offset = instruction->modifier("offset");
  instruction->offset0 = instruction->modifier("offset0");
  instruction->offset1 = instruction->modifier("offset1");
  return instruction;
}
