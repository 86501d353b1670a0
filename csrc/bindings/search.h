// The scan behind vector search.
#pragma once

#include <nanobind/nanobind.h>

namespace tokenmill {

void bind_search(nanobind::module_& module);

}  // namespace tokenmill
