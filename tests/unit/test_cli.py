import inspect
import re
import shlex
import time
from datetime import datetime
from typing import get_args

import pytest
import typer

from raybootstrap.cli import job_file
from raybootstrap.cli.help import EXAMPLES
from raybootstrap.cli.main import app
from raybootstrap.core.findings import error
from raybootstrap.model import catalogue
from raybootstrap.model.results import EnvResult
from raybootstrap.render.views import view
from raybootstrap.render.words import finding_text
from raybootstrap.sources import arguments
from tests.bed.machine import CHECKOUT

DOCS = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def test_hosts_as_json(cli, tmp_path):
    (tmp_path / "lab.yaml").write_text("hosts: [a, me@b:2222]")
    status, report, _ = cli("hosts", "--json", "-i", "lab.yaml")
    assert (status, report["ok"], report["findings"]) == (0, True, [])
    assert report["hosts"] == [
        {"name": "a", "hostname": "a", "user": None, "port": None},
        {"name": "b", "hostname": "b", "user": "me", "port": 2222},
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("hosts missing.yaml", "can't be read"),
        ("status", "No inventory"),
        ("plan --frobnicate", "No such option"),
        ("submit --launcher slurm -- true", "slurm"),
        ("submit", "No command"),
        ("plan --from missing.json", "can't be read"),
        ("submit --nodes 2 -- true", "Ray driver"),
        ("submit --cwd /a --working-dir . -- true", "--working-dir ships"),
        ("up --launcher torch", "no command"),
        *((f"stop --grace={text}", "is not a time") for text in ("1h30", "30m1h", "-5", "nan", "1e999", "1:30", "")),
        ("submit --lost-after 4s -- true", "less than 5s"),
    ],
)
def test_bad_usage_exits_2_in_words_and_in_json(cli, words, message):
    command, *rest = words.split()
    status, out, err = cli(command, *rest)
    assert (status, out) == (2, "") and message in err and "Traceback" not in err
    status, report, _ = cli(command, "--json", *rest)
    assert (status, report["ok"]) == (2, False) and message in report["findings"][0]["message"]


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("90s", 90), ("15m", 900), ("1h30m", 5400), ("0.5d", 43200)])
def test_every_option_that_takes_a_time_takes_units(text, seconds):
    seen = set()
    for name, command in typer.main.get_command(app).commands.items():
        kinds = inspect.unwrap(
            command.callback, stop=lambda function: hasattr(function, "__signature__")
        ).__annotations__
        for option in command.params:
            # The only other number with a fraction is a bandwidth.
            if option.name != "min_busbw" and get_args(kinds[option.name])[:1] in ((float,), (float | None,)):
                seen.add(option.name)
                in_days = 90 if text == "90" else seconds / 86400
                given = command.make_context(name, [option.opts[0], text]).params[option.name]
                assert given == (in_days if option.name == "older_than" else seconds)
    assert seen >= {"timeout", "grace", "seconds", "budget", "wait", "older_than", "lost_after", "init_timeout"}


def test_since_takes_a_time_ago_or_a_date(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 10_000)
    assert [arguments.moment(text) for text in ("90", "90s", "1h30m", None)] == [9910, 9910, 4600, None]
    assert arguments.moment("2026-12-24") == datetime(2026, 12, 24).timestamp()


def test_text_from_hosts_is_neither_markup_nor_terminal_codes():
    text = finding_text(error("code", ["gpu1", "gpu2"], "[bold]a\x1b[2Jb\x07", "Fix it."))
    assert text.plain == "✗ gpu[1-2]: [bold]ab\n  Fix it. [code]"


def test_the_catalogue_has_every_code_and_the_docs_have_the_catalogue():
    files = [file for file in (CHECKOUT / "raybootstrap").rglob("*.py") if file.name != "catalogue.py"]
    source = "".join(file.read_text() for file in files)
    codes = set(re.findall(r'\b(?:error|warning|info|_start_failure)\)?\(\s*"([a-z0-9]+(?:-[a-z0-9]+)*)",', source))
    listed = {code for section in (catalogue.NOT_IGNORABLE | catalogue.IGNORABLE).values() for code in section}
    assert codes <= listed and all(f'"{code}"' in source for code in listed)
    published = (CHECKOUT / "docs/findings.md").read_text()
    assert published == catalogue.as_markdown() + "\n", "Run: raybootstrap findings > docs/findings.md"


def test_the_commands_in_docs_and_examples_parse():
    commands = typer.main.get_command(app).commands
    texts = [file.read_text() for file in [*DOCS, *(CHECKOUT / "examples").rglob("*.py")]]
    lines = [line for text in texts for line in re.findall(r"(?m)^ *raybootstrap ([a-z-]+(?: .*)?)$", text)]
    lines = [shlex.split(line, comments=True) for line in lines if line.split()[0] in commands]
    assert len(lines) > 15
    for name, *words in lines:
        commands[name].make_context(name, words[: words.index("--")] if "--" in words else words)


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    pages = [*DOCS, CHECKOUT / "CHANGELOG.md", CHECKOUT / "CONTRIBUTING.md", *CHECKOUT.glob("raybootstrap/**/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text())]
    assert len(links) > 100
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_the_inventories_and_job_files_in_docs_load(load, tmp_path):
    blocks = [
        block for file in DOCS for block in re.findall(r"```yaml\n(hosts:.*?|name:.*?)```", file.read_text(), re.S)
    ]
    job_files = [block for block in blocks if "\ncommand:" in block]
    assert blocks and all(load(block).hosts for block in blocks if block not in job_files)
    for block in job_files:
        (tmp_path / "job.yaml").write_text(block)
        assert job_file.read(tmp_path / "job.yaml").command


def test_facts_saved_in_format_1_replay(cli):
    status, report, _ = cli("plan", "--json", "--from", CHECKOUT / "tests/unit/saved_facts/format-1.json")
    assert (status, [(one["code"], one["hosts"]) for one in report["findings"]]) == (0, [("slower-network", ["gpu03"])])
    assert [(host["address"], len(host["gpus"])) for host in report["hosts"]] == [
        (f"10.77.0.{n}", 2) for n in (1, 2, 3)
    ]


def test_what_is_there_to_be_pasted_can_be():
    lines = finding_text(error("code", [], "No.", "Add:\nruntime:\n  packages: [torch]")).plain.splitlines()
    assert lines[-2:] == ["  packages: [torch]", "  [code]"]
    shell = view(EnvResult(head="a", env={"NCCL_SOCKET_IFNAME": "=ens5"}, unset=(), bin="/bin"))
    assert "export NCCL_SOCKET_IFNAME='=ens5'" in [line.plain for line in shell]


def test_help_has_every_command_under_a_task_with_an_example_that_parses():
    commands = typer.main.get_command(app).commands
    examples = {name: words for own in EXAMPLES.values() for name, words in own.items()}
    assert examples.keys() == commands.keys()
    for name, words in examples.items():
        commands[name].make_context(name, shlex.split(re.split(r"(^| )(--|>) ", words)[0]))


def test_each_commands_own_help_shows_its_example(cli):
    for name in typer.main.get_command(app).commands:
        status, text, _ = cli(name, "--help")
        assert not status and f"Example:\n    raybootstrap {name}" in text
