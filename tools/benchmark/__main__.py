"""The benchmark's command line: ``tools/run benchmark --help``."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

import mxop_ext

from . import jobs, report
from .jobs import Case
from .measure import Arena, Row, SilentError, measure_machine
from .random_shapes import random_cases

_DOCS = Path(__file__).parents[2] / "docs"
_PARTS = {
    "sweep": jobs.SWEEP,
    "variants": jobs.VARIANTS,
    "sampled": jobs.SAMPLED,
    "second-order": jobs.SECOND_ORDER,
}
_TABLES = {
    "variants": report.variants_table,
    "sampled": report.sampled_table,
    "second-order": report.second_order_table,
}


def _write_section(name: str, text: str) -> None:
    page = _DOCS / "performance.md"
    pattern = re.compile(rf"(<!-- {name} -->\n).*?(<!-- /{name} -->)", re.DOTALL)
    page.write_text(pattern.sub(lambda m: f"{m[1]}{text}\n{m[2]}", page.read_text()))


def _turns(case: Case, rounds: int) -> int:
    """Half as many where a step takes seconds."""
    return (rounds + 1) // 2 if case.flops() > 3e11 else rounds


def _run_table(arena: Arena, cases: list[Case], rounds: int) -> list[Row]:
    rows = []
    for case in cases:
        print(f"timing {case.title}", flush=True)
        seconds = 0.3 if case.variant or case.job == "critic" else 0.1
        rows.append(arena.run(case, _turns(case, rounds), seconds))
        arena.stop_workers()
    return rows


def _run_sweep(arena: Arena, cases: list[Case], rounds: int) -> list[Row]:
    rows, turns = [], (rounds + 1) // 2
    arena.patience_seconds = 30
    for case in cases:
        try:
            rows.append(arena.run(case, turns, seconds=0.02))
        except SilentError as error:  # JAX 0.10 deadlocks on some batches: see with_jax.py.
            if error.contender != "JAX":
                raise
            print(f"{error}; timing the other peers")
            rows.append(arena.run(case, turns, seconds=0.02, without="JAX"))
        print(f"{case.title} {case.dtype}: {rows[-1].ratio():.2f}", flush=True)
    arena.stop_workers()
    return rows


def main() -> None:
    """Runs the chosen cases, and rewrites the docs' figures after a complete run."""
    cpus = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="tools/run benchmark", description=__doc__)
    parser.add_argument("--peer-python", required=True, help=argparse.SUPPRESS)
    part = parser.add_mutually_exclusive_group()
    for name, meaning in [
        ("linear-algebra", "qr, inv, solve, lstsq and matmul instead of the loss"),
        ("sweep", "square sizes"),
        ("shapes", "random shapes for the linear algebra"),
        ("variants", "the loss's options"),
        ("sampled", "the sampled gradient and Partial FC"),
        ("second-order", "a critic with a gradient penalty"),
    ]:
        part.add_argument(f"--{name}", dest="part", action="store_const", const=name, help=meaning)
    parser.add_argument("--only", metavar="REGEX", help="run these rows and leave the docs alone")
    parser.add_argument("--seed", type=int, default=0, help="of --shapes; only 0 rewrites the docs")
    parser.add_argument("--threads", type=int, default=min(2, len(cpus)))
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender")
    args = parser.parse_args()
    if not 1 <= args.threads <= len(cpus) or args.rounds < 1:
        parser.error(f"--threads must be between 1 and {len(cpus)}, and --rounds at least 1")
    capped = bool(os.environ.get("MXOP_MAX_ISA"))
    publishes = args.only is None and args.seed == 0 and not capped
    table = jobs.LINEAR_ALGEBRA if args.part == "linear-algebra" else jobs.STEPS + jobs.TABLE
    alone = [case for case in jobs.ALONE if not capped and case.job in {c.job for c in table}]
    parts = {**_PARTS, "shapes": random_cases(args.seed)}
    everything = parts.get(args.part) or table + alone
    cases = [case for case in everything if re.search(args.only or "", case.title)]
    if not cases:
        parser.error(f"--only {args.only} matches no row")

    os.sched_setaffinity(0, cpus[: args.threads])  # JAX starts a thread for each CPU that it sees.
    machine = measure_machine(args.threads)
    setting = report.describe(machine, mxop_ext.runtime_info().isa)
    print(setting)
    arena = Arena(args.peer_python, args.threads)
    if args.part == "sweep":
        rows = _run_sweep(arena, cases, args.rounds)
        sections = {"sweep": report.sweep_table(rows)}
        if publishes:
            report.draw_sweep(rows, _DOCS / "images/sweep.png")
    elif args.part == "shapes":
        sections = {"shapes": report.shapes_table(_run_sweep(arena, cases, args.rounds))}
    elif args.part == "linear-algebra":
        sections = {args.part: report.table(_run_table(arena, cases, args.rounds), machine)}
    elif args.part:
        sections = {args.part: _TABLES[args.part](_run_table(arena, cases, args.rounds))}
    else:
        rows = _run_table(arena, cases, args.rounds)
        operators = [row for row in rows if row.case not in jobs.STEPS]
        sections = {
            "steps": report.steps_table([row for row in rows if row.case in jobs.STEPS]),
            "table": report.table(operators, machine),
        }
        if publishes:
            report.draw_ratios(rows, _DOCS / "images/benchmark.png")
    for name, text in sections.items():
        print(f"\n{text}")
        if publishes:
            _write_section(name, f"{setting}\n\n{text}")


if __name__ == "__main__":
    main()
