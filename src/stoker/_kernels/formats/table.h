// What a weight may hold. table.py has a row of the same name for each, and makes their blocks.
#pragma once
#include "arch/vector.h"

namespace stoker {

// Packed in fewer bits, each tap's terms are padded to whole groups, and a panel's group is a block.
constexpr int64_t kGroup = 32;

enum Format : int64_t { kFloat32, kBfloat16, kInt8 };

struct Product;

struct FormatRow {
  // The floats that a block has room for, and the bytes of a term where the weight is not packed.
  int64_t block, term;
  // Writes one panel of a packed weight as float32.
  void (*widen)(const Product&, int64_t panel, float* to);
  // Whether this host has a kernel that is faster than widening, and that kernel.
  bool (*is_quicker)(const Product&);
  void (*multiply)(const Product&, float* scratch_for_this_thread);
};

// In rounded.cpp, which is linked only to graphs that name such a format.
[[gnu::weak]] void widen_bfloat16(const Product&, int64_t, float*), widen_int8(const Product&, int64_t, float*);
[[gnu::weak]] bool bfloat16_is_quicker(const Product&), int8_is_quicker(const Product&);
[[gnu::weak]] void multiply_bfloat16(const Product&, float*), multiply_int8(const Product&, float*);

inline constexpr FormatRow kFormats[] = {
    {kGroup * kPanel, 4},
    // [kGroup / 2][kPanel][2]
    {kGroup / 2 * kPanel, 2, widen_bfloat16, bfloat16_is_quicker, multiply_bfloat16},
    // The steps as bfloat16 [kLanes][2], then [kGroup / 4][kPanel][4], each plus 128.
    {kLanes + kGroup / 4 * kPanel, 1, widen_int8, int8_is_quicker, multiply_int8},
};

}  // namespace stoker
