"""Any file of a job may be empty, cut short or garbled, and only that job is affected."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from raybootstrap.model.jobs import Job, LogLine
from raybootstrap.onhost.jobs import job_store
from raybootstrap.onhost.rpc.session import Session
from raybootstrap.onhost.system import files
from tests import released

HOME = released.FOLDER / "v1/gpu01/home/trainer"
FILES = sorted(path.relative_to(HOME) for path in HOME.glob(".raybootstrap/clusters/lab/jobs/*/*.json*"))
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=5), inner, max_size=2),
    max_leaves=3,
)


def damaged(content):
    first = json.loads(content.splitlines()[0] if content.startswith(b'{"') else content)
    keys, places = st.sampled_from(sorted(first)), st.integers(0, len(content) - 1)
    as_line = st.one_of(
        ANY_JSON,
        st.builds(lambda key, value: {**first, key: value}, keys, ANY_JSON),
        st.builds(lambda gone: {key: value for key, value in first.items() if key != gone}, keys),
    ).map(lambda value: json.dumps(value).encode() + b"\n")
    return st.one_of(
        st.sampled_from([b"", b"{}", b"\0" * len(content), b"[" * 100_000 + b"\n"]),
        places.map(lambda end: content[:end]),
        st.builds(lambda at, junk: content[:at] + junk + content[at + len(junk) :], places, st.binary(min_size=1)),
        as_line,
    )


def everything_about_jobs():
    session, seen = Session({}, "lab", "gpu01"), {}
    for view in job_store.list_jobs(session):
        news = job_store.read_log(session, job=view["id"], offset=0, seconds=0)
        seen[view["id"]] = Job.model_validate(view), [LogLine.model_validate(line) for line in news["records"]]
    return seen


@settings(max_examples=150)
@given(st.sampled_from(FILES), st.data())
def test_the_other_jobs_are_as_they_were_and_the_damaged_one_is_still_listed(file, data):
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, HOME=home):
        shutil.copytree(HOME, home, dirs_exist_ok=True)
        before = everything_about_jobs()
        path = Path(home, file)
        path.write_bytes(data.draw(damaged(path.read_bytes())))
        after = everything_about_jobs()
    (was, _), (now, _) = before.pop(file.parent.name), after.pop(file.parent.name)
    assert after == before and (now.exit_status != 0 or now.state == was.state or file.name == "state.json")


def test_a_record_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    record, synced = tmp_path / "state.json", []

    def fsync(descriptor):
        synced.append((Path(os.readlink(f"/proc/self/fd/{descriptor}")).is_dir(), record.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    files.write_record(record, {})
    assert synced == [(False, False), (True, True)]
