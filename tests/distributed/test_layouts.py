"""Every mode on every layout trains as one plain fp32 process does, whichever rank overflows."""

from functools import partial

import pytest
import ranks
from layout_rig import MODES, Layout, assert_matches_one_process, train

OneBlock = partial(Layout, depth=1)
LAYOUTS = {
    "ddp-after": OneBlock(replicas=2),
    "fsdp-no-sync": OneBlock(shards=2, accumulate=2),
    "tp": OneBlock(slices=2),
    "hand": OneBlock(slices=2, tensor="hand"),
    "gpipe": Layout(stages=2),
}
# Each varies one of those. It takes a fused step, an optimizer's own, and one on fp32 weights.
VARIANTS = {
    "ddp-no-sync-views": OneBlock(replicas=2, accumulate=2, ddp={"gradient_as_bucket_view": True}),
    "hsdp": OneBlock(replicas=2, shards=2),
    "sp": OneBlock(slices=2, tensor="sequence"),
    "1f1b": Layout(stages=2, schedule="1F1B"),
    "interleaved": Layout(stages=2, schedule="Interleaved1F1B", chunks=2, depth=4),
}
# These share their code paths with those above, so fewer modes will do: one with half weights and
# a loss scale, and for some the exact one.
MIXED = {
    "fsdp-tp": OneBlock(shards=2, slices=2),
    "pp-tp": Layout(stages=2, slices=2, schedule="1F1B"),
    "hand-ddp": OneBlock(replicas=2, slices=2, tensor="ragged"),
}
MORE = {
    "ddp-before-4": OneBlock(replicas=4, ddp_first=True),
    "fsdp-4": OneBlock(shards=4),
    "tp-4": OneBlock(slices=4),
    "sp-4": OneBlock(slices=4, tensor="sequence"),
    "hand-4": OneBlock(slices=4, tensor="hand"),
    "fsdp-sp": OneBlock(shards=2, slices=2, tensor="sequence"),
    "1f1b-4": Layout(stages=4, schedule="1F1B", depth=4),
    "pp-hand": Layout(stages=2, slices=2, tensor="hand"),
    "pp-ddp": Layout(stages=2, replicas=2, schedule="1F1B"),
    "pp-fsdp": Layout(stages=2, shards=2, schedule="1F1B"),
    "zero-bubble": Layout(stages=2, schedule="InterleavedZeroBubble", chunks=2, depth=4),
    "zero-bubble-v": Layout(stages=2, schedule="ZBVZeroBubble", chunks=2, depth=4),
}
CASES = [(layout, mode) for layout in LAYOUTS for mode in MODES]
CASES += [(layout, "naive-bf16") for layout in VARIANTS]
CASES += [(layout, "naive-fp16") for layout in MIXED | MORE if not layout.endswith("-4")]
SLOW = [(layout, mode) for layout in VARIANTS for mode in ("O2-unfused", "O1")]
SLOW += [(layout, "naive-fp16") for layout in MORE if layout.endswith("-4")]
SLOW += [(layout, "O0") for layout in MIXED]
CASES += [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW]


@pytest.mark.parametrize(("layout", "mode"), CASES)
def test_matches_one_process(layout, mode):
    layout, mode = (LAYOUTS | VARIANTS | MIXED | MORE)[layout], MODES[mode]
    assert_matches_one_process(ranks.run(layout.world, train, layout, mode), layout, mode)
