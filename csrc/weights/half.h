// IEEE half precision, one value at a time, for processors and places without the vector instructions.
#pragma once

#include <bit>
#include <cstdint>

namespace tokenmill {

inline float half_to_float(uint16_t half) {
  const uint32_t magnitude = (half & 0x7FFFu) << 13;
  // The multiplication moves the exponent's origin and normalises subnormals in one step.
  const float finite = std::bit_cast<float>(magnitude) * 0x1p112f;
  const uint32_t bits = magnitude >= 0x7C00u << 13 ? magnitude | 0x7F800000u : std::bit_cast<uint32_t>(finite);
  return std::bit_cast<float>(bits | (half & 0x8000u) << 16);
}

// Rounds to the nearest, ties to even.
inline uint16_t float_to_half(float value) {
  const uint32_t bits = std::bit_cast<uint32_t>(value) & 0x7FFFFFFFu;
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 16 & 0x8000u;
  const float magnitude = std::bit_cast<float>(bits);
  if (!(magnitude < 0x1p16f)) return sign | (bits > 0x7F800000u ? 0x7E00u : 0x7C00u);
  // Floats near 0.5 are 2^-24 apart, exactly as subnormal halves are, so the addition does the rounding.
  if (magnitude < 0x1p-14f) return sign | (std::bit_cast<uint32_t>(magnitude + 0.5f) - std::bit_cast<uint32_t>(0.5f));
  return sign | (bits - (112u << 23) + 0xFFFu + (bits >> 13 & 1)) >> 13;
}

}  // namespace tokenmill
