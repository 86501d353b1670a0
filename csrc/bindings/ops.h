// The ops' constructors, and what only they take.
#pragma once

#include <nanobind/nanobind.h>

namespace tokenmill {

void bind_ops(nanobind::module_& module);

}  // namespace tokenmill
