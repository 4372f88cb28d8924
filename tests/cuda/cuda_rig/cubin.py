"""What a cubin says about its kernels, and the instructions in it."""

import ctypes
import importlib.metadata
import re
import struct
import subprocess
from typing import NamedTuple

_SIZED = 4  # the one form of attribute that has a payload
_MAX_THREADS, _PARAMETER, _LARGE_PARAMETER = 0x05, 0x17, 0x45


class Signature(NamedTuple):
    parameters: list[tuple[int, int]]  # offset and size, in order
    max_threads: int


def read_at(address):
    """The driver is given no length, and finds it in the ELF header."""
    header = ctypes.string_at(address, 64)
    assert header[:4] == b"\x7fELF"
    segments, sections = struct.unpack_from("2Q", header, 32)
    segment_bytes, segment_count, section_bytes, section_count = struct.unpack_from(
        "4H", header, 54
    )
    ends = segments + segment_bytes * segment_count, sections + section_bytes * section_count
    return ctypes.string_at(address, max(ends))


def architecture(image):
    (flags,) = struct.unpack_from("I", image, 48)
    return (flags >> 8 if image[8] >= 8 else flags) & 0xFF  # it moved in version 8 of the format


def signatures(image):
    (table,) = struct.unpack_from("Q", image, 40)
    size, count, names = struct.unpack_from("3H", image, 58)
    headers = [struct.unpack_from("I20xQQ", image, table + i * size) for i in range(count)]
    found = {}
    for name_at, start, length in headers:
        name = image[headers[names][1] + name_at :].partition(b"\0")[0].decode()
        if name.startswith(".nv.info."):
            found[name.removeprefix(".nv.info.")] = _signature(image[start : start + length])
    return found


def _signature(attributes):
    parameters, max_threads = {}, 1024
    while attributes:
        form, kind, length = struct.unpack_from("BBH", attributes)
        if kind == _PARAMETER:
            ordinal, offset, packed = struct.unpack_from("HHI", attributes, 8)
            parameters[ordinal] = offset, packed >> 18
        elif kind == _LARGE_PARAMETER:
            ordinal, offset, packed = struct.unpack_from("HHI", attributes, 8)
            parameters[ordinal] = offset, packed & 0xFFFF
        elif kind == _MAX_THREADS:
            (max_threads,) = struct.unpack_from("I", attributes, 4)
        attributes = attributes[4 + (length if form == _SIZED else 0) :]
    return Signature([parameters[i] for i in range(len(parameters))], max_threads)


def disassemble(path):
    files = importlib.metadata.files("nvidia-cuda-nvdisasm")
    (tool,) = (file.locate() for file in files if file.name == "nvdisasm")
    return subprocess.check_output([tool, "--print-code", path], text=True)


def loops(listing):
    """The text from each label to each later branch back to it."""
    labels = {match[1]: match.end() for match in re.finditer(r"^(\.L_\w+):", listing, re.M)}
    for branch in re.finditer(r"\bBRA\b.*`\((\.L_\w+)\)", listing):
        if labels.get(branch[1], len(listing)) < branch.start():
            yield listing[labels[branch[1]] : branch.start()]
