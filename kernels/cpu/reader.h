// Looks at torch's tensors without linking to libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

#include "abi.h"

namespace amp_kit {
namespace nb = nanobind;

// As much of DLPack 1.x's C exchange interface as is needed. It spares linking to libtorch.
struct DLTensor {
  char* data;
  int32_t device_type, device_index;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major, minor;
  void* unused[4];
  int (*view)(void* object, DLTensor* out);
};

inline i64 size_of(const DLTensor& t) {
  i64 size = 1;
  for (int d = 0; d < t.ndim; ++d) size *= t.shape[d];
  return size;
}

// True if the elements fill one stretch of memory, in any order of dimensions.
inline bool dense(const DLTensor& t, i64 size) {
  for (i64 filled = 1; filled < size;) {
    int d = t.ndim - 1;
    while (d >= 0 && (t.shape[d] == 1 || t.strides[d] != filled)) --d;
    if (d < 0) return false;
    filled *= t.shape[d];
  }
  return true;
}

inline bool same_layout(const DLTensor& a, const DLTensor& b) {
  if (a.ndim != b.ndim) return false;
  for (int d = 0; d < a.ndim; ++d) {
    if (a.shape[d] != b.shape[d] || (a.shape[d] > 1 && a.strides[d] != b.strides[d])) return false;
  }
  return true;
}

// kAbsent for any dtype that is not one of the three plain formats.
inline Code code_of(const DLTensor& t) {
  constexpr uint8_t kFloat = 2, kBfloat = 4;
  if (t.lanes != 1) return kAbsent;
  if (t.code == kFloat) return t.bits == 32 ? kFp32 : t.bits == 16 ? kFp16 : kAbsent;
  return t.code == kBfloat && t.bits == 16 ? kBf16 : kAbsent;
}

// An empty tensor may have no address, but a null one would leave its row out of a launch.
inline i64 address_of(const DLTensor& t) {
  constexpr i64 kNowhere = 16;
  return size_of(t) == 0 ? kNowhere : i64(reinterpret_cast<uintptr_t>(t.data) + t.byte_offset);
}

// Null unless it is a version of torch's DLPack exchange interface that a Reader can use.
inline const ExchangeApi* open_api(nb::handle capsule) {
  const char* name = "dlpack_exchange_api";
  if (!PyCapsule_IsValid(capsule.ptr(), name)) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), name));
  return api->major == 1 && api->view ? api : nullptr;
}

// For the plain tensors on one device.
class Reader {
 public:
  Reader(nb::capsule api, nb::tuple plain_types, int device_type, int device_index)
      : api_(open_api(api)),
        types_(plain_types),
        device_type_(device_type),
        device_index_(device_index) {
    if (!api_) throw nb::value_error("unknown DLPack exchange interface");
  }

  bool view(nb::handle tensor, DLTensor& t) const {
    // A subclass may give its memory any meaning, or have none.
    bool plain = false;
    for (nb::handle type : types_) plain |= tensor.type().is(type);
    if (!plain) return false;
    if (api_->view(tensor.ptr(), &t) != 0) {
      PyErr_Clear();
      return false;
    }
    return t.device_type == device_type_ && t.device_index == device_index_;
  }

  // DLPack tells neither of a pending negation, nor of a storage that was freed, shrunk or never
  // allocated. Autograd makes such zeros, and a view of them has its offset for an address.
  bool holds_its_values(nb::handle tensor, const DLTensor& t) const {
    const i64 size = size_of(t), width = t.bits / 8;
    if (size == 0) return true;
    if (address_of(t) % width != 0 || is_neg_(tensor).is(nb::handle(Py_True))) return false;
    const i64 offset = nb::cast<i64>(storage_offset_(tensor)) * width;
    return address_of(t) > offset && i64(nb::len(storage(tensor))) >= offset + size * width;
  }

  nb::object storage(nb::handle tensor) const { return untyped_storage_(tensor); }

 private:
  // Looked up once, on torch.Tensor: finding a method costs as much as calling it.
  nb::object method(const char* name) const { return nb::getattr(types_[0], name); }

  const ExchangeApi* api_;
  nb::tuple types_;
  int device_type_, device_index_;
  nb::object is_neg_ = method("is_neg"), storage_offset_ = method("storage_offset"),
             untyped_storage_ = method("untyped_storage");
};

}  // namespace amp_kit
