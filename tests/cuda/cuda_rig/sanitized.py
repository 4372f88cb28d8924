"""The emulation under a sanitizer. It runs in other processes, as Python is not instrumented."""

import ctypes
import functools
import os
import shutil
import struct
import subprocess
import tempfile

from amp_kit.ops import abi

from . import build
from .memory import buffers_of
from .on_host import KERNELS, EmulatedCuda, parse_name

SANITIZERS = {"asan": "address,undefined", "tsan": "thread"}
_OPTIONS = {"ASAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "halt_on_error=1:atexit_sleep_ms=0"}


class SanitizerReport(Exception):
    """Not a RuntimeError, which the launcher would take for a reason to fall back."""


@functools.cache
def _fixed_addresses():
    """Older sanitizers crash where the kernel randomizes many bits. A container may forbid this."""
    prefix = ["setarch", os.uname().machine, "-R"]
    if shutil.which("setarch") and not subprocess.run([*prefix, "true"]).returncode:
        return prefix
    return []


class SanitizedCuda(EmulatedCuda):
    def __init__(self, sanitizer, kernels=build.KERNELS):
        super().__init__()
        # Neither optimized nor inlined: that builds in seconds, and keeps every access.
        flags = ["-O0", "-g1", "-no-pie", "-Dalways_inline=unused", "-fno-sanitize-recover=all"]
        flags.append(f"-fsanitize={SANITIZERS[sanitizer]}")
        self._build = functools.partial(
            build.emulation_of, sources=["threads.cpp", "runner.cpp"], flags=flags, kernels=kernels
        )
        self._runners, self._buffers = {}, {}
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in __exit__)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for runner in self._runners.values():
            runner.kill()
            runner.communicate()
        self._log.close()

    def _runner(self, name):
        if name not in self._runners:
            self._runners[name] = subprocess.Popen(
                [*_fixed_addresses(), self._build(KERNELS[name])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=os.environ | _OPTIONS,
            )
        return self._runners[name]

    def _run(self, loaded, table, addresses, args):
        self._buffers = buffers_of(table, parse_name(loaded.run)[1], addresses, args)
        super()._run(loaded, table, addresses, args)

    def _launch(self, function, blocks, threads, stream, value):
        name, formats, is_upload = parse_name(function)
        if is_upload:
            rows, (target, count) = 0, struct.unpack_from("2q", value)
            sizes = {target: 8 * count}
        else:
            kernel = KERNELS[name]
            count, rows, *rest = struct.unpack_from("5q", value, struct.calcsize(kernel.layout))
            words = count * (abi.ROW_HEADER + len(kernel.accepts)), count + 1, count, blocks
            sizes = self._buffers | {a: 8 * n for a, n in zip([rows, *rest], words, strict=True)}
        buffers = {address: ctypes.string_at(address, size) for address, size in sizes.items()}
        runner, shape = self._runner(name), (blocks, threads, len(value) // 8, len(buffers))
        runner.stdin.write(struct.pack("7q", is_upload, formats, *shape, rows) + value)
        for address, contents in buffers.items():
            runner.stdin.write(struct.pack("2q", address, len(contents)) + contents)
        runner.stdin.flush()
        for address, before in buffers.items():
            after = runner.stdout.read(len(before))
            if len(after) != len(before):
                self._runners.pop(name).communicate()
                self._log.seek(0)
                raise SanitizerReport(self._log.read().decode(errors="replace"))
            if after != before:
                ctypes.memmove(address, after, len(after))
