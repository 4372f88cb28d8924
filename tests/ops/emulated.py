"""A backend whose kernels run in another process: tests/native/runner.cpp, under an emulator."""

import ctypes
import shlex
import struct
import subprocess

import numpy as np
import torch
from cuda_rig.memory import buffers_of

GUARD = b"\xa5" * 64


class EmulatedBackend(subprocess.Popen):
    target = "emulated_neon"

    def __init__(self, command):
        super().__init__(shlex.split(command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def is_capturing(self):
        return False

    def launch(self, table, formats, addresses, args):
        parts = table.rows.tobytes(), addresses, table.kernel.pack(args)
        arena, offsets = bytearray(b"".join(parts)), {}
        words = np.frombuffer(bytes(arena), np.int64).tolist()
        buffers = buffers_of(table, formats, addresses, args)
        for address, size in buffers.items():
            arena += GUARD + bytes((address - len(arena)) % 16)  # keeps its alignment
            offsets[address, size] = len(arena)
            arena += ctypes.string_at(address, size)
        arena += GUARD
        places = [8 * index for index, word in enumerate(words) if word in buffers]
        for place in places:
            address = words[place // 8]
            struct.pack_into("q", arena, place, offsets[address, buffers[address]])

        sizes = formats, torch.get_num_threads(), *map(len, parts), len(places), len(arena)
        name = table.kernel.name.encode()
        self.stdin.write(struct.pack(f"16s7q{len(places)}q", name, *sizes, *places))
        self.stdin.write(arena)
        self.stdin.flush()
        reply = self.stdout.read(len(arena))
        assert len(reply) == len(arena), "the runner died"

        for (address, size), start in offsets.items():
            end = start + size
            assert reply[end : end + len(GUARD)] == GUARD, "a write past the end of a tensor"
            if reply[start:end] != arena[start:end]:
                ctypes.memmove(address, reply[start:end], size)
