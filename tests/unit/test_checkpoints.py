"""The head's part and the hosts' together, on real files, with every host in this process."""

import json
import shutil
import zipfile
from collections import deque

import pytest

from raybootstrap.core import debug
from raybootstrap.onhost.checkpoints import copying, operations, restoring, signs
from raybootstrap.onhost.checkpoints.holders import Holders
from raybootstrap.onhost.rpc import server
from raybootstrap.onhost.rpc.hosts import Hosts
from raybootstrap.onhost.transfer import sharing
from tests.bed.records import node_record
from tests.unit.test_transfer import read


class Job(Hosts):
    def __init__(self, root):
        self.root, self.attempt, self.up, self.log = root, -1, list("abcd"), []
        self._sessions = {host: server.open_session({}, "lab", host) for host in self.up}

    def exchange(self, host, request, seconds):
        if request["function"] == "locate":
            return {"value": str(self.root / host / "out"), "problem": None, "ignored": []}
        return json.loads(json.dumps(server.answer(self._sessions[host], json.loads(json.dumps(request)))))

    def start(self, ranks, lost=""):
        """Returns what each of its hosts then has."""
        self.attempt, self.up = self.attempt + 1, [host for host in self.up if host not in lost]
        holders = Holders(self, "job", "out", list(ranks), [host for host in self.up if host not in ranks])
        restoring.restore(holders, self.attempt, sharing.groups(self, holders.folders)[0], self.log.append)
        self._copier = copying.Copier(holders, self.attempt, self.log.append)
        return [read(folder) if (folder := self.root / host / "out").exists() else {} for host in ranks]

    def write(self, host, **files):
        for name, text in files.items():
            (path := self.root / host / "out" / name.replace("__", "/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def save(self, step, hosts="ab"):
        for rank, host in enumerate(hosts):
            self.write(host, **{f"step{step}__shard{rank}": str(step)})

    def wait(self, rounds=1):
        for _ in range(rounds):
            self._copier.look_once()

    def files(self, kind):
        return sorted(path.read_text() for path in self.root.glob(f"home/**/{kind}/**/shard*"))


def saved(*steps):
    return {f"step{step}": {f"shard{rank}": str(step).encode() for rank in (0, 1)} for step in steps}


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setattr(operations.node_state, "current", node_record)
    # Each session listens to the debug log, and would go on doing so in later tests.
    monkeypatch.setattr(debug, "_listeners", [])
    monkeypatch.setattr(server, "_ignored", deque(maxlen=100))
    monkeypatch.setattr(copying, "QUIET_SECONDS", 0)
    for host in "abcd":
        (tmp_path / host).mkdir()
    job = Job(tmp_path)
    assert job.start("ab") == [{}, {}] and not (tmp_path / "a/out").exists()
    return job


def test_every_host_gets_the_union_even_of_what_was_written_at_the_last_moment(job):
    job.save(1)
    job.wait()
    job.save(2)
    assert job.start("ab") == [saved(1, 2)] * 2 and job.start("cd") == [saved(1, 2)] * 2
    assert not job.files("set-aside")


def test_an_entry_with_a_lost_part_is_set_aside_and_its_pointer_goes_back(job):
    for step in (1, 2):
        job.wait()
        job.save(step)
        job.write("b", latest=f"step{step}")
    assert job.start("cb", lost="a") == [{**saved(1), "latest": b"step1"}] * 2
    assert [line for line in job.log if " is set aside" in line] == [
        "step2 is set aside: a was lost, and had a part of it"
    ]
    assert "the job falls back to step1" in job.log and job.files("set-aside") == ["2"]


def test_a_lost_host_that_never_writes_costs_no_checkpoint(job):
    job.save(1, "a")
    job.wait()
    job.save(2, "a")
    assert list(map(sorted, job.start("ac", lost="b"))) == [["step1", "step2"]] * 2


def test_a_pause_in_a_save_is_not_taken_for_its_end(job):
    job.save(1)
    job.wait()
    job.save(2, "a")
    job.wait(3)
    assert job.start("ab") == [saved(1)] * 2 and "step2 is set aside: it lacks files that step1 has" in job.log


def test_a_file_that_is_open_is_not_copied(job):
    job.save(1)
    with (job.root / "a/out/step1/shard0").open("a"):
        job.wait()
    assert not job.files("copies")


def test_a_first_save_that_went_on_after_its_copy_is_not_restored_in_part(job):
    job.save(1)
    job.wait()
    job.write("b", step1__optimizer="o")
    assert job.start("cb", lost="a") == [{}, {}]


def test_a_folder_that_is_written_over_falls_back_whole(job):
    for version in "12":
        job.wait()
        job.write("a", last__shard0=version)
        job.write("b", last__shard1=version * 2)
    assert job.start("ac", lost="b") == [{"last": {"shard0": b"1", "shard1": b"11"}}] * 2


def test_what_rank_0_rewrites_beats_what_the_others_were_given_and_each_keeps_what_it_wrote(job):
    job.write("a", model="1", own="a")
    job.write("b", own="bb")
    assert job.start("ab") == [{"model": b"1", "own": b"a"}, {"model": b"1", "own": b"bb"}]
    job.write("a", model="22")
    assert [one["model"] for one in job.start("ab")] == [b"22"] * 2


@pytest.mark.parametrize("restarts_first", [False, True])
def test_what_rank_0_deletes_is_deleted_from_the_copies_and_stays_away(job, restarts_first):
    job.save(1)
    job.wait()
    if restarts_first:
        job.start("ab")
    job.save(2)
    shutil.rmtree(job.root / "a/out/step1")
    job.wait(copying.ROUNDS_OF_GRACE + 3)
    assert job.files("copies") == ["2"] * 4 and (job.root / "b/out/step1").exists() != restarts_first
    assert job.start("cb", lost="a") == [saved(2)] * 2


def test_a_deleted_entry_comes_back_if_its_successor_is_lost_before_it_is_copied(job):
    job.save(1)
    job.wait()
    job.save(2)
    for host in "ab":
        shutil.rmtree(job.root / host / "out/step1")
    # Its own copy is a hard link, which outlasts the name.
    assert job.start("cb", lost="a") == [saved(1)] * 2


def test_a_job_on_one_host_and_a_host_that_returns_with_old_files(job):
    job.start("a")
    job.write("a", model="1")
    job.wait()
    job.write("a", model="torn")
    assert job.start("c", lost="a") == [{"model": b"1"}]
    job.write("c", model="22")
    job.wait()
    job.up.append("a")
    assert job.start("a", lost="c") == [{"model": b"22"}]
    assert [path.read_text() for path in job.root.glob("home/**/set-aside/*/model")] == ["torn"]


def test_half_written_files_of_torch_and_safetensors_are_known(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("data.pkl", bytes(1000))
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 800]}}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(800))
    for path in tmp_path.iterdir():
        whole = path.read_bytes()
        for length in (len(whole), 500, 10, 0):
            path.write_bytes(whole[:length])
            assert signs.is_torn(path) == (length < len(whole))
