// One kernel of kernels.cu, which reads its formats at run time, behind a plain function.
#include <mutex>

#include "device.h"
// After device.h, which stands in for the CUDA compiler.
#include "cuda/kernels.cu"

namespace {
amp_kit::Work work;
amp_kit::Upload upload;
}  // namespace

// False if the launch does not fit the kernel.
extern "C" bool emulate(bool is_upload, long long formats, unsigned blocks, unsigned threads,
                        const void* value, size_t bytes) {
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  if (bytes != (is_upload ? sizeof upload : sizeof work)) return false;
  if (threads != emulation::kThreads) return false;
  memcpy(is_upload ? static_cast<void*>(&upload) : &work, value, bytes);
  emulation::formats = formats;
  // Last to first, since a GPU promises no order.
  for (emulation::block_index = blocks; emulation::block_index-- > 0;) {
    emulation::run_block(is_upload ? +[] { amp_kit::AMP_UPLOAD(upload); }
                                   : +[] { amp_kit::AMP_RUN(work); });
  }
  return true;
}
