#include "watch.h"

namespace amp_kit {

namespace {

// After a backward pass, none of torch's objects is in the cache, and waiting for each in turn
// would take most of a check's time.
constexpr size_t kAhead = 8;

void prefetch([[maybe_unused]] const void* address) {
#ifdef __GNUC__
  __builtin_prefetch(address);
#endif
}

class Column {
 public:
  explicit Column(nb::handle column) {
    const bool is_pair = nb::isinstance<nb::tuple>(column);
    items_ = nb::cast<nb::list>(is_pair ? nb::object(column[0]) : nb::borrow(column));
    if (is_pair) key_ = column[1];
  }

  size_t size() const { return items_.size(); }
  PyObject* item(size_t i) const { return PyList_GetItem(items_.ptr(), Py_ssize_t(i)); }

  // Null if its dict or its key is gone.
  nb::handle tensor(size_t i) const {
    if (!key_.is_valid()) return item(i);
    return PyDict_Check(item(i)) ? PyDict_GetItem(item(i), key_.ptr()) : nullptr;
  }

 private:
  nb::list items_;
  nb::object key_;
};

}  // namespace

void Watch::Seen::prefetch() const {
  if (is_none) return;
  for (const char* address : {object, inside, inside + 64, inside + 128, storage, storage + 64}) {
    amp_kit::prefetch(address);
  }
}

Watch::Watch(const Reader& reader, nb::list columns) : reader_(reader) {
  for (nb::handle each : columns) {
    const Column column(each);
    columns_.emplace_back();
    for (size_t i = 0; i < column.size(); ++i) {
      const nb::handle tensor = column.tensor(i);
      if (!tensor.is_valid()) throw nb::value_error("a tensor is missing");
      Seen& seen = columns_.back().emplace_back();
      if (tensor.is_none()) continue;
      DLTensor& t = seen.view;
      if (!reader_.view(tensor, t)) throw nb::value_error("no kernel can take this tensor");
      seen.layout = layouts_.size();
      layouts_.insert(layouts_.end(), t.shape, t.shape + t.ndim);
      layouts_.insert(layouts_.end(), t.strides, t.strides + t.ndim);
      seen.is_none = false;
      seen.object = reinterpret_cast<const char*>(tensor.ptr());
      seen.inside = static_cast<const char*>(reader_.inside_of(tensor));
      const nb::object storage = tensor.attr("untyped_storage")();
      seen.storage = reinterpret_cast<const char*>(nb::cast<uintptr_t>(storage.attr("_cdata")));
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
  if (!tensor.is_valid()) return false;
  if (seen.is_none || tensor.is_none()) return seen.is_none && tensor.is_none();
  DLTensor t;
  if (!reader_.view(tensor, t) || !is_laid_out_as(seen, t)) return false;
  const DLTensor& before = seen.view;
  if (t.data != before.data || t.byte_offset != before.byte_offset) return false;
  if (t.code != before.code || t.bits != before.bits) return false;
  // A storage that was freed may come back at the same address, and shorter.
  return reader_.has_memory(tensor, t);
}

bool Watch::holds(nb::list columns) const {
  if (columns.size() != columns_.size()) return false;
  for (size_t c = 0; c < columns_.size(); ++c) {
    const Column column(columns[c]);
    const std::vector<Seen>& seen = columns_[c];
    if (column.size() != seen.size()) return false;
    for (size_t i = 0; i < seen.size(); ++i) {
      if (i + kAhead < seen.size()) seen[i + kAhead].prefetch(), prefetch(column.item(i + kAhead));
      if (!is_unchanged(seen[i], column.tensor(i))) return false;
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
    if (i + kAhead < first.size()) prefetch(PyList_GetItem(tensors.ptr(), Py_ssize_t(i + kAhead)));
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

nb::list unusual_tensors(const Reader& reader, nb::list dicts) {
  nb::list found;
  for (nb::handle dict : dicts) {
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(dict.ptr(), &at, nullptr, &value);) {
      DLTensor t;
      const bool is_usual = reader.view_anywhere(value, t) && code_of(t) != kFp16 &&
                            code_of(t) != kBf16 && reader.has_memory(value, t);
      if (!is_usual && reader.is_tensor(value)) found.append(nb::handle(value));
    }
  }
  return found;
}

}  // namespace amp_kit
