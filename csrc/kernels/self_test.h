// Holds kernels that have never run on their own hardware to those of the instruction set below them.
#pragma once

#include "kernels/kernels.h"

namespace tokenmill {

// Tells whether every quantised product, and attention in integers, gives the same bits on both. It takes about a
// millisecond.
bool same_results(const Kernels& tested, const Kernels& trusted);

}  // namespace tokenmill
