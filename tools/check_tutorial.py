"""Follows docs/dev/adding-an-operator.md in a scratch copy, and tests the result.

It compiles the plugin once more, so CI does not run it.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def _follow(page: str, tree: Path) -> None:
    for name, text in re.findall(r"```(?:cpp|py)\n(?://|#) (\S+)\n(.*?)```", page, re.DOTALL):
        (tree / name).parent.mkdir(exist_ok=True)
        (tree / name).write_text(text)
    [entry] = re.findall(r'`("mxop_cube": .*?)`', page)
    imported = "from .ops.cube import cube"
    additions = {
        "CMakeLists.txt": "mxop_add_operator(cube)",
        "python/mxop_ext/__init__.py": imported,
        "python/mxop_ext/_known_values.py": f"{imported}\nKNOWN_VALUES |= {{{entry}}}",
    }
    for name, text in additions.items():
        with (tree / name).open("a") as file:
            print(text, file=file)


def main() -> None:
    """Raises an error at the first step that fails."""
    with tempfile.TemporaryDirectory() as folder:
        tree = Path(folder) / "tree"
        shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".*", "build", "output"))
        _follow((ROOT / "docs/dev/adding-an-operator.md").read_text(), tree)
        paths = {"PYTHONPATH": f"{tree}/python", "MXOP_LIBRARY": f"{tree}/build/libmxop_ext.so"}

        def run(*command: str, **settings: str) -> None:
            subprocess.run(command, cwd=tree, env={**os.environ, **paths, **settings}, check=True)

        options = ["CMAKE_BUILD_TYPE=None", "MXOP_CPU_TARGETS=baseline", "MXOP_CUDA_EMULATOR=ON"]
        options += ["MXOP_WERROR=ON", f"Python_EXECUTABLE={sys.executable}"]
        run("cmake", "-B", "build", *(f"-D{option}" for option in options))
        run("cmake", "--build", "build", "--target", "mxop_ext", "--parallel", str(os.cpu_count()))
        run(sys.executable, "-m", "mxop_ext")
        for settings in ({}, {"MXOP_EMULATE_GPU": "1"}):
            run(sys.executable, "-m", "pytest", "-q", "-k", "cube", **settings)


if __name__ == "__main__":
    main()
