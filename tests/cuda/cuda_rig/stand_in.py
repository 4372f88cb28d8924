"""A stand-in for NVIDIA's driver, behind the real cuda-bindings. It runs launches in emulation.

It refuses what the driver's documentation forbids, and knows a kernel only from its cubin.
"""

import collections
import ctypes
import functools
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_uint, c_void_p
from typing import NamedTuple

from . import build, cubin
from .on_host import emulate

ARCHITECTURES = (90, 80)  # one for each device
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, INVALID_DEVICE, INVALID_CONTEXT = 1, 2, 3, 101, 201
NO_BINARY_FOR_GPU, INVALID_HANDLE, NOT_FOUND, UNKNOWN = 209, 400, 500, 999
_MAJOR, _MINOR = 75, 76

# As in cuda.h.
CALLS = {
    "cuInit": [c_uint],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent": [c_void_p],
    "cuCtxPopCurrent": [POINTER(c_void_p)],
    "cuModuleLoadData": [POINTER(c_void_p), c_void_p],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p],
}


class Context(NamedTuple):
    device: int


class Stream(NamedTuple):
    device: int


class Module(NamedTuple):
    device: int
    signatures: dict


class Function(NamedTuple):
    device: int
    name: str
    signature: cubin.Signature


class Launch(NamedTuple):
    function: Function
    blocks: int
    threads: int
    stream: int
    parameter: bytes

    def run(self):
        assert emulate(self.function.name, self.blocks, self.threads, self.parameter)


class _Refused(Exception):
    pass


def _require(condition, status):
    if not condition:
        raise _Refused(status)


class StandIn:
    def __init__(self):
        self.launches = []
        self.counts = collections.Counter()
        self.misuses = []
        self.fails = lambda name, count: False  # whether this call, counted from 0, is to fail
        self.failure = UNKNOWN
        self.run = Launch.run
        self._initialized = False
        self._objects, self._primary = {}, {}
        self._lock = threading.RLock()
        self._stacks = collections.defaultdict(list)

    @property
    def contexts(self):
        """The calling thread's stack."""
        return self._stacks[threading.get_ident()]

    def new(self, value):
        handle = (1 << 40) + 16 * len(self._objects)  # so that 32 bits cannot hold it
        self._objects[handle] = value
        return handle

    def answer(self, name, *args):
        with self._lock:
            self.counts[name] += 1
            if self.fails(name, self.counts[name] - 1):
                return self.failure
            try:
                _require(self._initialized or name == "cuInit", NOT_INITIALIZED)
                getattr(self, name)(*args)
            except Exception as error:  # none can cross the C code between here and the caller
                self.misuses.append(traceback.format_exc())
                return error.args[0] if isinstance(error, _Refused) else UNKNOWN
            return 0

    def _on_current_device(self, handle, kind):
        _require(self.contexts, INVALID_CONTEXT)
        found = self._objects.get(handle)
        _require(type(found) is kind and found.device == self._current_device(), INVALID_HANDLE)
        return found

    def _current_device(self):
        _require(self.contexts, INVALID_CONTEXT)
        return self._objects[self.contexts[-1]].device

    def cuInit(self, flags):
        _require(flags == 0, INVALID_VALUE)
        self._initialized = True

    def cuDeviceGet(self, device, ordinal):
        _require(0 <= ordinal < len(ARCHITECTURES), INVALID_DEVICE)
        device[0] = ordinal

    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = divmod(ARCHITECTURES[device], 10)
        value[0] = {_MAJOR: major, _MINOR: minor}[attribute]

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = self._primary.setdefault(device, self.new(Context(device)))

    def cuCtxPushCurrent(self, context):
        _require(type(self._objects.get(context)) is Context, INVALID_CONTEXT)
        self.contexts.append(context)

    def cuCtxPopCurrent(self, context):
        _require(self.contexts, INVALID_CONTEXT)
        context[0] = self.contexts.pop()

    def cuModuleLoadData(self, module, address):
        device, image = self._current_device(), cubin.read_at(address)
        _require(cubin.architecture(image) == ARCHITECTURES[device], NO_BINARY_FOR_GPU)
        module[0] = self.new(Module(device, cubin.signatures(image)))

    def cuModuleGetFunction(self, function, module, name):
        device, signatures = self._on_current_device(module, Module)
        _require(name.decode() in signatures, NOT_FOUND)
        function[0] = self.new(Function(device, name.decode(), signatures[name.decode()]))

    def cuLaunchKernel(self, handle, *rest):
        blocks, grid_y, grid_z, threads, block_y, block_z, _, stream, pointers, extra = rest
        function = self._on_current_device(handle, Function)
        if stream:
            self._on_current_device(stream, Stream)
        _require(
            0 < blocks < 2**31 and 0 < threads <= function.signature.max_threads, INVALID_VALUE
        )
        _require(grid_y == grid_z == block_y == block_z == 1 and not extra, INVALID_VALUE)
        parameter = b""
        for index, (offset, size) in enumerate(function.signature.parameters):
            parameter = parameter.ljust(offset, b"\0") + ctypes.string_at(pointers[index], size)
        _require(len(parameter) <= 32764, INVALID_VALUE)
        self.launches.append(Launch(function, blocks, threads, stream or 0, parameter))
        self.run(self.launches[-1])


class Library:
    """Loaded under the driver's own name, so that cuda-bindings finds it."""

    def __init__(self):
        self.driver = None  # between tests every call fails, as if there were no driver
        self._calls = {
            name.encode(): ctypes.CFUNCTYPE(c_int, *types)(functools.partial(self._answer, name))
            for name, types in CALLS.items()
        }
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._calls.get(name), c_void_p).value
        )
        path = build.gxx(["libcuda.cpp"], [*build.SHARED, "-Wl,-soname,libcuda.so.1"])
        hook = c_void_p.in_dll(ctypes.CDLL(str(path)), "find_call")
        hook.value = ctypes.cast(self._find, c_void_p).value

    def _answer(self, name, *args):
        return NOT_INITIALIZED if self.driver is None else self.driver.answer(name, *args)


@functools.cache
def library():
    """None where NVIDIA's driver is installed: a process can have only one."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Library()
    return None
