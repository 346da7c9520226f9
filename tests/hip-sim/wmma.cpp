// V_WMMA_F32_16X16X16_BF16 in wave32: D = A x B + C.
//
// The layouts are those that AMD's Matrix Instruction Calculator gives for RDNA 3 and RDNA 4
// (github.com/ROCm/amd_matrix_instruction_calculator). They owe nothing to the engine's kernels.
// The RDNA 3 table follows the calculator's source; the RDNA 4 one, published copies of its output.
#include <cstring>

#include "dot.h"
#include "simulator.h"

namespace {

struct Layout {
  // A[i][k] is in lane `i + operand_lane[k]`, and B[k][j] in lane `j + operand_lane[k]`, as 16-bit
  // element `operand_element[k]` of the lane's registers.
  int operand_lane[16], operand_element[16];
  // Lanes 16 to 31 must repeat the operands of lanes 0 to 15.
  bool repeated;
  // D[i][j] is in lane `j + result_lane[i]`, in register `result_register[i]`.
  int result_lane[16], result_register[16];
};

constexpr Layout GFX11 = {
    {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0},
    {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
    true,
    {0, 16, 0, 16, 0, 16, 0, 16, 0, 16, 0, 16, 0, 16, 0, 16},
    {0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7},
};

constexpr Layout GFX12 = {
    {0, 0, 0, 0, 16, 16, 16, 16, 0, 0, 0, 0, 16, 16, 16, 16},
    {0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 7, 4, 5, 6, 7},
    false,
    {0, 0, 0, 0, 0, 0, 0, 0, 16, 16, 16, 16, 16, 16, 16, 16},
    {0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7},
};

// Leaves `matrix[k][outer]`.
void gather(const Layout& layout, const Registers& registers, uint16_t matrix[16][16]) {
  for (int k = 0; k < 16; k++) {
    const int element = layout.operand_element[k];
    const uint32_t* lanes = registers[element / 2] + layout.operand_lane[k];
    if (layout.repeated && memcmp(lanes, lanes + 16, 16 * sizeof *lanes) != 0)
      violation("the two halves of a wave gave WMMA different operands");
    for (int outer = 0; outer < 16; outer++) matrix[k][outer] = lanes[outer] >> element % 2 * 16;
  }
}

}  // namespace

void wmma(int generation, const Registers& a, const Registers& b, Registers& d) {
  const Layout& layout = generation == 12 ? GFX12 : GFX11;
  uint16_t left[16][16], right[16][16];
  float sums[16][16];
  gather(layout, a, left);
  gather(layout, b, right);
  const auto result = [&](int i) { return d[layout.result_register[i]] + layout.result_lane[i]; };
  for (int i = 0; i < 16; i++) memcpy(sums[i], result(i), sizeof sums[i]);
  add_products(generation, left, right, 16, sums);
  for (int i = 0; i < 16; i++) memcpy(result(i), sums[i], sizeof sums[i]);
}
