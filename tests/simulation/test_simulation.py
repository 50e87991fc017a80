import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
# The invariant that each failure broke.
BROKEN = {"X2": "ran-again", "X3": "ran-again", "X4": "ran-again", "X5": "unfinished", "X6": "no-head"}


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *map(str, arguments)]
    return subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_the_invariants_hold_under_random_faults(first):
    run = simulate(first, 250)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize("failure", BROKEN)
def test_a_failure_that_real_hosts_showed_is_fixed(failure):
    run = simulate(0, 5, "--scenario", failure)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(("failure", "invariant"), BROKEN.items())
def test_a_failure_is_caught_when_its_fix_is_taken_out(failure, invariant):
    run = simulate(0, "--scenario", failure, "--without-fix", failure)
    assert run.returncode == 1
    assert "FAULT" in run.stdout
    assert "Seed 0 fails at" in run.stdout
    assert f" s. {invariant}: " in run.stdout, run.stdout


def test_a_seed_repeats_itself_whatever_ran_before_it():
    def events(run):
        return [line for line in run.stdout.splitlines() if "of CPU" not in line]

    broken = ["--scenario", "X3", "--without-fix", "X3"]
    alone = events(simulate(1, *broken))
    assert events(simulate(0, 2, *broken))[-len(alone) :] == alone


@pytest.mark.parametrize("seed", [27822, 34728, 44506, 68442, 72363, 74924, 81221, 91272])
def test_a_seed_that_once_failed(seed):
    run = simulate(seed)
    assert run.returncode == 0, run.stdout
