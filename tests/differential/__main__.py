"""Holds nnsched against ONNX Runtime and LiteRT on random graphs, and prints each graph that differs."""

import argparse
import gc
import sys
import time

import tests.conftest  # noqa: F401  # It has this process compile its own kernels.
from tests.differential.comparison import FORMATS, disagreement, open_runtimes


def differing(format_, seeds, runtimes):
    failed, start = [], time.monotonic()
    for count, seed in enumerate(seeds, 1):
        if found := disagreement(format_, seed, runtimes):
            failed.append(seed)
            print(f"{found}\n", flush=True)
        if count % 100 == 0 or count == len(seeds):
            rate = count / (time.monotonic() - start)
            print(f"{format_}: {len(failed)} of {count} differ, at {rate:.1f} graphs a second", flush=True)
    print(f"{format_}: the seeds that differ are", *failed or ["none"])
    return failed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.differential", description=__doc__)
    parser.add_argument("--seeds", nargs="+", required=True, help="seeds, or ranges such as 0:1000")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    bounds = [list(map(int, each.split(":"))) for each in options.seeds]
    seeds = [seed for each in bounds for seed in (range(*each) if len(each) > 1 else each)]
    gc.set_threshold(50_000)  # Graphs are many small objects, and collecting them often is slow.
    with open_runtimes() as runtimes:
        failed = [differing(format_, seeds, runtimes) for format_ in options.formats]
    return any(failed)


if __name__ == "__main__":
    sys.exit(main())
