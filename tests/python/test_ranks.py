"""One case for each check in the scripts of mpi/, on 2 and on 3 real ranks.

Starting MXNet takes longer than most checks, so the ranks serve case after case until one fails.
"""

import contextlib
import re
import subprocess
import threading

import pytest

from mpi.launch import HERE, PATIENCE, launch, on_ranks, started

# Importing the scripts here would start MPI in this process.
CHECKS = [
    f"{module}.{name}"
    for module in ("checkpoints", "training", "margins", "gradients", "steps")
    for name in re.findall(r"^def check_(\w+)", (HERE / f"{module}.py").read_text(), re.MULTILINE)
]


class Server(contextlib.ExitStack):
    def __init__(self, ranks, folder):
        super().__init__()
        self.ranks, self.folder, self.process = ranks, folder, None

    def start(self):
        # A file for each rank, since MXNet writes a notice in pieces, which would mix.
        options = ["-errfile-pattern", self.folder / "%r.log"]
        script = ["-m", "mpi4py", HERE / "serve.py"]  # So that one rank's error ends them all.
        command = on_ranks(self.ranks, *script, self.folder, options=options)
        self.process = self.enter_context(started(command, stdin=subprocess.PIPE))

    def complaints(self):
        lines = [line for log in self.folder.glob("*.log") for line in log.read_text().splitlines()]
        return "\n".join(line for line in lines if "lazy_update" not in line)

    def run(self, check):
        if self.process is None:
            self.start()
        watchdog = threading.Timer(PATIENCE, self.process.terminate)
        watchdog.start()
        try:
            print(check, file=self.process.stdin, flush=True)
            answer = self.process.stdout.readline()
        finally:
            watchdog.cancel()
        if answer != f"passed {check}\n" or self.complaints():
            self.restart(f"{check} failed:\n{answer}")

    def restart(self, reason):
        _, report = self.finish()
        for log in self.folder.glob("*.log"):
            log.unlink()
        pytest.fail(reason + report, pytrace=False)

    def finish(self):
        """Ends the input, and so the ranks. Returns their status and all that is left to read."""
        process, self.process = self.process, None
        with self:
            output, _ = process.communicate(timeout=PATIENCE)
        return process.returncode, output + self.complaints()


@pytest.fixture(
    scope="module", params=[2, pytest.param(3, marks=pytest.mark.slow)], ids="{} ranks".format
)
def server(request, tmp_path_factory):
    server = Server(request.param, tmp_path_factory.mktemp("ranks"))
    yield server
    if server.process:
        assert server.finish() == (0, "")


@pytest.mark.parametrize("check", CHECKS)
def test_on_ranks(server, check):
    server.run(check)


@pytest.mark.contract  # So that it also runs on the emulator, where each precision rounds.
def test_precisions_on_ranks_and_across_a_checkpoint(tmp_path):
    status, output = launch(2, "-m", "mpi4py", HERE / "precisions.py", tmp_path)
    assert status == 0, output
