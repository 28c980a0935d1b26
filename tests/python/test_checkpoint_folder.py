"""What a save may remove, and jobs that share a folder or are killed in it."""

import errno
import fcntl
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import mxnet as mx
import pytest

from checkpoint_cases import FORMAT_1
from mpi.launch import HERE, run
from mxop_ext import CheckpointError, gluon, load_checkpoint, save_checkpoint
from mxop_ext.training.checkpoint import files
from mxop_ext.training.checkpoint.folder import LOCK, new_save


def save(folder, step, **options):
    head = gluon.AdaFace(7, in_units=3)
    head.initialize(mx.init.Constant(step))
    save_checkpoint(folder, head, None, step=step, extra=b"%d" % step, **options)


def load(folder):
    head = gluon.AdaFace(7)
    found = load_checkpoint(folder, head)
    assert found.extra == b"%d" % found.step
    assert (head.weight.data().asnumpy() == found.step).all()
    return found.step


def names(folder):
    return sorted(os.listdir(folder))


@pytest.mark.parametrize("name", ["save-100000", "save-000001", "save-000002", "save-000003"])
@pytest.mark.parametrize("saves_before", [0, 1])
def test_a_milestone_in_the_folder_survives(name, saves_before, tmp_path):
    for step in range(saves_before):
        save(tmp_path, step)
    save(tmp_path / name, 100)
    for step in range(3):
        save(tmp_path, step)
    assert (load(tmp_path / name), load(tmp_path)) == (100, 2)
    assert len(names(tmp_path)) == 3


def test_copies_and_notes_survive(tmp_path):
    save(tmp_path, 1)
    shutil.copytree(tmp_path / "save-000001", tmp_path / "save-000002")
    (tmp_path / "save-000001" / "notes.txt").touch()
    save(tmp_path, 2)
    assert names(tmp_path / "save-000001") == ["notes.txt"]
    assert names(tmp_path / "save-000002") == names(tmp_path / "save-000003")


def test_a_run_that_starts_from_links_spares_their_target(tmp_path):
    milestone, folder = tmp_path / "milestone", tmp_path / "run"
    save(milestone, 1)
    folder.mkdir()
    for name in names(milestone):
        (folder / name).symlink_to(milestone / name)
    save(folder, 2)
    assert (load(milestone), load(folder)) == (1, 2)


def test_a_save_replaces_one_of_format_1(tmp_path):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    with pytest.raises(CheckpointError, match="holds the optimiser's state of head.weight"):
        save(tmp_path, 1)
    save(tmp_path, 1, overwrite=True)
    assert names(tmp_path) == ["checkpoint.json", "save-000002"]


def test_an_unreadable_manifest_is_kept_with_its_files(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "checkpoint.json").write_text("of another program")
    save(tmp_path, 2)
    assert load(tmp_path) == 2
    assert (tmp_path / "checkpoint.json.before-save-000002").read_text() == "of another program"
    assert len(names(tmp_path / "save-000001")) == 3


def test_a_kill_at_any_point_leaves_a_whole_save_and_no_lock(tmp_path):
    status, output = run([sys.executable, HERE / "kill_saves.py", tmp_path])
    assert status == 0, output
    assert re.fullmatch("1{10,}2{3,}", output)


def test_a_second_writer_is_refused_once_it_has_waited(tmp_path):
    save(tmp_path, 1)
    with new_save(tmp_path, patience=1):
        with pytest.raises(CheckpointError, match="another job has been saving to"):
            save(tmp_path, 2, timeout=0.02)
        assert names(tmp_path) == ["checkpoint.json", LOCK, "save-000001", "save-000002"]
        assert load(tmp_path) == 1
    assert names(tmp_path) == ["checkpoint.json", "save-000001"]


def test_two_writers_and_a_reader(tmp_path):
    """Threads open the lock's file apart, so they contend for it as processes do."""
    heads = [gluon.AdaFace(7, in_units=3) for _ in range(2)]
    for step, head in enumerate(heads):
        head.initialize(mx.init.Constant(step))
    save(tmp_path, 0)

    def write(step):
        for _ in range(15):
            save_checkpoint(
                tmp_path, heads[step], None, step=step, extra=b"%d" % step, overwrite=True
            )

    with ThreadPoolExecutor(2) as pool:
        writers = [pool.submit(write, step) for step in range(2)]
        while not all(writer.done() for writer in writers):
            load(tmp_path)
        for writer in writers:
            writer.result()
    assert names(tmp_path) == ["checkpoint.json", "save-000031"]


@pytest.mark.parametrize(("moment", "step"), [("_shards_with", 2), ("extra", 1)])
def test_a_save_during_a_load(moment, step, tmp_path):
    """Before the reader has opened its files it starts again. Afterwards it reads on."""
    save(tmp_path, 1)
    method, pending = getattr(files.Reader, moment), [2]

    def after_a_save(*arguments):
        if pending:
            save(tmp_path, pending.pop())
        return method(*arguments)

    with mock.patch.object(files.Reader, moment, after_a_save):
        assert load(tmp_path) == step


def test_a_file_system_without_locks(tmp_path):
    with (
        mock.patch.object(fcntl, "flock", side_effect=OSError(errno.ENOSYS, "not implemented")),
        pytest.warns(RuntimeWarning, match="has no locks"),
    ):
        save(tmp_path, 1)
    assert load(tmp_path) == 1
