"""All that loads the models and optimizers that 0.1.0 pickled whole.

Those pickles name its modules and classes. Each name here is either what took its place, or a
record that only holds the old state until `_Setup.migrate` has read it.
"""

import dataclasses
import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch import nn

from amp_kit.formats import HALF_DTYPES
from amp_kit.model import forward
from amp_kit.model.casts import Casts
from amp_kit.model.forward import ConvertedFunction, Forward
from amp_kit.policy import Policy
from amp_kit.recipe import Recipe
from amp_kit.step.conversion import Conversion
from amp_kit.step.ddp import BeforeForward
from amp_kit.step.loss_scale import LossScale
from amp_kit.step.model_state import AfterSave, BeforeLoad
from amp_kit.step.optimizer import AMPOptimizer
from amp_kit.step.skips import NonFiniteError, StepReport
from amp_kit.step.slot import Home, slot_of


class _Record:
    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)


class _Setup(_Record):
    """What optimizers that were converted together had in common."""

    def migrate(self, state: dict[str, Any]) -> dict[str, Any]:
        """From the state of an optimizer of 0.1.0, that of today's."""
        params = [p for group in state["inner"].param_groups for p in group["params"]]
        fp16 = any(p.dtype == torch.float16 for p in params)
        recipe = Recipe(
            Policy(masters=self.masters.storage),
            torch.float16 if fp16 else torch.bfloat16,
            self.scaler,
            self.max_grad_norm,
            self.max_skipped_steps,
            fp32_grads=self.accumulator is not None,
            state_dtype=self.state_dtype,
        )
        known = next((slot.conversion for slot in map(slot_of, self.homes) if slot), None)
        conversion = known or Conversion(recipe)
        slots = []
        for p in dict.fromkeys([*params, *self.masters._slots]):
            master = getattr(self.masters._slots.get(p), "master", None)
            master = master if p.dtype in HALF_DTYPES else None
            split = master is not None and master.dtype == torch.int16
            slot = {"param": p, "home": self.homes.get(p), "master": master}
            slots.append(slot | {"format": "split" if split else "fp32"})
        parts = {"conversion": conversion, "recipe": recipe, "guards": self.guards}
        return state | parts | {"slots": slots, "stand_ins": []}


class _Redirect(functools.partial[Any]):
    """In an optimizer that pickled all its attributes. The new wrapper replaces it."""


def _migrate_forward(self: Forward, target: Any, casts: Casts, override: Any) -> None:
    """A `Forward` held its casts, and only a model's own knew of autocast."""
    if not isinstance(target, nn.Module):
        self.__class__ = ConvertedFunction
        self.__setstate__({"function": target, "casts": casts})
        return
    if casts.autocast in HALF_DTYPES and casts.operands is not None:
        casts.operands.autocast, casts.operands.outputs = casts.autocast, casts.outputs
    self.__setstate__({"module": target, "override": override})
    if casts.inputs in HALF_DTYPES and casts.outputs is not None:
        casts = dataclasses.replace(casts, rounds_for_model=True)
    # Pickle goes on to add the module's stored attributes.
    forward.install(target, casts, is_root=casts.outputs is not None or casts.inputs in HALF_DTYPES)


Forward.migrate = _migrate_forward  # type: ignore[attr-defined]

_NAMES: dict[str, dict[str, Any]] = {
    "optim": {},
    "optim.accumulator": {"Accumulator": _Record},
    "optim.loss_scale": {"LossScale": LossScale},
    "optim.masters": {"Masters": _Record, "Slot": _Record},
    "optim.model_state": {"_AfterSave": AfterSave, "_BeforeLoad": lambda _: BeforeLoad(None, {})},
    "optim.optimizer": {"AMPOptimizer": AMPOptimizer},
    "optim.setup": {"Setup": _Setup, "Home": Home},
    "optim.skips": {"NonFiniteError": NonFiniteError, "StepReport": StepReport},
    "optim.wrapper": {"_Redirect": _Redirect},
    "parallel.ddp_sums": {"before_forward": BeforeForward()},
}

for _name, _members in _NAMES.items():
    _module = sys.modules[f"amp_kit.{_name}"] = ModuleType(f"amp_kit.{_name}", __doc__)
    vars(_module).update(_members, __path__=[])
