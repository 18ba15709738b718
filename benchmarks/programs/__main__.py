"""Compares Podling's compiled training steps with JAX's, for chips that need not be there.

Nothing runs on a device: the figures are read from the compiled programs, and the time is a model.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from programs import report, rows, sides
from programs.chips import CHIPS

BUILD = sides.HERE.parents[1] / "build" / "programs"
SIDES = ("jax", "podling")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="programs", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=list(rows.ROWS), default=list(rows.ROWS))
    add("--chips", nargs="+", choices=list(CHIPS), help="by default all that have a compiler here")
    add("--sides", nargs="+", choices=SIDES, default=SIDES, help="one alone gives no ratios")
    rows.add_size_options(parser)
    add("--keep", type=Path, default=BUILD, help="gets a folder of programs for each chip and row")
    add("--cache", type=Path, default=BUILD / "jax", help="keeps JAX's compiled programs")
    add("--jax-python", default=sys.executable, help="has jax and, for H100s, its CUDA plugin")
    return parser.parse_args(argv)


def compile_side(side: str, row: str, chip: str, args: argparse.Namespace) -> report.Compiled:
    folder, sizes = args.keep.resolve() / chip / row, rows.size_options(args)
    folder.mkdir(parents=True, exist_ok=True)
    if side == "podling":
        return sides.podling_side(row, chip, sizes, folder)
    return sides.jax_side(row, chip, sizes, folder, args.jax_python, args.cache.resolve())


def compare(chip: str, args: argparse.Namespace) -> list[str]:
    """Prints the chip's tables, and returns its problems."""
    results: dict[str, report.Sides] = {row: {} for row in args.rows}
    problems, known, rates = [], [], sides.rates_of(chip)
    for row, found in results.items():
        for side in args.sides:
            print(f"compiling {row} for {chip} with {side}", file=sys.stderr, flush=True)
            try:
                found[side] = compile_side(side, row, chip, args)
            except sides.CompileError as error:
                print(error, file=sys.stderr)
                problems.append(f"{row} on {chip}: {side}'s side did not compile")
        if len(found) < len(SIDES):
            continue
        # A search is free to spend memory or network on time.
        limited = ["Time"] if rows.ROWS[row].is_searched else report.LIMITS
        misses = [f"{row} on {chip}: {miss}" for miss in report.misses(found, rates, limited)]
        if CHIPS[chip] == "cuda" and (reason := rows.ROWS[row].known_miss):
            known += [f"{miss}. {reason}." for miss in misses]
        else:
            problems += misses

    print(f"## {chip}\n")
    if len(set(args.sides)) == len(SIDES):
        print("Podling over JAX, on each device. The time is modelled; a ratio in bold misses.\n")
        print(report.ratio_table(results, rates), end="\n\n")
    print(report.figure_table(results, rates), end="\n\n")
    for row, found in results.items():
        for side, compiled in found.items():
            if loops := compiled.cost.open_loops:
                print(f"{row}, {side}: {loops:g} loop(s) of unknown length count as one trip.\n")
    print(*known, sep="\n")
    return problems


def main(argv: Sequence[str] | None = None) -> int:
    args = parse_arguments(argv)
    problems = []
    for chip in args.chips or CHIPS:
        if CHIPS[chip] != "tpu" or sides.libtpu():
            problems += compare(chip, args)
            continue
        print(f"NOT compiled for {chip}, which needs: pip install 'podling[tpu]'")
        problems += [f"{chip} was asked for, but has no compiler here"] if args.chips else []
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
