"""Keeps a new run from replacing the one that its output folder holds."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

#: Any of these shows that a run has written to a folder.
RESULTS = (
    "checkpoint/checkpoint.json",
    "backbone-symbol.json",
    "backbone-0000.params",
    "verification.png",
)


def require_free(output: Path, replaceable: dict[str, Any] | None) -> None:
    """Raises if the folder holds a run, unless that was saved with the `replaceable` options."""
    found = [name for name in RESULTS if (output / name).exists()]
    if found and (replaceable is None or _saved_options(output / "checkpoint") != replaceable):
        raise FileExistsError(
            f"{output} already holds a run ({found[0]}). Pass --resume to go on with it, "
            "--overwrite to replace it, or another --output"
        )


def _saved_options(folder: Path) -> Any:
    """Reads the files themselves, since a load needs a model that fits."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        save = json.loads((folder / "checkpoint.json").read_bytes())["save"]
        return json.loads((folder / f"save-{save:06d}/extra.bin").read_bytes())["options"]
    return None
