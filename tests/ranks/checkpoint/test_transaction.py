"""A save is all or nothing, at whichever instant it is killed."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from ds_mps.checkpoint import disks, manifest, transaction
from ds_mps.checkpoint.staging import Staging, files_in


def save(team, folder, content):
    with transaction.saving(team, folder) as saving:
        (saving.folder / "tag").mkdir(exist_ok=True)
        own = [f"tag/rank{team.rank}", *(["tag/common", "latest"] if team.rank == 0 else [])]
        for name in own:
            (saving.folder / name).write_text(content)
        saving.share(lambda name: "rank" not in name)


def visible(folder):
    return {name: (folder / name).read_text() for name in files_in(folder) if not name.startswith(".")}


def snapshots_of_a_save(team, disk, album):
    """Copies of the disk before each change that a save makes, with the number of barriers passed by then."""
    taken, barriers = [], []

    def photograph():
        copy = album / f"{team.rank}-{len(taken)}"
        shutil.copytree(disk, copy)
        taken.append((len(barriers), str(copy)))

    def photographing(function):
        return lambda *args, **kwargs: (photograph(), function(*args, **kwargs))[1]

    def gather(value, original=team.gather):
        photograph()
        result = original(value)
        barriers.append(None)
        return result

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(team, "gather", gather))
        for owner, name in [
            (os, "rename"),
            (Path, "replace"),
            (Path, "unlink"),
            (Path, "touch"),
            (os, "rmdir"),
        ]:
            patches.enter_context(mock.patch.object(owner, name, photographing(getattr(owner, name))))
        save(team, disk, "new")
    photograph()
    return taken


def outcomes_of_every_kill(root):
    team = disks.Team()
    disk = root / f"disk{team.rank}"
    save(team, disk, "old")
    outcomes = []
    for pair in itertools.product(*team.gather(snapshots_of_a_save(team, disk, root))):
        if pair[0][0] == pair[1][0]:  # No rank passes a barrier before the other has reached it.
            shutil.rmtree(disk)
            shutil.copytree(pair[team.rank][1], disk)
            before = visible(disk)
            transaction.recover(team, disk)
            outcomes.append((before, visible(disk)))
    return outcomes


def test_two_disks_keep_the_old_save_or_the_new_after_any_kill(ranks, tmp_path):
    survivors = set()
    for first, second in zip(*ranks(2).run(outcomes_of_every_kill, tmp_path), strict=True):
        content = first[1]["latest"]
        survivors.add(content)
        for rank, (before, after) in enumerate([first, second]):
            assert after == dict.fromkeys(["latest", "tag/common", f"tag/rank{rank}"], content)
            # A tool that knows nothing of recovery may find files missing, but never a mixture.
            assert len({text for name, text in before.items() if name != "latest"}) <= 1
    assert survivors == {"old", "new"}


def test_save_removes_what_a_killed_one_left_but_not_a_live_one(tmp_path):
    team = disks.Team(alone=True)
    killed, starting = Staging(tmp_path, "killed"), Staging(tmp_path, "starting")
    assert killed.create() and starting.create()
    killed.record_leader(0)
    with transaction.saving(team, tmp_path) as live:
        (live.folder / "other").write_text("kept")
        save(team, tmp_path, "new")
    assert sorted(os.listdir(tmp_path)) == [".ds_mps-save-starting", "latest", "other", "tag"]


def test_save_keeps_the_users_files_and_drops_the_last_saves(tmp_path):
    team, tag = disks.Team(alone=True), tmp_path / "tag"
    tag.mkdir()
    for name in ("notes.txt", "rank1"):
        (tag / name).write_text("old")
    manifest.Manifest("old", [manifest.Disk("other", [1], ["rank1"])]).write(tag)
    with transaction.saving(team, tmp_path) as saving:
        (saving.folder / "tag").mkdir()
        manifest.Manifest("new", []).write(saving.folder / "tag")
    assert files_in(tag) == [manifest.NAME, "notes.txt"]


@pytest.mark.parametrize(("text", "message"), [("{", "is damaged"), ('{"version": 2}', "newer ds-mps")])
def test_manifest_that_cannot_be_used_is_named(tmp_path, text, message):
    (tmp_path / manifest.NAME).write_text(text)
    with pytest.raises(manifest.CheckpointError, match=message):
        manifest.read(tmp_path)


def share_odd_sizes(root):
    team = disks.Team()
    with (
        mock.patch.object(disks, "CHUNK_BYTES", 7),
        transaction.saving(team, root / str(team.rank)) as saving,
    ):
        (saving.folder / f"from{team.rank}").write_text("0123456789" * 2 * team.rank)
        saving.share(lambda name: True)
    return visible(root / str(team.rank))


def test_empty_and_chunked_files_travel_both_ways(ranks, tmp_path):
    assert ranks(2).run(share_odd_sizes, tmp_path) == [{"from0": "", "from1": "0123456789" * 2}] * 2


def test_live_save_is_kept_on_a_file_system_without_locks(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", mock.Mock(side_effect=OSError(errno.ENOTSUP, "Not supported")))
    team = disks.Team(alone=True)
    with transaction.saving(team, tmp_path) as live:
        (live.folder / "other").write_text("kept")
        save(team, tmp_path, "new")
    assert visible(tmp_path)["other"] == "kept"


def test_macos_empties_the_drives_cache_before_the_mark_and_before_the_old_files_go(tmp_path, monkeypatch):
    team, moments = disks.Team(alone=True), []
    save(team, tmp_path, "old")

    def note(descriptor, command):
        (staging,) = Staging.left_in(tmp_path)
        moments.append((command, staging.is_complete, visible(tmp_path)["tag/common"]))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", note)
    save(team, tmp_path, "new")
    assert moments[:3] == [(51, False, "old"), (51, True, "old"), (51, True, "new")]


def test_attribute_files_of_macos_are_no_part_of_a_checkpoint(tmp_path):
    (tmp_path / "tag").mkdir()
    for name in ("._tag", "tag/rank0", "tag/._rank0", "tag/._own"):
        (tmp_path / name).touch()
    assert files_in(tmp_path) == ["tag/._own", "tag/rank0"]
