// Takes stored blocks apart into codes and scales, without changing a value. tokenmill.quant describes each type's
// bytes, and its decoders are the reference for these.
#pragma once

#include <string_view>

#include "weights/format.h"

namespace tokenmill {

// Reads 32 columns from one stored block of each of a panel's rows. If the block is wider, `part` says which.
using BlockReader = void (*)(const uint8_t* first, size_t row_bytes, int rows, int part, LooseBlock& out);

// Gives null for a format that no file stores in blocks. The sizes of stored blocks come from tokenmill.quant.
BlockReader find_block_reader(std::string_view name);

}  // namespace tokenmill
