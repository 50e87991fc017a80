"""The program as a shell meets it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest

from raybootstrap import __version__

PROGRAM = str(Path(sys.executable).with_name("raybootstrap"))
REPLAY = ["plan", "--from", str(Path(__file__).with_name("saved_facts") / "format-1.json")]
COLOUR = re.compile(r"\x1b\[[0-9;]*\b3\dm")


def on_a_terminal(words, **env):
    terminal = pexpect.spawn(
        PROGRAM, words, dimensions=(24, 80), env={"TERM": "xterm", "LANG": "C.UTF-8", **env}, encoding="utf-8"
    )
    return terminal.read()


def test_no_color_and_eighty_columns():
    assert COLOUR.search(on_a_terminal(REPLAY))
    text = on_a_terminal(REPLAY, NO_COLOR="1")
    table = re.sub(r"\x1b\[[0-9;]*m", "", text).partition("\r\n\r\n")[0]
    assert not COLOUR.search(text) and "H100" in table and max(map(len, table.splitlines())) <= 80


@pytest.mark.parametrize("words", [["--help"], ["findings"], ["schema"], REPLAY, [*REPLAY, "--json"]])
def test_a_closed_pipe_ends_it_quietly(words):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([PROGRAM, *words], stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert done.returncode == 141 and "Error" not in done.stderr


def test_version_completion_and_a_light_help():
    def run(*words, **env):
        return subprocess.run([PROGRAM, *words], env=env, capture_output=True, text=True)

    assert run("--version").stdout == f"raybootstrap {__version__}\n"
    typed = {"_RAYBOOTSTRAP_COMPLETE": "complete_bash", "COMP_WORDS": "raybootstrap d", "COMP_CWORD": "1"}
    assert sorted(run(**typed).stdout.split()) == ["dashboard", "diagnose", "down"]
    assert not re.search(
        r"\| +(ray|rich|fabric|boto3)$", run("--help", PYTHONPROFILEIMPORTTIME="1").stderr, re.MULTILINE
    )
