// Spreads a kernel over threads. Compiled once for each instruction set, and so free of the C++
// library, whose inline functions the linker would share between them.
#include "launch.h"

#include <stdlib.h>

#include "kernels.h"
#include "usual_formats.h"
#include "vector_lanes.h"

namespace amp_kit {
namespace {

// Fixed, so that a sum has the same terms in the same order for any number of threads.
constexpr i64 kChunk = 16384;
// Below this many elements, waking the threads costs more than it saves.
constexpr i64 kWorthThreads = 4 * kChunk;
constexpr i64 kAnyFormats = -1;

struct Chunk {
  i64 row;
  i64 begin;
  double part;
};

template <class Kernel>
using RowOf = Row<Kernel::kColumns>;

template <class Kernel>
using Span = double (*)(const typename Kernel::Args&, RowOf<Kernel>, i64 begin, i64 end);

template <class Kernel, class L, i64 Formats>
double span(const typename Kernel::Args& args, RowOf<Kernel> row, i64 begin, i64 end) {
  if (Formats != kAnyFormats) row.formats = Formats;
  const i64 stride = has_blocks(row.formats) ? kBlock : L::kWidth;
  return Kernel(args, row).template span<L>(begin, end, stride);
}

// Each of the usual formats has a loop of its own, with no branches on them. One serves the rest.
template <class Kernel, i64... Usual>
Span<Kernel> span_for([[maybe_unused]] i64 formats, Codes<Usual...>) {
  Span<Kernel> found = span<Kernel, CpuLanes, kAnyFormats>;
  (void)(... || (formats == Usual && (found = span<Kernel, CpuLanes, Usual>, true)));
  return found;
}

template <class Kernel>
bool run(const Launch& launch) {
  const i64 rows = i64(launch.addresses.size / sizeof(void*));
  using Args = typename Kernel::Args;
  if (launch.args.size != sizeof(Args) || launch.rows.size != rows * sizeof(RowOf<Kernel>)) {
    return false;
  }
  const Args& args = *static_cast<const Args*>(launch.args.data);
  const auto* table = static_cast<const RowOf<Kernel>*>(launch.rows.data);
  const auto* addresses = static_cast<void* const*>(launch.addresses.data);
  const auto row_at = [&](i64 r) {
    RowOf<Kernel> row = table[r];
    row.formats = launch.formats, row.data[0] = addresses[r];
    return row;
  };

  i64 elements = 0, count = 0;
  for (i64 r = 0; r < rows; ++r) elements += addresses[r] ? table[r].size : 0;
  Chunk* chunks = static_cast<Chunk*>(malloc((elements / kChunk + rows + 1) * sizeof(Chunk)));
  if (!chunks) return false;
  for (i64 r = 0; r < rows; ++r) {
    const i64 size = addresses[r] ? table[r].size : 0;
    for (i64 begin = 0; begin < size; begin += kChunk) chunks[count++] = {r, begin, 0};
  }

  const Span<Kernel> wide = span_for<Kernel>(launch.formats, OwnLoops<Kernel>{});
  const i64 grain = has_blocks(launch.formats) ? kBlock : CpuLanes::kWidth;
  [[maybe_unused]] const int threads = elements > kWorthThreads ? launch.threads : 1;
  // Long stretches stream best, and several for each thread even out the load.
  [[maybe_unused]] const i64 share = count / (8 * threads), stretch = share < 32 ? share + 1 : 32;
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic, stretch) num_threads(threads) if (threads > 1)
#endif
  for (i64 c = 0; c < count; ++c) {
    const RowOf<Kernel> row = row_at(chunks[c].row);
    const i64 begin = chunks[c].begin, end = row.size - begin < kChunk ? row.size : begin + kChunk;
    const i64 tail = end - (end - begin) % grain;
    chunks[c].part = wide(args, row, begin, tail);
    if (tail < end) {
      const double rest = span<Kernel, PlainLanes<1>, kAnyFormats>(args, row, tail, end);
      chunks[c].part = Kernel(args, row).combine(chunks[c].part, rest);
    }
  }

  for (i64 r = 0, c = 0; r < rows; ++r) {
    if (!addresses[r]) continue;
    const Kernel kernel(args, row_at(r));
    double total = 0;
    for (; c < count && chunks[c].row == r; ++c) total = kernel.combine(total, chunks[c].part);
    kernel.finish(total);
  }
  free(chunks);
  return true;
}

template <class... Each>
bool run_by_name(const Launch& launch, List<Each...>) {
  return (... || (strcmp(launch.kernel, Each::kName) == 0 && run<Each>(launch)));
}

}  // namespace

bool AMP_KIT_LAUNCH(const Launch& launch) { return run_by_name(launch, Kernels{}); }

}  // namespace amp_kit
