// The arithmetic of every kernel, once. A backend only decides who works on which elements:
//
//   Kernel kernel(args, row);
//   double part = kernel.span<Lanes>(begin, end, stride);  // for each piece of the row
//   kernel.finish(total);  // once a row, after all its spans, with their parts combine()d
//
// A span takes Lanes::kWidth elements at each of begin, begin + stride, ... below end.
// Build without fused multiply-add, so that all backends round alike.
#pragma once

#include "ops/axpby.h"
#include "ops/follow.h"
#include "ops/judge.h"
#include "ops/norm.h"
#include "ops/stand_ins.h"
#include "ops/update.h"
#include "rules/adam.h"
#include "rules/sgd.h"

namespace amp_kit {
namespace {

using Kernels = List<Axpby, Norm, Judge, Fill, WriteBack, Follow, Update<Adam>, Update<Sgd>>;

}  // namespace
}  // namespace amp_kit
