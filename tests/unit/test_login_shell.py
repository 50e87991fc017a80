"""The probe's login shell, with real start-up files in a made-up home."""

import pytest

from raybootstrap.core.names import CONTAINER_VARIABLE
from raybootstrap.onhost.facts import shell


@pytest.mark.parametrize("program", ["/bin/bash", "/bin/sh"])
@pytest.mark.parametrize("line", ["exec >/dev/null", "exec >~/log 2>&1", "exec >&-", ":"])
def test_a_profile_may_redirect_its_output(monkeypatch, tmp_path, program, line):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SHELL", program)
    (tmp_path / ".profile").write_text(f"export OF_PROFILE=1\n{line}\n")
    env, facts = shell.capture("echo ran >>~/runs; export OF_SETUP=1", log_in=True)
    assert facts == {"login_failure": None, "setup_failure": None}
    assert (tmp_path / "runs").read_text() == "ran\n"
    assert env["OF_PROFILE"] == env["OF_SETUP"] == "1" and "RAYBOOTSTRAP_COPY" not in env
    _, facts = shell.capture("echo ran >>~/runs; (exit 3)", log_in=True)
    assert facts["login_failure"] is None and "status 3" in facts["setup_failure"]
    assert (tmp_path / "runs").read_text() == "ran\nran\n"


def test_setup_in_an_images_container_does_not_read_the_homes_profile(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(CONTAINER_VARIABLE, "1")
    (tmp_path / ".profile").write_text("export OF_PROFILE=1\n")
    env, _ = shell.capture("export OF_SETUP=1", log_in=False)
    assert "OF_SETUP" in env and "OF_PROFILE" not in env
