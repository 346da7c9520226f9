// The matrix unit, with the fragments and descriptors of NVIDIA's PTX manual.
//
// Sixteen products are summed in FP64, and rounded once. So their order does not matter, as on a real
// card, whose last bit may differ.
#include <bit>
#include <cstring>
#include <vector>

#include "shared.h"

using ptx::List;
using ptx::u32;
using ptx::u64;

namespace {

// Eight columns of a product. Lane `l` holds rows `l / 4` and `l / 4 + 8` of A, column `l / 4` of B, and
// columns `l % 4 * 2` and the next of the same rows of the sums.
struct Left { double of[16][16]; };
struct Right { double of[16][8]; };

double widen(u32 word, int half) { return std::bit_cast<float>(word >> 16 * half << 16); }

void put_left(Left& left, int lane, const List<4>& words) {
  for (int word = 0; word < 4; word++)
    for (int half = 0; half < 2; half++)
      left.of[lane / 4 + word % 2 * 8][lane % 4 * 2 + word / 2 * 8 + half] = widen(*words.of[word], half);
}

// Calls `take(lane, word, sum)` for each of the 128 sums.
void multiply(const Left& left, const Right& right, auto take) {
  for (int row = 0; row < 16; row++) {
    double sums[8] = {};
    for (int k = 0; k < 16; k++)
      for (int column = 0; column < 8; column++) sums[column] += left.of[row][k] * right.of[k][column];
    for (int column = 0; column < 8; column++) take(row % 8 * 4 + column / 2, row / 8 * 2 + column % 2, sums[column]);
  }
}

u32 added(u32 word, double sum) { return std::bit_cast<u32>(float(std::bit_cast<float>(word) + sum)); }

// Calls `take(k, value)` for the 16 values of one row of the tiles that a descriptor names.
void read_row(u64 descriptor, unsigned row, auto take) {
  constexpr u64 SWIZZLE_OF_64_BYTES = 2, START = 0x3fff, LEADING = START << 16, STRIDE = START << 32;
  if ((descriptor & ~(START | LEADING | STRIDE)) != SWIZZLE_OF_64_BYTES << 62)
    kernel_violation("a descriptor is not of tiles that are swizzled in rows of 64 bytes");
  for (int part = 0; part < 2; part++) {
    const u32 address = (descriptor & START) * 16 + row / 8 * (descriptor >> 32 & START) * 16 + row % 8 * 64 + part * 16;
    u32 words[4];
    memcpy(words, shared_place(address ^ (address >> 3 & 0x30), sizeof words), sizeof words);
    for (int i = 0; i < 8; i++) take(part * 8 + i, widen(words[i / 2], i % 2));
  }
}

// One wave's 16 rows of a group product.
struct StartedProduct {
  ptx::GroupProduct operands;
  unsigned first_row;
  // By lane, and then by register.
  std::vector<u32*> sums;
  Left left;

  void finish() {
    for (unsigned row = 0; row < 16 && !operands.own; row++)
      read_row(operands.left, first_row + row, [&](int k, double value) { left.of[row][k] = value; });
    for (unsigned first = 0; first < operands.columns; first += 8) {
      Right right;
      for (unsigned column = 0; column < 8; column++)
        read_row(operands.right, first + column, [&](int k, double value) { right.of[k][column] = value; });
      multiply(left, right, [&](int lane, int word, double sum) {
        u32& target = *sums[(lane * operands.columns + first) / 2 + word];
        target = added(operands.adds ? target : 0, sum);
      });
    }
  }
};

InFlight<StartedProduct> products[MOST_THREADS / 32];
InFlight<StartedProduct>& own_products() { return products[simulator::thread / 32]; }

}  // namespace

bool has_group_products_in_flight() {
  return !std::ranges::all_of(products, &InFlight<StartedProduct>::is_empty);
}

void ptx::ldmatrix_sync_aligned_m8n8_x4_shared_b16(List<4> words, u32 row) {
  struct Load { List<4> words; const u32* row; } own = {words, (const u32*)shared_place(row, 16)};
  meet([](const Lanes& lanes) {
    const auto of = [&](int lane) { return (Load*)lanes[lane]; };
    for (int lane = 0; lane < 32; lane++)
      for (int word = 0; word < 4; word++) *of(lane)->words.of[word] = of(word * 8 + lane / 4)->row[lane % 4];
    return true;
  }, &own);
}

void ptx::mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(List<4> d, List<4> a, List<2> b, List<4> c) {
  struct Operands { const List<4> &d, &a; const List<2>& b; const List<4>& c; } own = {d, a, b, c};
  meet([](const Lanes& lanes) {
    const auto of = [&](int lane) { return (Operands*)lanes[lane]; };
    Left left;
    Right right;
    for (int lane = 0; lane < 32; lane++) {
      put_left(left, lane, of(lane)->a);
      for (int i = 0; i < 4; i++) right.of[lane % 4 * 2 + i / 2 * 8 + i % 2][lane / 4] = widen(*of(lane)->b.of[i / 2], i % 2);
    }
    multiply(left, right, [&](int lane, int word, double sum) { *of(lane)->d.of[word] = added(*of(lane)->c.of[word], sum); });
    return true;
  }, &own);
}

void ptx::mma_sync_aligned_m16n8k16_row_col_s32_u8_u8_s32(List<4> d, List<2> a, List<1> b, List<4> c) {
  struct Operands { const List<4>& d; const List<2>& a; const List<1>& b; const List<4>& c; } own = {d, a, b, c};
  meet([](const Lanes& lanes) {
    const auto of = [&](int lane) { return (Operands*)lanes[lane]; };
    for (int lane = 0; lane < 32; lane++)
      for (int word = 0; word < 4; word++) {
        const int column = lane % 4 * 2 + word % 2;
        u32 sum = *of(lane)->c.of[word];
        for (int quarter = 0; quarter < 4; quarter++)
          dp4a_u32_u32(sum, *of(lane / 4 * 4 + quarter)->a.of[word / 2], *of(column * 4 + quarter)->b.of[0], sum);
        *of(lane)->d.of[word] = sum;
      }
    return true;
  }, &own);
}

void ptx::start(const GroupProduct& product) {
  meet([](const Lanes& lanes) {
    StartedProduct started = {*(GroupProduct*)lanes[0], simulator::thread / 32 % 4 * 16, {}, {}};
    const GroupProduct& first = started.operands;
    started.sums.reserve(16 * first.columns);
    for (int lane = 0; lane < 32; lane++) {
      const GroupProduct& own = *(GroupProduct*)lanes[lane];
      if (own.left != first.left || own.right != first.right || own.adds != first.adds)
        kernel_violation("the lanes of a wave disagree on a group product");
      started.sums.insert(started.sums.end(), own.sums, own.sums + first.columns / 2);
      if (own.own) put_left(started.left, lane, *own.own);
    }
    return own_products().start(std::move(started)), true;
  }, (void*)&product);
}

void ptx::wgmma_commit_group_sync_aligned() {
  meet([](const Lanes&) { return own_products().close_group(), true; }, nullptr);
}

void ptx::wgmma_wait_group_sync_aligned(u32 open_groups) {
  meet([](const Lanes& lanes) { return own_products().wait(*(u32*)lanes[0]), true; }, &open_groups);
}
