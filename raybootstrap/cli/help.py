"""What `--help` shows: the commands by task, and an example of each."""

import re
from typing import Any

from typer import BadParameter
from typer.core import TyperCommand, TyperGroup

EXAMPLES = {
    "Set up a cluster": {
        "init": "'gpu[01-04]'",
        "hosts": "inventory.yaml",
        "plan": "inventory.yaml",
        "up": "inventory.yaml",
        "wheelhouse": "inventory.yaml",
        "down": "",
    },
    "Check it": {
        "status": "--watch",
        "check-nccl": "--pairs",
        "check-gpus": "--seconds 600",
        "report": "--output cluster.html",
    },
    "Run jobs": {
        "submit": "--name tune --launcher torch -- python train.py",
        "jobs": "tune",
        "logs": "-f --tail 20 tune",
        "stop": "tune",
        "resubmit": "--recover tune -- --lr 1e-4",
    },
    "Move files": {"push": "./corpus data/corpus", "fetch": "tune out --to results", "clean": "--older-than 30"},
    "Debug": {
        "diagnose": "tune",
        "profile": "tune --output tune.html",
        "shell": "--gpus 1 -- python train.py",
        "exec": "-- nvidia-smi -L",
        "forward": "gpu01:6006",
        "dashboard": "",
        "env": "",
    },
    "Keep it running": {"supervise": "inventory.yaml", "cordon": "gpu03 --reason 'a loud fan'", "uncordon": "gpu03"},
    "Inside a scheduler's job": {
        "slurm": "--launcher torch -- python train.py",
        "sagemaker": "--launcher torch -- python train.py",
    },
    "Look up": {"findings": "", "schema": "> inventory.schema.json"},
}
# What people type who come from Docker, Slurm, Ray or Kubernetes.
OTHER_WORDS = {
    "version": "--version",
    **dict.fromkeys(("ps", "ls", "list", "queue", "squeue", "job"), "jobs"),
    **dict.fromkeys(("cancel", "kill", "scancel"), "stop"),
    **dict.fromkeys(("run", "launch", "sbatch"), "submit"),
    **dict.fromkeys(("tail", "attach"), "logs -f"),
    **{"start": "up", "ssh": "shell", "check": "check-nccl", "cp": "fetch", "pull": "fetch", "drain": "cordon"},
}
LAUNCHER_HINTS = {
    "torchrun": "Use `--launcher torch`, which does what torchrun does.",
    **dict.fromkeys(("mpirun", "mpiexec"), "Use `--launcher mpi`."),
    **dict.fromkeys(
        ("accelerate", "deepspeed"), "Use `--launcher torch` with the script, or `node` with your own line."
    ),
}
# A command with more options than this has them in groups, by their parameters' names.
MOST_UNGROUPED = 12
TOPICS = {
    "Where it runs": "launcher nproc_per_node nodes hosts exclude after",
    "What it takes along": "job_file working_dir cwd env env_file packages requirements runtime_env runtime_env_json",
    "When it fails or hangs": "recover max_restarts checkpoints timeout hang_timeout diagnose_after lost_after notify",
    "The check": "backend import_timeout init_timeout collective_timeout no_check",
    "The cluster, and output": "inventory group accept_new_host_keys json verbose help",
}
PLACEHOLDERS = {"int": "N", "float": "N", "path": "PATH", "list[Path]": "PATH", "str": "TEXT", "list[str]": "TEXT"}


class OptionsByTopic(TyperCommand):
    """Shows a command's options in groups, and without the parser's own words for their types."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        records = [(param, record) for param in self.get_params(ctx) if (record := param.get_help_record(ctx))]
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", "Options", *TOPICS)}
        topics = {name: title for title, names in TOPICS.items() for name in names.split()}
        for param, (usage, text) in records:
            is_argument = param.param_type_name == "argument"
            topic = topics.get(param.name or "", "Options") if len(records) > MOST_UNGROUPED else "Options"
            usage = re.sub(r" <[^|]*>$", "", usage) if is_argument else re.sub(r"<(.*?)( range)?>", _placeholder, usage)
            text = re.sub(r"\s*\[[\d.<=]*x[<>=\d.]+\]|; [\d.<=]*x[<>=\d.]+", "", text)
            sections["Arguments" if is_argument else topic].append((usage, text))
        for title in filter(sections.get, sections):
            with formatter.section(title):
                formatter.write_dl(sections[title])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except BadParameter as problem:
            problem.message = problem.message.removeprefix("Value error, ")
            hints = [hint for word, hint in LAUNCHER_HINTS.items() if repr(word) in problem.message]
            if hints and problem.param and problem.param.name == "launcher":
                problem.message += f" {hints[0]}"
            raise


def _placeholder(found: re.Match[str]) -> str:
    return PLACEHOLDERS.get(found[1], found[1])


class CommandsByTask(TyperGroup):
    """Groups the commands by task in --help, and adds an example to each."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        examples = {name: example for group in EXAMPLES.values() for name, example in group.items()}
        for name, command in self.commands.items():
            # \b keeps the paragraph from being wrapped.
            command.epilog = f"\b\nExample:\n  raybootstrap {name} {examples[name]}".rstrip()

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in OTHER_WORDS:
            ctx.fail(f"No such command {args[0]!r}. Did you mean `raybootstrap {OTHER_WORDS[args[0]]}`?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for task, names in EXAMPLES.items():
            with formatter.section(task):
                formatter.write_dl([(f"{name:10}", self.commands[name].get_short_help_str(100)) for name in names])
