"""Whatever a user passes gives the right result, or a clear error with nothing written."""

import contextlib
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode

from amp_kit import ops

from . import kinds
from .helpers import assert_same_rows, cloned
from .kinds import READ_ONLY, REFUSED, WRITABLE, make, matrix, values_of
from .test_updates import FULL_ADAM, FULL_SGD


@contextlib.contextmanager
def refused(device, match):
    """Gives a good tensor to put in the same list, and checks that it was left alone."""
    bystander = matrix(device)
    with pytest.raises((TypeError, ValueError), match=match):
        yield bystander
    assert torch.equal(bystander, matrix(device))


def assert_updates_like_plain_tensors(grad, weight):
    for rule in (FULL_ADAM, FULL_SGD):
        plain = rule.row(values_of(grad), values_of(weight))
        row = [grad, weight, *rule.row(plain[0], plain[1].to(weight.dtype))[2:]]
        rule.step([row, plain])
        torch.testing.assert_close(values_of(weight), plain[1])


@pytest.mark.parametrize("kind", [*WRITABLE, *READ_ONLY])
def test_unusual_tensors_are_read(device, kind):
    x, output = make(kind, device), matrix(device)
    expected = values_of(x)
    for order in (2, 3, math.inf):
        norm = ops.multi_tensor_norm([x], order)
        assert not norm.requires_grad
        assert norm.item() == pytest.approx(expected.norm(order).item())
    assert ops.multi_tensor_axpby(2, [x], 1, [x], [output]) == 0
    assert torch.equal(output, 3 * expected)
    assert_updates_like_plain_tensors(x, matrix(device))


@pytest.mark.parametrize("kind", WRITABLE)
def test_unusual_tensors_are_written(device, kind):
    x = make(kind, device)
    assert ops.multi_tensor_unscale_([matrix(device), x], 2) == 0
    assert torch.equal(values_of(x), matrix(device) / 2)
    assert ops.multi_tensor_scale([matrix(device)], [x], 3) == 0
    assert torch.equal(values_of(x), matrix(device) * 3)
    assert_updates_like_plain_tensors(matrix(device), x)


@pytest.mark.parametrize("kind", [*READ_ONLY, *REFUSED])
def test_bad_outputs_are_refused(device, kind):
    x, message = make(kind, device), (READ_ONLY | REFUSED)[kind][1]
    with refused(device, message) as good:
        ops.multi_tensor_scale([good, matrix(device)], [good, x], 2)
    with refused(device, message) as good:
        rows = [FULL_ADAM.row(matrix(device), weight) for weight in (good, matrix(device))]
        rows[1][1] = x
        FULL_ADAM.step(rows)


@pytest.mark.parametrize("kind", REFUSED)
def test_bad_inputs_are_refused(device, kind):
    x, message = make(kind, device), REFUSED[kind][1]
    with refused(device, message):
        ops.multi_tensor_norm([x])
    with refused(device, message) as good:
        ops.multi_tensor_unscale_([x, good], 2)
    with refused(device, message) as good:
        ops.multi_tensor_axpby(1, [good, matrix(device)], 1, [good, x], [good, matrix(device)])


@pytest.mark.parametrize("column", range(3, 7))
def test_freed_optimizer_state_is_refused(device, column):
    with refused(device, "freed") as good:
        rows = [FULL_ADAM.row(matrix(device), weight) for weight in (good, matrix(device))]
        rows[1][column].untyped_storage().resize_(0)
        FULL_ADAM.step(rows)


def test_conjugate_views_and_sparse_tensors_are_unscaled_in_place(device):
    conjugate = torch.tensor([2 + 4j], device=device).conj()
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 6.0], (2,), check_invariants=True).to(device)
    assert ops.multi_tensor_unscale_([conjugate, sparse], 2) == 0
    assert conjugate.resolve_conj().tolist() == [1 - 2j]
    assert sparse.to_dense().tolist() == [0, 4]
    imaginary_inf = torch.tensor([complex(1, math.inf)], device=device)
    assert ops.multi_tensor_unscale_([imaginary_inf], 2) == 1


def test_rows_whose_tensors_do_not_match_are_refused(device):
    x = matrix(device)
    cases = [(x[:2], "shape"), (x.flatten(), "shape"), (x.T, "shape"), (x * 1j, "complex")]
    if device.type != "cpu":
        cases.append((x.cpu(), "device"))
    for output, message in cases:
        with refused(device, message) as good:
            ops.multi_tensor_scale([good, matrix(device)], [good, output], 2)
    with refused(device, "inputs has 2, outputs has 1") as good:
        ops.multi_tensor_scale([good, x], [good], 2)
    with refused(device, r"pass \[tensor\]") as good:
        ops.multi_tensor_unscale_(good, 2)


def test_a_list_may_span_devices(device):
    if device.type == "cpu":
        pytest.skip("needs a second device")
    tensors = [torch.tensor([6.0]), torch.tensor([8.0], device=device)]
    assert ops.multi_tensor_unscale_(tensors, 2) == 0
    assert ops.multi_tensor_norm(tensors) == 5
    tensors[1].fill_(math.inf)
    assert ops.multi_tensor_unscale_(tensors, 2) == 1


def test_bad_numbers_are_refused(device):
    tensors = [torch.ones(2), torch.tensor(1j), torch.ones((), device="meta")]
    freed, fake = torch.ones(1), FakeTensorMode().from_tensor(torch.ones(1))
    freed.untyped_storage().resize_(0)
    for scale in (0, -1, math.nan, math.inf, "2", None, *tensors, freed, fake):
        with refused(device, "scale") as good:
            ops.multi_tensor_unscale_([good], scale)
    for order in (0, -1, math.nan, "fro"):
        with refused(device, "norm_type") as good:
            ops.multi_tensor_norm([good], order)


@pytest.mark.parametrize("kind", ["parameter", "double", "with gaps", "subclass", "wrapper", "coo"])
def test_a_tensor_listed_twice_is_refused(device, kind):
    x = make(kind, device)
    with refused(device, "shares memory") as good:
        ops.multi_tensor_unscale_([good, x, x], 2)


@settings(max_examples=100)
@given(data=st.data(), largest_step=st.sampled_from([1, 3]))
def test_exactly_the_views_that_clash_are_refused(device, data, largest_step):
    def draw_slice(size):
        start, step = data.draw(st.integers(0, 24)), data.draw(st.integers(1, largest_step))
        return range(start, start + size * step, step)

    reads, writes = [], []
    for size in data.draw(st.lists(st.integers(0, 5), min_size=1, max_size=3)):
        reads.append(draw_slice(size))
        writes.append(reads[-1] if data.draw(st.booleans()) else draw_slice(size))
    clash = any(
        set(write) & set(other) and not (i == j and write == other)
        for i, write in enumerate(writes)
        for j, pair in enumerate(zip(reads, writes, strict=True))
        for other in pair
    )
    memory = torch.arange(40.0, device=device)
    expected = memory.clone()
    views = [[memory[r.start : r.stop : r.step] for r in ranges] for ranges in (reads, writes)]
    if clash:
        with pytest.raises(ValueError, match="shares memory"):
            ops.multi_tensor_scale(*views, -1)
    else:
        ops.multi_tensor_scale(*views, -1)
        for read, write in zip(reads, writes, strict=True):
            expected[list(write)] = -torch.tensor(read, dtype=torch.float32, device=device)
    assert torch.equal(memory, expected)


def test_the_columns_of_a_matrix_are_not_compared_in_pairs(device, monkeypatch):
    comparisons = mock.Mock(wraps=np.shares_memory)
    monkeypatch.setattr(np, "shares_memory", comparisons)
    matrix = torch.ones(3, 2000, device=device)
    columns = list(matrix.unbind(1))
    ops.multi_tensor_scale(columns, columns, 2)
    assert matrix.eq(2).all() and comparisons.call_count <= len(columns)
    with pytest.raises(ValueError, match="shares memory"):
        ops.multi_tensor_unscale_([*columns, matrix[1, 5:8]], 2)


def test_an_output_with_interleaved_dimensions_is_refused_only_if_they_collide(device):
    memory = torch.ones(20, device=device)
    ops.multi_tensor_unscale_([memory.as_strided((3, 2), (2, 3))], 2)
    assert (memory == 0.5).sum() == 6
    with refused(device, "share memory") as good:
        ops.multi_tensor_unscale_([good, memory.as_strided((3, 2), (2, 4))], 2)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


CONTEXTS = {
    "default double": lambda device: default_dtype(torch.float64),
    "default bf16": lambda device: default_dtype(torch.bfloat16),
    "default device": lambda device: torch.device("meta"),
    "inference mode": lambda device: torch.inference_mode(),
    "autocast bf16": lambda device: torch.autocast(device.type, torch.bfloat16),
    "autocast fp16": lambda device: torch.autocast(device.type, torch.float16),
}


@pytest.mark.parametrize("context", CONTEXTS)
def test_global_settings_change_nothing(device, context):
    def results(context):
        xs = [matrix(device).half(), matrix(device).bfloat16(), kinds.make("with gaps", device)]
        rows = {"adam": [FULL_ADAM.row(x, x.clone()) for x in xs]}
        rows["sgd"] = [FULL_SGD.row(x, x.clone()) for x in xs]
        with context:
            found = [ops.multi_tensor_unscale_(xs, 1.001)]
            found += [ops.multi_tensor_norm(some, p) for p in (2, 3) for some in (xs, [])]
            FULL_ADAM.step(rows["adam"])
            FULL_SGD.step(rows["sgd"])
        return cloned(found + [x for row in rows["adam"] + rows["sgd"] for x in row])

    assert_same_rows(results(CONTEXTS[context](device)), results(contextlib.nullcontext()))


@pytest.mark.parametrize("mode", ["fake", "functionalize", "grad"])
def test_real_tensors_inside_a_tracing_mode_are_refused(device, mode):
    def call(_):
        return ops.multi_tensor_unscale_([good], 2)

    with refused(device, "FakeTensorMode and torch.func") as good:
        if mode == "fake":
            with FakeTensorMode(allow_non_fake_inputs=True):
                call(None)
        else:
            getattr(torch.func, mode)(call)(torch.ones(()))
