"""Races clip and AdamW in bf16 against torch's clip and fused AdamW, and against a plain copy.

On a GPU, wall times come from CUDA events.
"""

import argparse
import gc
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from harness import parse, wall_and_host_times
from page import machine
from steppers import ENTRANTS, Stepper

from amp_kit.bench.memory import measure_peak
from amp_kit.bench.timing import milliseconds

OURS, TORCH, COPY = "amp_kit", "torch fused", "copy"
NEEDED_BYTES = 40  # a parameter, with both contenders and their starting weights in memory
LONGEST_COPY = 2**28  # elements: far more than any cache holds


class Case(NamedTuple):
    shapes: list[tuple[int, ...]]
    speed: float  # the target against torch
    share_of_copy: float | None = None


def gpt2(width: int, layers: int, vocabulary: int = 50257) -> list[tuple[int, ...]]:
    matrices = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*matrices, *[(rows,) for rows, _ in matrices], *[(width,)] * 4]
    return [(vocabulary, width), (1024, width), *block * layers, (width,), (width,)]


CASES = {
    "GPT-2": Case(gpt2(768, 12), 1.3, 0.9),
    "GPT-2 XL": Case(gpt2(1600, 48), 1.3, 0.9),
    "LoRA": Case([(16, 4096)] * 448, 3.0),
}
TINY = {"tiny": Case(gpt2(8, 1, 16), 1.3, 0.9)}


def warmed_up(name: str, weights: list[torch.Tensor]) -> Stepper:
    stepper = ENTRANTS[name].build(weights)
    for p in stepper.params:
        p.grad = torch.randn_like(p)
    for _ in range(3):  # the first compiles, and makes the state
        stepper.step()
    return stepper


def measure(case: Case, device: torch.device, rounds: int) -> None:
    weights = [torch.randn(shape, device=device) * 0.02 for shape in case.shapes]
    size = sum(weight.numel() for weight in weights)
    steppers, peaks = {}, {}
    for name in (OURS, TORCH):
        steppers[name], peaks[name] = measure_peak(partial(warmed_up, name, weights), device)
    ours, start = steppers[OURS], steppers[OURS].precise(steppers[OURS].params[-1])
    del weights
    source = torch.randn(min(size, LONGEST_COPY), device=device)
    tasks: dict[str, Callable[[], object]] = {name: each.step for name, each in steppers.items()}
    tasks[COPY] = partial(torch.empty_like(source).copy_, source)
    wall, host = wall_and_host_times(tasks, device, rounds, calls=10)
    if ours.precise(ours.params[-1]).equal(start):
        raise SystemExit("The timed steps were skipped, so their times mean nothing.")

    print(f"{size:,} parameters in {len(case.shapes)} tensors, median of {rounds} rounds")
    print(f"{'':14}{'wall ms':>9}{'min-max':>14}{'host ms':>9}{'peak MB':>9}")
    for name, peak in peaks.items():
        times = f"{milliseconds(wall[name].median):>9}{wall[name].spread:>14}"
        print(f"{name:14}{times}{milliseconds(host[name].median):>9}{peak / 1e6:9.0f}")
    bandwidth = 2 * source.nbytes / wall[COPY].median
    share = ENTRANTS[OURS].moved * size / wall[OURS].median / bandwidth
    gain = wall[TORCH].median / wall[OURS].median
    for text, value, target in (
        (f"the speed of a copy, which moves {bandwidth / 1e9:.0f} GB/s", share, case.share_of_copy),
        ("the speed of torch's", gain, case.speed),
    ):
        judged = ""
        if target and device.type == "cuda":
            judged = f" The target of {target}x is {'met' if value >= target else 'MISSED'}."
        print(f"The step runs at {value:.2f}x {text}.{judged}")


def report(device: torch.device, cases: dict[str, Case], rounds: int) -> None:
    print(machine(device))
    for name, case in cases.items():
        print(f"\n{name}")
        if device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
            needed = NEEDED_BYTES * sum(map(math.prod, case.shapes))
            if needed > torch.cuda.mem_get_info(device)[0]:
                print(f"Not run: it needs {needed / 1e9:.0f} GB of free memory.")
                continue
        measure(case, device, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--tiny", action="store_true", help="only to try this script")
    args = parse(parser)
    report(args.device, TINY if args.tiny else CASES, args.rounds)


if __name__ == "__main__":
    main()
