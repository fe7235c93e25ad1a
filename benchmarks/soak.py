"""The soak at length: `python -m benchmarks.soak [RUNS [SEED]]`. It fails if any promise is broken."""

import argparse

from tests.soak import soak

MOST_BLOCKS, MOST_BYTES = 1.02, 1.05
"""How far the second half of the soak may rise above the first."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=int, nargs="?", default=100_000)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--backend", choices=["asyncio", "trio"], default="asyncio")
    arguments = parser.parse_args()
    report = soak(arguments.runs, arguments.seed, arguments.backend)
    for outcome, count in report.outcomes.most_common():
        print(f"{count:8,} {outcome}")
    for name, statistics in report.devices.items():
        print(name, statistics)
    print("Python's blocks after each round:", *report.blocks)
    print("resident MiB after each round:", *(size >> 20 for size in report.resident_bytes))
    for sizes, most in ((report.blocks, MOST_BLOCKS), (report.resident_bytes, MOST_BYTES)):
        if sizes[-1] > most * max(sizes[: len(sizes) // 2]):
            raise SystemExit("memory is not level")


if __name__ == "__main__":
    main()
