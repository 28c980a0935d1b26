"""pip takes `mxnet` and `mxnet-cu117` for unrelated, and would write the first over the second."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PATTERNS = ["*.md", "docs/**/*.md", "*.toml", "CMakeLists.txt", "cmake/*", "examples/*.py"]
PATTERNS += ["python/**/*.py", "src/**/*.cc", "src/**/*.cu", "src/**/*.h"]
CPU_WHEEL = re.compile(r"""[ '"]mxnet(?![-\w])""")


def harmful_commands(text):
    """Those that bring the CPU wheel, unless their sentence or row begins by ruling out harm."""
    text = re.sub(r'"\s*\n\s*f?"', "", text)  # Joins a message's string literals.
    text = re.sub(r"(?<=[\w,])\n(?=[\w`])(?!pip|python)", " ", text)  # And a page's wrapped lines.
    return [
        command[0]
        for sentence in re.split(r"\n|(?<=[\w`)])\. ", text)
        for command in re.finditer(r"pip3? install(?:(?!&&)[^`#])*", sentence)
        if CPU_WHEEL.search(command[0])
        and not re.search(r"\b(no|without) MXNet", sentence[: command.start()], re.IGNORECASE)
    ]


@pytest.mark.parametrize(
    ("text", "harmful"),
    [
        ("Run `pip install 'mxnet<2'`.", True),
        ('"Run `pip install "\n    f"--force-reinstall mxnet==1.9.1`"', True),
        ("There is no MXNet. Run `pip install mxnet`.", True),
        ("pip install .[test] && pip install --no-deps mxnet", True),
        ("In an environment without MXNet, run `pip install mxnet`.", False),
        ("Run `pip install .` or `pip install mpi4py mxnet-cu117`.", False),
    ],
)
def test_harm_is_recognised(text, harmful):
    assert bool(harmful_commands(text)) == harmful


def test_no_page_or_message_puts_the_cpu_wheel_over_another_mxnet():
    files = [path for pattern in PATTERNS for path in ROOT.glob(pattern)]
    found = {str(path.relative_to(ROOT)): harmful_commands(path.read_text()) for path in files}
    assert {name: commands for name, commands in found.items() if commands} == {}
