"""What a real torch records of its optimizer's steps."""

import os
import pickle
import subprocess
import sys

import pytest

from raybootstrap.core.checkpoints.samples import step_before
from raybootstrap.core.names import STEPS_VARIABLE
from raybootstrap.onhost.checkpoints.step_logs import StepLogs
from raybootstrap.onhost.system import code_cache, processes
from raybootstrap.transport import bootstrap

TRAINING = """
import time, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.AdamW(model.parameters())
model(torch.ones(2)).sum().backward()
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    env = {**os.environ, "PYTHONPATH": str(code_cache.install(bootstrap._sources())), STEPS_VARIABLE: "1"}

    def start(script):
        command = [sys.executable, "-c", TRAINING + script]
        return subprocess.Popen(
            command, cwd=tmp_path, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    return start


def test_each_file_is_dated_by_the_steps_before_it_even_after_a_crash(start, tmp_path):
    script = """
def train(steps):
    for _ in range(steps):
        time.sleep(0.02), optimizer.step()
for _ in range(3000):
    optimizer.step()
torch.save(1, "w2.pt"), time.sleep(0.1), torch.save(1, "w3.pt")
print(flush=True), input(), train(5)
torch.save(2, "w4.pt"), __import__("os")._exit(1)
"""
    logs = StepLogs()
    with start(script) as rank:
        rank.stdout.readline()
        logs.find({rank.pid: list(processes.open_files(rank.pid))})
        rank.communicate("\n")
    logs.find({})
    times = [(tmp_path / f"w{number}.pt").stat().st_mtime_ns for number in (2, 3, 4)]
    assert [step_before(logs.latest(), time_ns)[1] for time_ns in times] == [3000, 3000, 3005]
    assert logs.count(rank.pid) == 3005


def test_a_compiled_step_is_compiled_once(start):
    script = """
graphs = []
step = torch.compile(optimizer.step, backend=lambda graph, inputs: graphs.append(graph) or graph)
optimizer.step(), step(), step()
before = len(graphs)
for _ in range(5):
    step()
print(before > 0, len(graphs) - before)
"""
    assert start(script).communicate()[0].split() == ["True", "0"]


def test_a_data_loaders_workers_add_no_steps(start):
    script = """
optimizer.step()
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2, multiprocessing_context="fork"))
print(*(worker.pid for worker in batches._workers), flush=True), input()
"""
    logs = StepLogs()
    with start(script) as rank:
        pids = [rank.pid, *map(int, rank.stdout.readline().split())]
        logs.find({pid: list(processes.open_files(pid)) for pid in pids})
        rank.communicate("\n")
    assert sorted(map(logs.count, pids)) == [0, 0, 1]


def test_a_scripts_own_optimizer_can_be_pickled_for_a_python_with_no_hook(start, tmp_path):
    script = """
from ray import cloudpickle
class Lion(torch.optim.Optimizer):
    def step(self):
        return "stepped"
own = Lion(model.parameters(), {})
own.step()
open("sent", "wb").write(cloudpickle.dumps(own))
"""
    with start(script) as rank:
        assert rank.wait() == 0
    assert pickle.loads((tmp_path / "sent").read_bytes()).step() == "stepped"
