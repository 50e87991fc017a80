"""Saves of many small files, which move in batches and by a quicker way than large ones."""

import json
import os
from collections import Counter

import pytest

from raybootstrap.onhost.checkpoints import holders, intake, placing
from raybootstrap.onhost.store import snapshot_store
from raybootstrap.onhost.transfer import receiver, small_files
from raybootstrap.onhost.transfer.wire import BLOCK_BYTES
from tests.snapshots.test_troubles import just_before

FILES = {f"step-10/chunk{number}.bin": str(number) * number for number in range(10, 17)}


def save(job):
    for name, text in FILES.items():
        job.write("a", name, text)
    job.train(10)


def test_no_call_has_more_files_than_a_batch(job, monkeypatch):
    monkeypatch.setattr(holders, "FILES_A_CALL", 3)
    monkeypatch.setattr(small_files, "FILES_A_BATCH", 2)
    monkeypatch.setattr(snapshot_store, "FILES_A_LINE", 3)
    call, most = job.call, Counter()

    def count(host, operation, **arguments):
        files = json.loads(arguments["line"])["files"] if "line" in arguments else arguments.get("files", ())
        named = sum(map(len, files.values())) if isinstance(files, dict) else len(files)
        most[operation.__name__] = max(most[operation.__name__], named)
        return call(host, operation, **arguments)

    job.call = count
    save(job)
    assert job.restart("bc", lost="a") == [FILES] * 2
    assert max(most.values()) == most["put_in_place"] == most["add_manifest"] == 3


def test_a_manifest_that_lacks_its_last_line_is_read_from_another_host(job, monkeypatch):
    monkeypatch.setattr(snapshot_store, "FILES_A_LINE", 3)
    save(job)
    job.fail(lost="a")
    job.reboot("a")
    for path in job.job_dir("a").glob("snapshots/manifests/*"):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
    assert job.start("ac") == [FILES] * 2


def test_only_large_files_need_a_draft_and_all_keep_their_mode_and_time(job, monkeypatch):
    drafted, draft = set(), receiver.Draft
    monkeypatch.setattr(receiver, "Draft", lambda entry, *rest: drafted.add(entry.size) or draft(entry, *rest))
    files = {**FILES, "step-10/empty.bin": "", "step-10/large.bin": "x" * BLOCK_BYTES}
    for name, text in files.items():
        job.write("a", name, text)
        os.chmod(job.folder("a") / name, 0o464)
    job.train(10)
    assert job.restart("cd", lost="a") == [files] * 2
    assert drafted == {BLOCK_BYTES}
    for name in files:
        written, restored = ((job.folder(host) / name).stat() for host in "ac")
        assert (restored.st_mode, restored.st_mtime_ns) == (written.st_mode, written.st_mtime_ns)


def test_every_copy_is_flushed_before_it_counts(job, monkeypatch):
    flushed = set()

    def flush(folder, names):
        store = folder.parent.parent / "files"
        assert not any((store / name).exists() for name in names)
        flushed.update(store / name for name in names)

    monkeypatch.setattr(holders, "FILES_A_CALL", 3)
    monkeypatch.setattr(intake, "sync", flush)
    save(job)
    assert job.safe and len(flushed) == 2 * len(FILES)
    assert flushed == {path for host in "ab" for path in job.job_dir(host).glob("snapshots/files/*")}


def test_a_part_of_a_file_that_a_killed_helper_left_is_replaced(job):
    save(job)
    job.fail(lost="a")

    def leave_parts():
        [draft] = job.folder("c").glob(".raybootstrap-incoming-*")
        for copy in job.job_dir("b").glob("snapshots/files/*"):
            (draft / copy.name).write_text("1")

    just_before(job, placing.gather_from, leave_parts)
    assert job.start("cd") == [FILES] * 2


@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 1}', b'{"order": [1', b"\xff"])
def test_a_damaged_manifest_is_read_from_another_host(job, content):
    save(job)
    job.fail()
    for path in job.job_dir("a").glob("snapshots/manifests/*"):
        path.write_bytes(content)
    assert job.start("ab") == [FILES] * 2
