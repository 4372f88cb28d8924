#include "watch.h"

namespace amp_kit {

Watch::Watch(const Reader& reader, nb::list columns) : reader_(reader) {
  for (nb::handle column : columns) {
    columns_.emplace_back();
    for (nb::handle tensor : nb::cast<nb::list>(column)) {
      Seen& seen = columns_.back().emplace_back();
      if (tensor.is_none()) continue;
      DLTensor& t = seen.view;
      if (!reader_.view(tensor, t)) throw nb::value_error("no kernel can take this tensor");
      seen.layout = layouts_.size();
      layouts_.insert(layouts_.end(), t.shape, t.shape + t.ndim);
      layouts_.insert(layouts_.end(), t.strides, t.strides + t.ndim);
      // torch keeps a storage's Python object for as long as the storage lives.
      const nb::object storage = reader_.storage(tensor);
      seen.storage = nb::weakref(storage);
      seen.capacity = nb::len(storage);
    }
  }
  if (columns_.empty()) throw nb::value_error("there are no columns");
}

bool Watch::is_laid_out_as(const Seen& seen, const DLTensor& t) const {
  DLTensor before = seen.view;
  before.shape = layouts_.data() + seen.layout;
  before.strides = before.shape + before.ndim;
  return same_layout(before, t);
}

bool Watch::is_unchanged(const Seen& seen, nb::handle tensor) const {
  if (!seen.storage.is_valid() || tensor.is_none()) {
    return !seen.storage.is_valid() && tensor.is_none();
  }
  DLTensor t;
  if (!reader_.view(tensor, t) || !is_laid_out_as(seen, t)) return false;
  const DLTensor& before = seen.view;
  if (t.data != before.data || t.byte_offset != before.byte_offset) return false;
  if (t.code != before.code || t.bits != before.bits) return false;
  // A storage that was freed may come back at the same address, and shorter.
  const nb::object storage = seen.storage();
  return !storage.is_none() && PyObject_Length(storage.ptr()) == seen.capacity;
}

bool Watch::holds(nb::list columns) const {
  if (columns.size() != columns_.size()) return false;
  for (size_t c = 0; c < columns_.size(); ++c) {
    const auto tensors = nb::cast<nb::list>(columns[c]);
    if (tensors.size() != columns_[c].size()) return false;
    const Seen* seen = columns_[c].data();
    for (nb::handle tensor : tensors) {
      if (!is_unchanged(*seen++, tensor)) return false;
    }
  }
  return true;
}

nb::tuple Watch::locate(nb::list tensors) const {
  const std::vector<Seen>& first = columns_[0];
  if (tensors.size() != first.size()) throw nb::value_error("the lists differ in length");
  std::vector<i64> addresses[kBf16 + 1];
  nb::list missing, odd;
  for (size_t i = 0; i < first.size(); ++i) {
    const nb::object tensor = tensors[i];
    DLTensor t;
    if (tensor.is_none()) {
      missing.append(i);
    } else if (reader_.view(tensor, t) && code_of(t) != kAbsent && is_laid_out_as(first[i], t) &&
               reader_.holds_its_values(tensor, t)) {
      addresses[code_of(t)].resize(first.size());
      addresses[code_of(t)][i] = address_of(t);
    } else {
      odd.append(i);
    }
  }
  nb::dict found;
  for (u32 code = kFp32; code <= kBf16; ++code) {
    const std::vector<i64>& each = addresses[code];
    if (!each.empty()) found[nb::int_(code)] = nb::bytes(each.data(), each.size() * sizeof(i64));
  }
  return nb::make_tuple(found, missing, odd);
}

}  // namespace amp_kit
