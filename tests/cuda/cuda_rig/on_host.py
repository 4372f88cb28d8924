"""The production launcher on CPU tensors, with kernels.cu compiled for the host."""

import contextlib
import ctypes
import functools
import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from amp_kit.ops import backend
from amp_kit.ops.cuda import backend as cuda_backend
from amp_kit.ops.cuda.catalog import USUAL_PROGRAMS
from amp_kit.ops.kernels.update import Update

from . import build

KERNELS = {program.kernel.name: program.kernel for program in USUAL_PROGRAMS}


@functools.cache
def _library(name):
    # Without unique symbols, or the libraries would share the statics of device.h.
    flags = ["-O1", "-fno-gnu-unique", *build.SHARED]
    if isinstance(KERNELS[name], Update):  # every format inlined would take long to compile
        flags.append("-Dalways_inline=unused")
    return ctypes.CDLL(str(build.emulation_of(KERNELS[name], ["fibers.cpp"], flags)))


def parse_name(function):
    """The kernel's name, its formats, and whether the function is its upload."""
    kernel, formats, part = function.removeprefix("amp_kit_").rsplit("_", 2)
    return kernel, int(formats, 16), part == "upload"


def emulate(function, blocks, threads, value):
    """False if the launch does not fit the kernel."""
    kernel, formats, is_upload = parse_name(function)
    call = _library(kernel).emulate
    call.restype = ctypes.c_bool
    formats, size = ctypes.c_longlong(formats), ctypes.c_size_t(len(value))
    return call(is_upload, formats, blocks, threads, value, size)


class HostBackend(cuda_backend.CudaBackend):
    """Takes from its attributes what the launcher would ask torch.cuda."""

    def __init__(self, index=0):
        self.index, self.stream, self.capturing = index, 0, False
        self.noted_streams = []
        super().__init__(torch.device("cpu"))

    def _index(self):
        return self.index

    def _stream(self):
        return self.stream

    def _note_use(self, memory):
        self.noted_streams.append(self.stream)

    def is_capturing(self):
        return self.capturing


class EmulatedCuda(HostBackend):
    """Is its own driver and needs no NVRTC, which would take half a second for each format."""

    def __init__(self):
        driver = SimpleNamespace(
            architecture=90,
            current=contextlib.nullcontext,
            load=lambda image, names: names,
            launch=self._launch,
        )
        with mock.patch.object(cuda_backend, "Driver", lambda index: driver):
            super().__init__()
        self.target = "emulated_cuda"

    def _load_and_check(self, program):
        with mock.patch.object(cuda_backend, "load_or_compile", lambda *_: b""):
            return super()._load_and_check(program)

    def _launch(self, function, blocks, threads, stream, value):
        assert blocks > 0 and emulate(function, blocks, threads, value)


@contextlib.contextmanager
def emulating_cuda():
    """Meanwhile, CPU tensors go to the emulated CUDA kernels."""
    if sys.platform != "linux":
        pytest.skip("the emulation is built for Linux")
    with (
        mock.patch.dict(os.environ, AMP_KIT_BACKEND="native"),
        mock.patch.object(backend, "CpuBackend", lambda isa: EmulatedCuda()),
        mock.patch.object(backend, "_choices", {}),
    ):
        yield
