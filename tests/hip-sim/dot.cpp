// Both generations put the terms of a step on one grid of integers, add them, and round the total to
// nearest even. The grid's unit is 2^-26 of the accumulator's leading bit, or 2^-24 of 2 to the sum of
// a product's exponents, whichever is largest. AMD found the rules by measuring a gfx1100 and a gfx1201,
// and states them in its emulator, rocjitsu.
//
// Subnormals count as zero here, as on RDNA 3. RDNA 4 keeps them.
#include "dot.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace {

// So low that a zero term sets no grid.
constexpr int NO_EXPONENT = -1000;

// It is `magnitude` times 2 to the `grid`. `sign` is 0 or -1.
struct Term { int magnitude, grid, sign; };

struct Factors {
  int magnitudes[16][16], exponents[16][16], signs[16][16];
  bool are_finite = true;

  explicit Factors(const uint16_t bits[16][16]) {
    int highest = 0;
    for (int k = 0; k < 16; k++)
      for (int i = 0; i < 16; i++) {
        const int field = bits[k][i] >> 7 & 0xff;
        magnitudes[k][i] = field ? 0x80 | (bits[k][i] & 0x7f) : 0;
        exponents[k][i] = field ? field - 127 : NO_EXPONENT;
        signs[k][i] = -(bits[k][i] >> 15);
        highest = std::max(highest, field);
      }
    are_finite = highest < 0xff;
  }
};

inline Term product(const Factors& a, const Factors& b, int k, int i, int j) {
  return {a.magnitudes[k][i] * b.magnitudes[k][j] << 10, a.exponents[k][i] + b.exponents[k][j] - 24,
          a.signs[k][i] ^ b.signs[k][j]};
}

inline Term accumulator(float value) {
  const int bits = std::bit_cast<int>(value), field = bits >> 23 & 0xff;
  return {field ? (0x800000 | (bits & 0x7fffff)) << 3 : 0, field ? field - 127 - 26 : NO_EXPONENT, bits >> 31};
}

inline int larger(int a, int b) { return a > b ? a : b; }
inline int shifted(int units, int from, int to) { return units >> (to - from < 31 ? to - from : 31); }
inline int truncated(Term term, int grid) { return shifted(term.magnitude, term.grid, grid); }
inline int floored(Term term, int grid) { return shifted((term.magnitude ^ term.sign) - term.sign, term.grid, grid); }

inline float rounded(int units, int grid) {
  const int bits = std::bit_cast<int>(float(units)), field = (bits >> 23 & 0xff) + grid;
  const int finite = field < 0xff ? (bits & 0x7fffff) | field << 23 : 0x7f800000;
  return std::bit_cast<float>(((bits & int(0x80000000)) | finite) & -((units != 0) & (field > 0)));
}

// Two products a step. Magnitudes are truncated, and a term whose sign differs from the accumulator's
// adds its ones' complement, even if it is zero.
inline float rdna3_step(float sum, Term p, Term q) {
  const Term c = accumulator(sum);
  const int grid = larger(c.grid, larger(p.grid, q.grid));
  const int total = truncated(c, grid) + (truncated(p, grid) ^ p.sign ^ c.sign) + (truncated(q, grid) ^ q.sign ^ c.sign);
  const bool is_empty = (c.magnitude | p.magnitude | q.magnitude) == 0;
  return rounded(((total ^ c.sign) - c.sign) & -!is_empty, grid);
}

// Four products a step, first added in pairs. Terms are rounded down, so a zero adds nothing.
inline float rdna4_step(float sum, Term p, Term q, Term r, Term s) {
  const Term c = accumulator(sum);
  const int first = larger(p.grid, q.grid), second = larger(r.grid, s.grid);
  const int grid = larger(c.grid, larger(first, second));
  const int pairs = shifted(floored(p, first) + floored(q, first), first, grid) +
                    shifted(floored(r, second) + floored(s, second), second, grid);
  return rounded(pairs + (floored(c, grid) & -(truncated(c, grid) != 0)), grid);
}

float widened(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

}  // namespace

void add_products(int generation, const uint16_t left[16][16], const uint16_t right[16][16], int depth,
                  float sums[16][16]) {
  const Factors a(left), b(right);
  // Infinities and NaNs spread as in IEEE's arithmetic.
  float plain[16][16], own[16][16];
  std::copy_n(sums[0], 256, plain[0]);
  std::copy_n(sums[0], 256, own[0]);
  for (int k = 0; k < depth && !(a.are_finite && b.are_finite); k++)
    for (int i = 0; i < 16; i++)
      for (int j = 0; j < 16; j++) plain[i][j] += widened(left[k][i]) * widened(right[k][j]);

  for (int k = 0; k < depth; k += generation == 12 ? 4 : 2)
    for (int i = 0; i < 16; i++) {
      const auto term = [&](int step, int j) { return product(a, b, k + step, i, j); };
      if (generation == 12)
#pragma GCC unroll 1
        for (int j = 0; j < 16; j++) own[i][j] = rdna4_step(own[i][j], term(0, j), term(1, j), term(2, j), term(3, j));
      else
#pragma GCC unroll 1
        for (int j = 0; j < 16; j++) own[i][j] = rdna3_step(own[i][j], term(0, j), term(1, j));
    }
  for (int i = 0; i < 16; i++)
    for (int j = 0; j < 16; j++) sums[i][j] = std::isfinite(plain[i][j]) ? own[i][j] : plain[i][j];
}
