// The extension module amp_kit.ops._cpu. It trusts its caller, amp_kit.ops, with raw addresses.
#include <nanobind/nanobind.h>

#include <cstring>
#include <stdexcept>
#include <vector>

#include "launch.h"
#include "rows.h"
#include "watch.h"

#ifdef AMP_KIT_HAS_avx2
#include <cpuid.h>
#endif

namespace nb = nanobind;

namespace amp_kit {
namespace {

struct Isa {
  const char* name;
  Launcher launch;
};

// Those that were built and that this processor runs, best first.
std::vector<Isa> find_isas() {
  std::vector<Isa> found;
#ifdef AMP_KIT_HAS_avx512
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", launch_avx512});
  }
#endif
#ifdef AMP_KIT_HAS_avx2
  unsigned a, b, c, d;
  if (__builtin_cpu_supports("avx2") && __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C)) {
    found.push_back({"avx2", launch_avx2});
  }
#endif
#ifdef AMP_KIT_HAS_neon
  found.push_back({"neon", launch_neon});
#endif
  found.push_back({"portable", launch_portable});
  return found;
}

const std::vector<Isa>& isas() {
  static const std::vector<Isa> found = find_isas();
  return found;
}

void launch(const char* isa, const char* kernel, i64 formats, nb::bytes rows, nb::bytes addresses,
            nb::bytes args, int threads) {
  const auto plain = [](const nb::bytes& bytes) { return Bytes{bytes.c_str(), bytes.size()}; };
  const Launch work{kernel, formats, plain(rows), plain(addresses), plain(args), threads};
  nb::gil_scoped_release unlocked;
  for (const Isa& candidate : isas()) {
    if (std::strcmp(candidate.name, isa) == 0 && candidate.launch(work)) return;
  }
  throw std::runtime_error("amp_kit's CPU kernels do not match its Python code: reinstall it");
}

}  // namespace
}  // namespace amp_kit

NB_MODULE(_cpu, m) {
  nb::list names;
  for (const auto& isa : amp_kit::isas()) names.append(isa.name);
  m.attr("ISAS") = nb::tuple(names);
  m.attr("THREADED") = bool(AMP_KIT_THREADED);
  m.def("launch", amp_kit::launch);
  m.def(
      "can_read", [](nb::handle api) { return amp_kit::open_api(api) != nullptr; },
      nb::arg().none());
  nb::class_<amp_kit::Reader>(m, "Reader")
      .def(nb::init<nb::capsule, uintptr_t, uintptr_t, nb::tuple, int, int>())
      .def("describe", amp_kit::describe)
      .def("unusual_tensors", amp_kit::unusual_tensors);
  nb::class_<amp_kit::Watch>(m, "Watch")
      .def(nb::init<const amp_kit::Reader&, nb::list>())
      .def("holds", &amp_kit::Watch::holds)
      .def("locate", &amp_kit::Watch::locate);
  nb::set_leak_warnings(false);  // optimizers may well outlive the interpreter
}
