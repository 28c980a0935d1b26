"""Turns measurements into a Markdown table and a chart."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .jobs import ESTIMATES
from .measure import OURS, PEERS, PLAIN, Machine, Row, Timing

_CLIFF = 0.9
_ERRORS = ["Error: loss", "data's gradient", "weight's gradient"]


def _milliseconds(timing: Timing | None) -> str:
    if timing is None:
        return ""
    value = timing.median * 1e3
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} ±{timing.spread:.0%}"


def _share_of_limit(row: Row, machine: Machine) -> str:
    flops = machine.float32_flops / (2 if row.case.dtype == "float64" else 1)
    seconds, limit = max(
        (row.case.flops() / flops, "arithmetic"), (row.case.traffic() / machine.bandwidth, "memory")
    )
    return f"{seconds / row.timings[OURS].median:.0%} {limit}"


def _extra_memory(row: Row, name: str = OURS) -> int:
    return max(0, row.timings[name].peak_bytes - row.case.given_bytes()) >> 20


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _head(columns: list[str]) -> str:
    return f"{_line(columns)}\n|---|{'--:|' * (len(columns) - 1)}"


def _table(columns: list[str], lines: Iterable[list[str]]) -> str:
    return "\n".join([_head(columns), *map(_line, lines)])


def _times(row: Row, *names: str) -> list[str]:
    return [_milliseconds(row.timings.get(name)) for name in names]


def _bold(ratio: float | None) -> str:
    return f"**{ratio:.2f}**" if ratio else ""


def _against(row: Row, other: str) -> list[str]:
    """The title, our time, the other's, and that over ours."""
    ratio = row.timings[other].median / row.timings[OURS].median
    return [row.case.title, *_times(row, OURS, other), _bold(ratio)]


def _peaks(row: Row) -> str:
    return " / ".join(str(timing.peak_bytes >> 20) for timing in row.timings.values())


def _errors(row: Row, name: str = OURS, exact: str = PLAIN) -> list[str]:
    pairs = zip(row.timings[name].sketches, row.timings[exact].sketches)
    return [f"{np.linalg.norm(np.subtract(a, b)) / np.linalg.norm(b):.1e}" for a, b in pairs]


def _peers_in(rows: list[Row]) -> list[str]:
    return [name for name in PEERS if any(name in row.timings for row in rows)]


def steps_table(rows: list[Row]) -> str:
    """Returns the exact steps beside the peers', and then the estimated ones with their errors."""
    names = [OURS, *_peers_in(rows)]
    exact = ([row.case.title, *_times(row, *names), _bold(row.ratio())] for row in rows)
    estimated = (
        [
            str(row.case.shape[0]),
            f'`"{options.get("precision", "float32")}"`',
            str(options["gradient_samples"]),
            *_times(row, name),
            _bold(row.ratio(name)),
            *_errors(row, name, OURS),
        ]
        for row in rows
        for variant, options in ESTIMATES.items()
        if (name := f"{OURS} {variant}") in row.timings
    )
    columns = ["Batch", "`precision`", "`gradient_samples`", OURS, "Ratio", *_ERRORS]
    return f"{_table(['Exact', *names, 'Ratio'], exact)}\n\n{_table(columns, estimated)}"


def table(rows: list[Row], machine: Machine) -> str:
    """Returns each case beside the peers, and their versions. Times are in milliseconds."""
    names = [OURS, *_peers_in(rows)]

    def cells(row: Row) -> list[str]:
        peers = [_extra_memory(row, name) for name in row.timings if name in PEERS]
        memory = f"{_extra_memory(row)} ({min(peers)})" if peers else str(_extra_memory(row))
        times, share = _times(row, *names), _share_of_limit(row, machine)
        return [row.case.title, *times, _bold(row.ratio()), share, memory]

    versions = sorted({timing.version for row in rows for timing in row.timings.values()})
    columns = ["Case", *names, "Ratio", "Share of peak speed", "Extra MiB (best peer)"]
    return f"{_table(columns, map(cells, rows))}\n\nPeers: {', '.join(versions)}."


def variants_table(rows: list[Row]) -> str:
    """Returns the times of the loss's options, and the errors of those that round."""
    peers = _peers_in(rows)
    times = _table(
        ["Variant", OURS, "Plain", "Speed-up", *peers, *["Ratio"] * bool(peers), "Peak MiB"],
        (
            [*_against(r, PLAIN), *_times(r, *peers), *[_bold(r.ratio())] * bool(peers), _peaks(r)]
            for r in rows
        ),
    )
    errors = (
        [f"{name}, {row.case.title}", *_errors(row, name)]
        for row in rows
        for name in (OURS, "PyTorch")
        if row.case.variant.endswith("float16") and name in row.timings
    )
    return f"{times}\n\n{_table(['Variant', *_ERRORS], errors)}"


def sampled_table(rows: list[Row]) -> str:
    """Returns each time beside its errors: of the loss alone, and then of whole steps."""
    columns = [OURS, "Exact", "Speed-up", *_ERRORS]
    losses = (
        [*_against(r, PLAIN), *_errors(r), f"{_extra_memory(r)} / {_extra_memory(r, PLAIN)}"]
        for r in rows
        if r.case.job != "train"
    )
    steps = (
        [*_against(r, PLAIN), *_errors(r), *_times(r, "PyTorch"), _peaks(r)]
        for r in rows
        if r.case.job == "train"
    )
    return "\n\n".join(
        [
            _table(["Loss", *columns, "Extra MiB"], losses),
            _table(["Whole step", *columns, "PyTorch", "Peak MiB"], steps),
        ]
    )


def second_order_table(rows: list[Row]) -> str:
    """Returns the times of a critic's step."""
    lines = ([*_against(row, "PyTorch"), _peaks(row)] for row in rows)
    return _table(["Case", OURS, "PyTorch", "Ratio", "Peak MiB"], lines)


def _curves(rows: list[Row]) -> dict[tuple[str, str], dict[int, float]]:
    """Each job's and type's ratios, by the side of the matrix."""
    curves: dict[tuple[str, str], dict[int, float]] = {}
    for row in rows:
        ratio = row.ratio()
        assert ratio
        curves.setdefault((row.case.job, row.case.dtype), {})[row.case.shape[-1]] = ratio
    return curves


def sweep_table(rows: list[Row]) -> str:
    """Returns each curve's lowest and highest point."""
    lines = [_line(["Operator", "Lowest ratio", "Highest ratio"]), "|---|--:|--:|"]
    for key, curve in _curves(rows).items():
        sides = sorted(curve, key=curve.__getitem__)
        extremes = [f"{curve[n]:.2f} at {n}" for n in (sides[0], sides[-1])]
        lines.append(_line([" ".join(key), *extremes]))
    return "\n".join(lines)


def shapes_table(rows: list[Row]) -> str:
    """Returns the range of each job's ratios, and the shapes of its lowest."""
    jobs: dict[str, list[tuple[float, str]]] = {}
    for row in rows:
        ratio = row.ratio()
        assert ratio
        jobs.setdefault(row.case.job, []).append((ratio, f"{row.case.title} {row.case.dtype}"))

    def cells(job: str) -> list[str]:
        ratios, (lowest, title) = [ratio for ratio, _ in jobs[job]], min(jobs[job])
        counts = [str(len(ratios)), str(sum(ratio < _CLIFF for ratio in ratios))]
        figures = [f"{ratio:.2f}" for ratio in (max(ratios), np.median(ratios), lowest)]
        return [job, *counts, *figures, title.removeprefix(job).strip()]

    columns = ["Operator", "Cases", f"Below {_CLIFF}", "Highest ratio", "Median", "Lowest", "at"]
    return _table(columns, map(cells, jobs))


def draw_sweep(rows: list[Row], path: Path) -> None:
    """Draws the ratio against the side of the matrix."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for index, ((job, dtype), curve) in enumerate(_curves(rows).items()):
        style = f"C{index // 2}.{'-' if dtype == 'float32' else '--'}"
        axes.loglog(list(curve), list(curve.values()), style, label=f"{job} {dtype}")
    axes.axhline(1, color="black", linewidth=1)
    for axis, ticks in (
        (axes.xaxis, [2**i for i in range(1, 10)]),
        (axes.yaxis, [1, 2, 5, 10, 20, 50]),
    ):
        axis.set_ticks(ticks, labels=[str(tick) for tick in ticks])
        axis.set_ticks([], minor=True)
    axes.set(xlabel="side of the matrices", ylabel="times as fast as the fastest peer")
    axes.legend()
    figure.savefig(path, dpi=110)


def describe(machine: Machine, isa: str) -> str:
    """Returns a sentence about the hardware."""
    return (
        f"{machine.cpu}, {machine.threads} threads, {isa} kernels. Peak speed: "
        f"{machine.float32_flops / 1e9:.0f} GFLOP/s in float32, {machine.bandwidth / 1e9:.0f} GB/s."
    )


def draw_ratios(rows: list[Row], path: Path) -> None:
    """Draws each case's ratio as a bar."""
    ratios = {row.case.title: ratio for row in rows if (ratio := row.ratio())}
    figure = Figure(figsize=(8, 1 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("times as fast as the fastest of MXNet, PyTorch, JAX and FAISS, for one step")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
