// The arithmetic of RDNA's matrix unit, which is not IEEE's.
#pragma once

#include <cstdint>

// Adds `left[k][i]` times `right[k][j]` to `sums[i][j]`, for each `k` below `depth`. The factors are BF16.
void add_products(int generation, const uint16_t left[16][16], const uint16_t right[16][16], int depth,
                  float sums[16][16]);
