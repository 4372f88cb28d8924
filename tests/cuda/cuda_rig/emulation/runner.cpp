// Runs the launches that sanitized.py sends, with each buffer in an allocation of its exact size.
//
// A request is a Header, the kernel's parameter, and each Buffer followed by its contents. The
// reply is the contents of each after the launch.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

using i64 = long long;

extern "C" bool emulate(bool is_upload, i64 formats, unsigned blocks, unsigned threads,
                        const void* value, size_t bytes);

struct Header {
  i64 is_upload, formats, blocks, threads, words, buffers;
  i64 rows;  // the address of the buffer that holds more addresses, or 0
};

struct Buffer {
  i64 address, bytes;  // as in the sender
};

template <class T>
bool receive(T* data, size_t count) {
  return std::fread(data, sizeof(T), count, stdin) == count;
}

void translate(i64* words, size_t count, const std::map<i64, i64>& addresses) {
  for (i64* word = words; word < words + count; ++word) {
    if (const auto found = addresses.find(*word); found != addresses.end()) *word = found->second;
  }
}

int main() {
  for (Header header; receive(&header, 1);) {
    std::vector<i64> parameter(header.words);
    if (!receive(parameter.data(), parameter.size())) return 1;
    std::vector<Buffer> buffers(header.buffers);
    std::map<i64, i64> here, there;
    size_t row_words = 0;
    for (Buffer& buffer : buffers) {
      if (!receive(&buffer, 1)) return 1;
      const i64 offset = buffer.address % 16;  // keeps its alignment
      void* memory;
      if (posix_memalign(&memory, 16, offset + buffer.bytes) != 0) return 1;
      char* copy = static_cast<char*>(memory) + offset;
      if (!receive(copy, buffer.bytes)) return 1;
      there[here[buffer.address] = reinterpret_cast<i64>(copy)] = buffer.address;
      if (buffer.address == header.rows) row_words = buffer.bytes / 8;
    }
    i64* rows = row_words ? reinterpret_cast<i64*>(here[header.rows]) : nullptr;
    translate(parameter.data(), header.is_upload ? 1 : parameter.size(), here);
    translate(rows, row_words, here);
    if (!emulate(header.is_upload, header.formats, header.blocks, header.threads, parameter.data(),
                 8 * parameter.size())) {
      return 1;
    }
    translate(rows, row_words, there);
    for (const Buffer& buffer : buffers) {
      char* copy = reinterpret_cast<char*>(here[buffer.address]);
      std::fwrite(copy, 1, buffer.bytes, stdout);
      std::free(copy - buffer.address % 16);
    }
    std::fflush(stdout);
  }
}
