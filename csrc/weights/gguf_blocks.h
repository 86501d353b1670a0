// Takes GGUF's blocks apart into codes and scales, without changing a value.
#pragma once

#include <string_view>

#include "weights/format.h"

namespace tokenmill {

// 32 columns of one row. The fields are those that the type's entry in kFormats describes.
struct RowBlock {
  uint8_t codes[kBlockColumns];
  uint16_t fields[4];
  uint16_t header[2];
};

struct GgufType {
  std::string_view name;
  int columns;  // of one stored block: 32, or 256 for a super-block
  int bytes;
  void (*read)(const uint8_t* stored, int part, RowBlock& out);  // `part`: which 32 columns of a super-block
};

// Null if GGUF has no such block type.
const GgufType* find_gguf_type(std::string_view name);

}  // namespace tokenmill
