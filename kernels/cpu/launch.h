// The CPU kernels, without Python.
#pragma once

#include <stddef.h>

#include "abi.h"

namespace amp_kit {

struct Bytes {
  const void* data;  // aligned to 8
  size_t size;
};

struct Launch {
  const char* kernel;
  i64 formats;
  Bytes rows;       // an array of the kernel's Row
  Bytes addresses;  // of each row's first column; null leaves the row out
  Bytes args;       // the kernel's Args
  int threads;
};

// False if the kernel is unknown, a size does not fit it, or memory ran out. Nothing is written
// then.
using Launcher = bool (*)(const Launch&);

// launch.cpp, once for each instruction set.
bool launch_portable(const Launch&);
bool launch_avx2(const Launch&);
bool launch_avx512(const Launch&);
bool launch_neon(const Launch&);

}  // namespace amp_kit
