// Takes stored blocks apart into codes and scales, without changing a value. tokenmill.quant describes each type's
// bytes, and its decoders are the reference for these.
#pragma once

#include <string_view>

#include "weights/format.h"

namespace tokenmill {

// This is one row of a LooseBlock. The fields are those that the type's entry in kFormats describes.
struct RowBlock {
  uint8_t codes[kBlockColumns];
  uint16_t fields[4];
  uint16_t header[2];
};

// Reads 32 columns of a stored block. If the block is wider, `part` says which.
using BlockReader = void (*)(const uint8_t* stored, int part, RowBlock& out);

// Gives null for a format that no file stores in blocks. The sizes of stored blocks come from tokenmill.quant.
BlockReader find_block_reader(std::string_view name);

}  // namespace tokenmill
