#include "rows.h"

#include <vector>

namespace amp_kit {
namespace {

// What a column accepts, as in amp_kit/ops/abi.py.
constexpr u32 kOptional = 1, kAnyDtype = 2, kApart = 4;
constexpr size_t kHeader = 4;

// Fills one Row. False if a kernel cannot take it.
bool read_row(const Reader& reader, const std::vector<nb::handle>& tensors,
              const std::vector<u32>& accepted, i64* row) {
  DLTensor first{};
  i64 &size = row[0], &formats = row[1], *data = row + kHeader;
  formats = 0;
  for (size_t c = 0; c < tensors.size(); ++c) {
    data[c] = 0;
    if (tensors[c].is_none()) {
      if (c > 0 && accepted[c] & kOptional) continue;
      return false;
    }
    DLTensor t = first;
    const bool again = c > 0 && tensors[c].is(tensors[0]);  // as in every op in place
    if (!again && !reader.view(tensors[c], t)) return false;
    if (c == 0) first = t, size = size_of(t);
    const bool own_layout = c == 0 || accepted[c] & kApart;
    if (own_layout ? !dense(t, size_of(t)) : !same_layout(first, t)) return false;
    if (!(accepted[c] & kAnyDtype)) {
      if (code_of(t) == kAbsent) return false;
      formats |= i64(code_of(t)) << (kCodeBits * c);
    }
    if (t.bits < 8 || (!again && !reader.holds_its_values(tensors[c], t))) return false;
    data[c] = address_of(t);
  }
  return true;
}

}  // namespace

nb::tuple describe(const Reader& reader, nb::list columns, nb::tuple accepted) {
  std::vector<nb::list> lists;
  std::vector<u32> masks;
  for (nb::handle column : columns) lists.push_back(nb::cast<nb::list>(column));
  for (nb::handle mask : accepted) masks.push_back(nb::cast<u32>(mask));
  if (lists.empty() || masks.size() != lists.size()) throw nb::value_error("wrong column count");
  const size_t count = lists[0].size(), width = kHeader + lists.size();
  for (const nb::list& list : lists) {
    if (list.size() != count) throw nb::value_error("the lists differ in length");
  }

  std::vector<nb::handle> tensors(lists.size());
  std::vector<i64> rows(count * width);
  i64* row = rows.data();
  nb::list rejected;
  for (size_t i = 0; i < count; ++i) {
    for (size_t c = 0; c < lists.size(); ++c) tensors[c] = lists[c][i];
    if (read_row(reader, tensors, masks, row)) {
      row[2] = i64(i);
      row += width;
    } else {
      rejected.append(i);
    }
  }
  return nb::make_tuple(nb::bytes(rows.data(), (row - rows.data()) * sizeof(i64)), rejected);
}

}  // namespace amp_kit
