"""Which backend runs, and what happens when one is missing."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from amp_kit import ops
from amp_kit.ops import backend, cpu, reference
from amp_kit.ops.kernels.norm import NORM, NormArgs

from .helpers import FLOATS, assert_same_rows, noise
from .test_updates import FULL_ADAM, FULL_SGD, RULES, new_row

CPU = torch.device("cpu")
needs_extension = pytest.mark.skipif(cpu.extension is None, reason="the extension is not built")


@pytest.fixture(autouse=True)
def _nothing_chosen_yet(monkeypatch):
    monkeypatch.delenv("AMP_KIT_BACKEND", raising=False)
    monkeypatch.delenv("AMP_KIT_CPU_ISA", raising=False)
    monkeypatch.setattr(backend, "_choices", {})


def test_dense_tensors_never_take_the_reference_path_of_a_native_backend(device):
    dense = torch.ones(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)

    def use_every_kernel():
        for dtype in FLOATS:
            xs = [x.to(dtype, copy=True) for x in (dense, dense[0, 0, 0, 0], dense[:0])]
            ops.multi_tensor_unscale_(xs, 2)
            ops.multi_tensor_norm(xs)
            for rule in (FULL_ADAM, FULL_SGD):
                rule.step([new_row(rule, x.float(), dtype) for x in xs])

    use_every_kernel()  # a CUDA kernel is compared with the reference at its first use
    with mock.patch.object(reference, "run", wraps=reference.run) as spy:
        use_every_kernel()
    assert spy.called == (backend.choose(device).native is None)


@needs_extension
def test_updates_have_the_same_bits_on_every_instruction_set(device, monkeypatch):
    if device.type != "cpu" or backend.choose(device).native is None:
        pytest.skip("compares the CPU kernels")

    def results():
        found = []
        for rule in RULES:
            rows = [
                [noise(85, 1, dtype), *new_row(rule, noise(85, 2), dtype)[1:]] for dtype in FLOATS
            ]
            for _ in range(3):
                rule.step(rows, factor=0.3)
            found += [x for row in rows for x in row]
        return found

    ours = results()
    monkeypatch.setattr(backend, "CpuBackend", lambda isa: cpu.CpuBackend("portable"))
    backend._choices.clear()
    assert_same_rows(ours, results())


@needs_extension
def test_the_default_is_the_widest_instruction_set():
    by_torch = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability())
    widest_first = [x for x in ("avx512", "avx2", "neon", "portable") if x in cpu.extension.ISAS]
    assert by_torch is None or by_torch in widest_first
    assert backend.choose(CPU).native.target == widest_first[0]


def test_the_reference_can_be_forced(monkeypatch):
    monkeypatch.setenv("AMP_KIT_BACKEND", "reference")
    assert backend.choose(CPU) == (None, "AMP_KIT_BACKEND=reference is set.")


@pytest.mark.parametrize(
    ("name", "value", "meant"),
    [
        ("AMP_KIT_BACKEND", "nativ", "native"),
        pytest.param("AMP_KIT_CPU_ISA", "portabel", "portable", marks=needs_extension),
    ],
)
def test_a_misspelt_variable_is_refused(monkeypatch, name, value, meant):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}.*Did you mean '{meant}'"):
        ops.multi_tensor_norm([torch.ones(1)])


def test_a_device_without_kernels_falls_back_quietly_unless_native_is_forced(monkeypatch):
    assert backend.choose(torch.device("mps")) == (None, "there are no native kernels for mps.")
    monkeypatch.setenv("AMP_KIT_BACKEND", "native")
    with pytest.raises(RuntimeError, match="no native kernels for mps"):
        backend.choose(torch.device("mps"))


WITHOUT_EXTENSION = """
import os, sys, warnings
sys.modules["amp_kit.ops._cpu"] = None
import torch
from amp_kit import ops

x = torch.tensor([6.0, 8.0])
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    ops.multi_tensor_unscale_([x], 2)
    print(ops.multi_tensor_norm([x]).item(), *(warning.message for warning in caught), sep="\\n")
os.environ["AMP_KIT_BACKEND"] = "native"
ops.multi_tensor_norm([x])
"""


def test_a_new_process_without_the_extension_warns_once_or_raises_if_native_is_forced():
    done = subprocess.run([sys.executable, "-c", WITHOUT_EXTENSION], capture_output=True, text=True)
    norm, warning = done.stdout.splitlines()
    assert norm == "5.0"
    assert "did not load" in warning and "reinstall" in warning
    assert "RuntimeError: AMP_KIT_BACKEND=native is set" in done.stderr


@needs_extension
@pytest.mark.parametrize(
    "change",
    [{0: "sse9"}, {1: "lion"}, {3: bytes(31)}, {4: bytes(8)}, {5: bytes(8)}],
    ids=["isa", "kernel", "rows", "addresses", "args"],
)
def test_the_extension_refuses_a_launch_from_another_version(change):
    args = NORM.pack(NormArgs(torch.empty(1, dtype=torch.float64), 2))
    launch = dict(enumerate(["portable", "norm", 1, b"", b"", args, 1]))
    cpu.extension.launch(*launch.values())
    with pytest.raises(RuntimeError, match="reinstall"):
        cpu.extension.launch(*(launch | change).values())
