// Turns lists of tensors into rows. amp_kit/ops/rows.py does the same in Python, more slowly.
#pragma once

#include "reader.h"

namespace amp_kit {

// Returns (rows as bytes, indices of the rows that no kernel may touch).
nb::tuple describe(const Reader& reader, nb::list columns, nb::tuple accepted);

}  // namespace amp_kit
