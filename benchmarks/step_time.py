"""Step time as a ratio to plain PyTorch: CPU time on one thread, the median of paired ratios."""

from __future__ import annotations

import argparse
import statistics
import time

import torch
from variants import VARIANTS, print_table
from workloads import WORKLOADS

import gradsan

SECONDS_PER_SAMPLE = 0.05
WARM_UP_STEPS = 4  # the default audit, and one more
TIMED = {**VARIANTS, "watch": gradsan.watch, "heal": lambda: gradsan.watch(heal=True)}


def seconds(workload: str, variant: str, repeats: int) -> float:
    """On a new model, so that every sample computes the same numbers. Trained for long, a workload may reach NaN."""
    torch.manual_seed(0)
    step = WORKLOADS[workload]()
    with TIMED[variant]():
        for _ in range(WARM_UP_STEPS):
            step()
        start = time.process_time()
        for _ in range(repeats):
            step()
        return (time.process_time() - start) / repeats


def row(name: str, variants: list[str], pairs: int) -> list[str]:
    repeats = max(1, round(SECONDS_PER_SAMPLE / seconds(name, "plain", 5)))
    plain, cells = [], []
    for variant in variants:
        ratios = []
        for pair in range(pairs):
            order = ("plain", variant) if pair % 2 else (variant, "plain")
            times = {each: seconds(name, each, repeats) for each in order}
            ratios.append(times[variant] / times["plain"])
            plain.append(times["plain"])
        cells.append(f"{statistics.median(ratios):.2f}")
    return [name, f"{statistics.median(plain) * 1000:.1f} ms", *cells]


def main() -> None:
    compared = [name for name in VARIANTS if name != "plain"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="+", choices=compared, default=compared)
    parser.add_argument("--pairs", type=int, default=21)
    args = parser.parse_args()
    torch.set_num_threads(1)
    rows = [row(name, args.variants, args.pairs) for name in args.workloads]
    print_table(["step time", "plain", *args.variants], rows)


if __name__ == "__main__":
    main()
