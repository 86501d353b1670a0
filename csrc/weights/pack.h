// Writes blocks in the layout of format.h. kernels/unpack.h is the inverse.
#pragma once

#include "weights/format.h"

namespace tokenmill {

void pack_block(const Format& format, const LooseBlock& loose, int block, uint8_t* panel);

}  // namespace tokenmill
