"""Turns measurements into a Markdown table and a chart."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .measure import OURS, PEERS, PLAIN, Machine, Row, Timing

_COLUMNS = ["Job", OURS, *PEERS, "Ratio", "Target", "Of the limit", "Extra MiB (best peer)"]


def _milliseconds(timing: Timing | None) -> str:
    if timing is None:
        return ""
    value = timing.median * 1e3
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} ±{timing.spread:.0%}"


def _share_of_limit(row: Row, machine: Machine) -> str:
    flops = machine.float32_flops / (2 if row.case.dtype == "float64" else 1)
    seconds, limit = max(
        (row.case.flops() / flops, "FMA"), (row.case.traffic() / machine.bandwidth, "bandwidth")
    )
    return f"{seconds / row.timings[OURS].median:.0%} {limit}"


def _extra_memory(row: Row) -> str:
    given = row.case.given_bytes()
    extra = {name: max(0, t.peak_bytes - given) >> 20 for name, t in row.timings.items()}
    ours = extra.pop(OURS)
    return f"{ours} ({min(extra.values())})" if extra else str(ours)


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _against_target(ratio: float | None, target: float | None) -> list[str]:
    missed = ratio is not None and target is not None and ratio < target
    return [
        f"**{ratio:.2f}**" if ratio else "",
        f"{round(target, 2):g}{' (missed)' if missed else ''}" if target else "",
    ]


def table_head() -> str:
    """Returns the table's first two lines."""
    return f"{_line(_COLUMNS)}\n|---|{'--:|' * (len(_COLUMNS) - 1)}"


def table_line(row: Row, machine: Machine) -> str:
    """Returns one case's line. Times are in milliseconds."""
    return _line(
        [
            row.case.title,
            *(_milliseconds(row.timings.get(name)) for name in (OURS, *PEERS)),
            *_against_target(row.ratio, row.case.target),
            _share_of_limit(row, machine),
            _extra_memory(row),
        ]
    )


def table(rows: list[Row], machine: Machine) -> str:
    """Returns the whole table, and the peers' versions."""
    versions = sorted({timing.version for row in rows for timing in row.timings.values()})
    lines = [table_head(), *(table_line(row, machine) for row in rows)]
    return "\n".join([*lines, "", f"Peers: {', '.join(versions)}."])


def variants_table(rows: list[Row]) -> str:
    """Returns the times of the loss's options, and the errors of those that round."""
    columns = [OURS, "Plain", "Over plain", "Target", *PEERS, "Ratio", "Target", "Peak MiB"]
    times = [_line(["Variant", *columns]), f"|---|{'--:|' * len(columns)}"]
    errors = [
        _line(["Error of", "Loss", "Data's gradient", "Weight's gradient"]),
        "|---|--:|--:|--:|",
    ]
    for row in rows:
        ours, plain = row.timings[OURS], row.timings[PLAIN]
        cells = [
            row.case.title,
            *map(_milliseconds, (ours, plain)),
            *_against_target(plain.median / ours.median, row.case.target_over_plain),
            *(_milliseconds(row.timings.get(name)) for name in PEERS),
            *_against_target(row.ratio, row.case.target),
            " / ".join(str(timing.peak_bytes >> 20) for timing in row.timings.values()),
        ]
        times.append(_line(cells))
        for name in (OURS, "PyTorch") if row.case.variant.endswith("float16") else ():
            if name in row.timings:
                shares = map(_relative_error, row.timings[name].samples, plain.samples)
                errors.append(_line([f"{name}, {row.case.title}", *(f"{s:.1e}" for s in shares)]))
    return "\n".join([*times, "", *errors])


def _relative_error(samples: list[float], exact: list[float]) -> float:
    return float(np.linalg.norm(np.subtract(samples, exact)[:-1]) / np.linalg.norm(exact[:-1]))


def _curves(rows: list[Row]) -> dict[tuple[str, str], dict[int, float]]:
    """Each job's and type's ratios, by the side of the matrix."""
    curves: dict[tuple[str, str], dict[int, float]] = {}
    for row in rows:
        assert row.ratio
        curves.setdefault((row.case.job, row.case.dtype), {})[row.case.shape[-1]] = row.ratio
    return curves


def sweep_table(rows: list[Row]) -> str:
    """Returns each curve's lowest and highest point."""
    lines = [_line(["Job", "Lowest ratio", "Highest ratio"]), "|---|--:|--:|"]
    for key, curve in _curves(rows).items():
        sides = sorted(curve, key=curve.__getitem__)
        extremes = [f"{curve[n]:.2f} at {n}" for n in (sides[0], sides[-1])]
        lines.append(_line([" ".join(key), *extremes]))
    return "\n".join(lines)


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
        f"{machine.cpu}, {machine.threads} threads, {isa} kernels. Measured limits: "
        f"{machine.float32_flops / 1e9:.0f} GFLOP/s in float32, {machine.bandwidth / 1e9:.0f} GB/s."
    )


def draw_ratios(rows: list[Row], path: Path) -> None:
    """Draws each case's ratio as a bar."""
    ratios = {row.case.title: row.ratio for row in rows if row.ratio}
    figure = Figure(figsize=(8, 1 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.01)
    axes.set_xlabel("times as fast as the fastest of MXNet, PyTorch and JAX, for one step")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
