#include "counts.h"

#include <algorithm>
#include <fstream>
#include <sstream>

#include "code_object.h"

namespace {

const char* const PATH = getenv("PROOFMARK_SIM_COUNTS");

}  // namespace

bool is_counting() { return PATH; }

std::string Counts::fields(double scale) const {
  // Blocks may share what they load, so no allocation counts for more than the stretch that was touched.
  double loaded = 0, largest = 0;
  for (const auto& [start, own] : lines) {
    const auto [first, last] = std::minmax_element(own.begin(), own.end());
    const double bytes = LINE_BYTES * std::min(own.size() * scale, double(*last - *first + 1));
    loaded += bytes;
    largest = std::max(largest, bytes);
  }
  std::ostringstream text;
  text << "\"instructions\": " << u64(instructions * scale) << ", \"vector\": " << u64(vector_instructions * scale)
       << ", \"wmma\": " << u64(matrix_instructions * scale) << ", \"bytes\": " << u64(loaded)
       << ", \"largest_bytes\": " << u64(largest) << ", \"trips\": " << trips;
  return text.str();
}

void log_launch(const CodeObject& kernel, unsigned blocks, unsigned threads, const std::vector<u64>& words,
                const std::string& fields) {
  static std::ofstream file(PATH, std::ios::app);
  file << "{\"kernel\": \"" << kernel.name << "\", \"blocks\": " << blocks << ", \"threads\": " << threads
       << ", \"registers\": " << kernel.vector_registers << ", \"shared_bytes\": " << kernel.shared_bytes
       << ", \"words\": [";
  for (size_t at = 0; at < words.size(); at++) file << (at ? ", " : "") << words[at];
  if (!(file << "], " << fields << "}" << std::endl)) violation(std::string("cannot write to ") + PATH);
}
