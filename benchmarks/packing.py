"""Prints the memory that each packing strategy needs, relative to the lower bound, and the packer's time.

    python -m benchmarks.packing FOLDER

The folder holds lists of blocks, as CSV files, and an index.csv with a first-fit total for each.
"""

import argparse
import csv
import random
import time
from pathlib import Path

from nnsched.memory.blocks import Block, lower_bound
from nnsched.memory.packing import pack_constant, pack_multi_axis, pack_single_axis
from nnsched.memory.validation import check_packing


def rows_of(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def read_blocks(path: Path) -> list[Block]:
    return [
        Block(int(row["size"]), int(row["start_of_life"]), int(row["end_of_life"])) for row in rows_of(path)
    ]


def short_lived(count: int) -> list[Block]:
    chance = random.Random(0)
    return [Block(64 * chance.randint(1, 100), at, at + chance.choice((1, 1, 1, 3))) for at in range(count)]


def report(name: str, blocks: list[Block], first_fit: int | None = None) -> None:
    started = time.perf_counter()
    bins = pack_multi_axis(blocks)
    seconds = time.perf_counter() - started
    check_packing(blocks, bins, multi_axis=True)
    totals = [sum(each.size for each in pack(blocks)) for pack in (pack_constant, pack_single_axis)]
    bound = lower_bound(blocks)
    ratios = [f"{total / bound:.3f}" if total else "" for total in (*totals, first_fit, bins[0].size)]
    print(f"| {name} | {len(blocks)} | {' | '.join(ratios)} | {1000 * seconds:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print("| list | blocks | constant | single axis | first fit | multi-axis | ms |")
    print("| --- " * 7 + "|")
    for row in rows_of(folder / "index.csv"):
        report(Path(row["file"]).stem, read_blocks(folder / row["file"]), int(row["first_fit_offsets"]))
    for count in (100, 1_000, 10_000):
        report("short-lived", short_lived(count))


if __name__ == "__main__":
    main()
