// What a weight may hold. table.py has a row of the same name for each.
#pragma once
#include "arch/vector.h"

namespace stoker {

// Packed in fewer bits, each tap's terms are padded to whole groups, and a panel's group is a block.
constexpr int64_t kGroup = 32;

enum Format : int64_t { kFloat32, kBfloat16, kInt8, kInt6, kInt5, kInt4 };

struct Product;

struct FormatRow {
  // The floats that a block has room for, and the bytes of a term where the weight is not packed.
  int64_t block, term;
  // Writes one panel of a packed weight as float32.
  void (*widen)(const Product&, int64_t panel, float* to);
  // Whether this host has a kernel that is faster than widening, and that kernel.
  bool (*is_quicker)(const Product&);
  void (*multiply)(const Product&, float* scratch_for_this_thread);
  // Writes some blocks as int8's, which hold them exactly. Such a format is never widened.
  void (*expand)(const float* blocks, int64_t count, float* to);
};

// In rounded.cpp and narrow.cpp, which are linked only to graphs that name such a format.
[[gnu::weak]] void widen_bfloat16(const Product&, int64_t, float*), widen_int8(const Product&, int64_t, float*);
[[gnu::weak]] bool bfloat16_is_quicker(const Product&), int8_is_quicker(const Product&);
[[gnu::weak]] void multiply_bfloat16(const Product&, float*), multiply_int8(const Product&, float*);
[[gnu::weak]] void multiply_narrow(const Product&, float*), expand_int6(const float*, int64_t, float*),
    expand_int5(const float*, int64_t, float*), expand_int4(const float*, int64_t, float*);
inline bool always(const Product&) { return true; }

inline constexpr FormatRow kFormats[] = {
    {kGroup * kPanel, 4},
    // [kGroup / 2][kPanel][2]
    {kGroup / 2 * kPanel, 2, widen_bfloat16, bfloat16_is_quicker, multiply_bfloat16},
    // The steps as bfloat16 [kLanes][2], then [kGroup / 4][kPanel][4], each plus 128.
    {kLanes + 8 * kPanel, 1, widen_int8, int8_is_quicker, multiply_int8},
    // narrow.h describes these.
    {kLanes + 6 * kPanel, 1, nullptr, always, multiply_narrow, expand_int6},
    {kLanes + 5 * kPanel, 1, nullptr, always, multiply_narrow, expand_int5},
    {kLanes + 4 * kPanel, 1, nullptr, always, multiply_narrow, expand_int4},
};

// In pack.cpp. Rounds a float32 panel of the product's weight to the blocks of a format.
void round_panel(const Product&, const float* from, Format, float* to);

}  // namespace stoker
