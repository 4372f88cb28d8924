"""The step of a rule that has a kernel: from a scaled half gradient to a new half weight."""

from collections import defaultdict
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from amp_kit._torch import PLAIN_TYPES
from amp_kit.ops import abi, dispatch, reference, validate
from amp_kit.ops.backend import launch
from amp_kit.ops.kernels.update import UpdateArgs
from amp_kit.ops.multi_tensor import scalar
from amp_kit.ops.table import Table
from amp_kit.parallel.shards import local, locals_of, note_writes
from amp_kit.rules import Rule
from amp_kit.rules.base import PLAIN_NUMBERS, Number
from amp_kit.step import kinds
from amp_kit.step.batch import Batch, Kind, Located, kernel_columns, rows_in
from amp_kit.step.gradients import Gradients
from amp_kit.step.judge import Judge
from amp_kit.step.plan import Plan, Reading
from amp_kit.step.slot import Slot
from amp_kit.step.stepper import Closure, Stepper, check_weight


class FusedStepper(Stepper):
    def __init__(
        self, optimizer: Optimizer, gradients: Gradients, judge: Judge, rule: Rule
    ) -> None:
        super().__init__(optimizer, gradients, judge)
        self._rule = rule
        self._tables: dict[Batch, tuple[Table, list[int]]] = {}  # with the groups in each
        self._loose: dict[tuple[Kind, int, torch.device], list[Slot]] = {}  # of this step
        self._settings: list[Any] = []  # likewise, for each group

    def step(self, closure: Closure | None) -> tuple[Any, Tensor]:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._gradients.collect()
        reading = self._ready()
        verdict = self._judge.decide(self._judge.examine(reading), final=True)
        self._apply(reading, verdict)
        self._rule.note_step(self._optimizer.param_groups, verdict)
        return loss, verdict

    def _ready(self) -> Reading:
        """Does all that may be refused, before the verdict counts the step."""
        reading = self._read()
        self._loose = self._loose_rows(reading)
        if any(each.odd for each in reading.located):
            reading = reading._replace(located=list(map(_regularized, reading.located)))
        self._settings = [self._rule.settings(group) for group in self._optimizer.param_groups]
        return reading

    def _apply(self, reading: Reading, verdict: Tensor) -> None:
        """All that a step does after its verdict."""
        settings = self._settings
        for (kind, group, device), slots in self._loose.items():
            params = [slot.param for slot in slots]
            columns = self._columns(kind, slots)
            dispatch.run(kind.kernel, columns, update_args(verdict, [settings[group]], device))
            note_writes(params)
        for each in reading.located:
            self._update(each, verdict, settings)

    def _update(self, located: Located, verdict: Tensor, settings: list[Any]) -> None:
        batch, kernel = located.batch, located.batch.kind.kernel
        table, groups = self._tables[batch]
        args = update_args(verdict, [settings[group] for group in groups], batch.device)
        for code, addresses in located.addresses.items():
            if launch(table, code | (kernel.codes or 0), addresses, args):
                continue
            columns, rows = located.columns(self._optimizer.state), rows_in(addresses)
            for group, own in zip(groups, args.settings, strict=True):
                in_group = [row for row in rows if batch.members[row].group == group]
                reference.run(kernel, columns, in_group, args._replace(settings=[own]))
        note_writes(located.weights_with_gradients())

    def _loose_rows(self, reading: Reading) -> dict[tuple[Kind, int, torch.device], list[Slot]]:
        """Checked now, so that a refusal comes before any weight has moved."""
        alike = defaultdict(list)
        for _, (slot, group) in reading.loose_with_gradients():
            kind = self._prepare(slot, self._optimizer.param_groups[group])
            assert kind is not None
            validate.check_row(kind.kernel, self._columns(kind, [slot]), 0)
            alike[kind, group, local(slot.param).device].append(slot)
        return alike

    def _columns(self, kind: Kind, slots: list[Slot]) -> abi.Columns:
        grads = [slot.param.grad for slot in slots]
        return kernel_columns(kind, slots, grads, self._optimizer.state)

    def _needs_of_groups(self) -> object:
        rule, groups = self._rule, self._optimizer.param_groups
        return [(rule.moments_in_use(group), rule.counts_steps(group)) for group in groups]

    def _prepare(self, slot: Slot, group: dict[str, Any]) -> Kind | None:
        state_dtype = self._judge.recipe.state_dtype
        return kinds.prepare(self._optimizer, self._rule, state_dtype, slot, group)

    def _adopt(self, plan: Plan) -> None:
        self._tables, numbers = {}, len(self._rule.example)
        for batch in plan.batches:
            groups = list(dict.fromkeys(member.group for member in batch.members))
            starts = {group: numbers * place for place, group in enumerate(groups)}
            batch.rows[:, abi.SETTINGS] = [starts[member.group] for member in batch.members]
            table = Table(batch.kind.kernel, batch.device, batch.rows)
            self._tables[batch] = table, groups
            plan.tables.append(table)


def update_args(verdict: Tensor, settings: list[Any], device: torch.device) -> UpdateArgs:
    if not PLAIN_NUMBERS.issuperset(map(type, chain.from_iterable(settings))):
        settings = [each._make(map(_on, repeat(device), each._fields, each)) for each in settings]
    return UpdateArgs(verdict.to(device, reference.widest_dtype(device)), settings)


def _on(device: torch.device, name: str, setting: Number) -> Number:
    """Kernels read raw memory, so any tensor but a plain fp32 number there is copied."""
    if not isinstance(setting, Tensor):
        return setting
    validate.check_readable(setting, name)
    usual = (Tensor, torch.float32, device, 0, False)
    if (type(setting), setting.dtype, setting.device, setting.dim(), setting.is_neg()) == usual:
        return setting
    return scalar(name, setting, device)


def _regularized(located: Located) -> Located:
    """With a dense copy, laid out like its weight, of each gradient that no kernel can take."""
    grads, weights = list(located.grads), locals_of(located.batch.params)
    for row in located.odd:
        check_weight(located.batch.slots[row])
        grad = grads[row]
        validate.check_tensor(grad, row)
        plain = type(grad) in PLAIN_TYPES and grad.layout == torch.strided
        dtype = grad.dtype if plain and grad.dtype in abi.PLAIN_CODES else torch.float32
        values = grad if plain else reference.dense(grad)
        grads[row] = torch.empty_like(weights[row], dtype=dtype).copy_(values)
    return located.batch.locate(grads)
