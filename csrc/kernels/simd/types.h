// These vector types are as wide as the instruction set being compiled. The compiler provides their operators.
#pragma once

#include <cstdint>
#include <cstring>

#define TOKENMILL_INLINE inline __attribute__((always_inline))
// Indices must become constants for an array of vectors to live in registers.
#define TOKENMILL_UNROLL _Pragma("GCC unroll 16")
// Keeps a large body, and the time to compile it, from multiplying.
#define TOKENMILL_NO_UNROLL _Pragma("GCC unroll 1")

namespace tokenmill::TOKENMILL_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(4 * kLanes)));
using DoubleWords = uint64_t __attribute__((vector_size(4 * kLanes)));

template <class T = Floats>
TOKENMILL_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
TOKENMILL_INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// Has x computed here and now. Otherwise GCC regroups a chain of integer sums, and its terms no longer fit in
// registers.
template <class Vector>
TOKENMILL_INLINE Vector settled(Vector x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

// x - 0 is x for every x, the sign of zero included, so the subtraction compiles to nothing.
TOKENMILL_INLINE Floats splat(float value) { return value - Floats{}; }

}  // namespace tokenmill::TOKENMILL_ISA
