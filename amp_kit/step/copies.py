"""What a copy or a pickle of an optimizer holds for each weight, and its model's copy does not."""

from typing import Any

from torch import Tensor

from amp_kit import formats
from amp_kit.step.conversion import Conversion
from amp_kit.step.exchange import Exchange
from amp_kit.step.slot import Home, Slot


def weights_state(
    listed: list[Tensor], exchange: Exchange, conversion: Conversion
) -> dict[str, Any]:
    """`listed` are what the groups hold, and those are stand-ins in the middle of a step."""
    weights = list(map(exchange.weight_for, listed))
    return {
        "slots": [_slot_state(conversion.passing_slot(p)) for p in weights],
        "stand_ins": [
            (p, shown) for p, shown in zip(weights, listed, strict=True) if p is not shown
        ],
    }


def _slot_state(slot: Slot) -> dict[str, Any]:
    slot.follow_cast()
    return {
        "param": slot.param,
        "home": slot.home and tuple(slot.home),
        "format": slot.format.master_option,
        "master": slot.master,
    }


def restore_weights(state: dict[str, Any], conversion: Conversion) -> None:
    for saved in state["slots"]:
        slot = conversion.slot(saved["param"])
        slot.home = saved["home"] and Home(*saved["home"])
        if saved["master"] is not None:
            slot.format = formats.for_weight(saved["format"], slot.param.dtype)
            slot.master = saved["master"]
    Exchange(state["inner"]).replace({id(shown): p for p, shown in state["stand_ins"]})
