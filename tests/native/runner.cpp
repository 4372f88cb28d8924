// Runs the launches that tests/ops/emulated.py sends to its standard input.
//
// A request is a Header, the places in the arena that hold offsets, and the arena: rows, addresses,
// arguments and every tensor. The reply is the arena after the launch.
#include <cstdio>
#include <cstring>
#include <vector>

#include "cpu/launch.h"

using amp_kit::i64;

struct Header {
  char kernel[16];
  i64 formats, threads, rows_bytes, addresses_bytes, args_bytes, pointers, arena_bytes;
};

template <class T>
bool receive(T* data, size_t count) {
  return std::fread(data, sizeof(T), count, stdin) == count;
}

int main() {
  for (Header header; receive(&header, 1);) {
    std::vector<i64> places(header.pointers);
    std::vector<char> arena(header.arena_bytes);
    if (!receive(places.data(), places.size()) || !receive(arena.data(), arena.size())) return 1;
    for (i64 place : places) {
      i64 offset;
      std::memcpy(&offset, &arena[place], sizeof offset);
      const char* address = arena.data() + offset;
      std::memcpy(&arena[place], &address, sizeof address);
    }
    const char* next = arena.data();
    const auto take = [&](i64 bytes) {
      return amp_kit::Bytes{(next += bytes) - bytes, size_t(bytes)};
    };
    const amp_kit::Launch launch{header.kernel,           header.formats,
                                 take(header.rows_bytes), take(header.addresses_bytes),
                                 take(header.args_bytes), int(header.threads)};
    if (!amp_kit::launch_neon(launch)) return 1;
    std::fwrite(arena.data(), 1, arena.size(), stdout);
    std::fflush(stdout);
  }
}
