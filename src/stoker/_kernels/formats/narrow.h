// Weights of 4, 5 and 6 bits. Each is unit * (level - zero), where a level is a byte below 64 whose
// lowest bits are 0 if there is no room for them, and the zero is from 16 to 47.
//
// A block starts with the codes [kLanes][2] of its groups. One has the unit as 6 bits of exponent
// and 5 of mantissa, and then the zero in 5. The upper four bits of the levels follow as
// [4][kPanel][4], with quad k + 4 above quad k, and then one [kPanel][4] for each further bit.
#pragma once
#include "formats/table.h"

namespace stoker {

// A code's exponent is that of a float from 2^65 up, so that the largest stands for no number.
constexpr float kUnitBias = 0x1p112f;
constexpr uint32_t kUnitBits = 0x1FFC0000, kLeastUnit = 0x60000000, kLeastZero = 16, kMostZero = 47;

inline Vec unit_of(Bits codes, int half) {
  return (Vec)(((half ? codes >> 3 : codes << 13) & kUnitBits) | kLeastUnit) * (1 / kUnitBias);
}

inline Bits zero_of(Bits codes, int half) { return ((half ? codes >> 16 : codes) & 31) + kLeastZero; }

inline Bits moved(Bits bits, int up) { return up < 0 ? bits >> -up : bits << up; }

// Where quad k has its bits of one kind: in which vector of the block's half, and how far up from
// their place in a level.
struct Field {
  int at, up;
  uint32_t mask;
};

constexpr Field upper_field(int k) { return {kLanes + k % 4 * kPanel, k < 4 ? -2 : 2, 0x3C3C3C3C}; }

constexpr Field lower_field(int bits, int k) {
  return bits == 5 ? Field{kLanes + 4 * kPanel, k - 1, 0x02020202}
                   : Field{kLanes + (4 + k / 4) * kPanel, k % 4 * 2, 0x03030303};
}

// The levels of terms 4k to 4k + 3. `half` points kLanes further for the second half of a block.
template <int kBits>
[[gnu::always_inline]] inline Bits levels_of(const float* half, int k) {
  const auto read = [&](Field field) __attribute__((always_inline)) {
    return moved((Bits)load(half + field.at), -field.up) & field.mask;
  };
  return kBits == 4 ? read(upper_field(k)) : read(upper_field(k)) | read(lower_field(kBits, k));
}

}  // namespace stoker
