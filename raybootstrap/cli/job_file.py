"""A job file: `submit`'s options and command as YAML. Its keys are made from the options, so the two can't differ."""

import dataclasses
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model
from typer import BadParameter

from raybootstrap.cli.options import JobOptions
from raybootstrap.core import shell_text
from raybootstrap.core.invalid_value import InvalidValue
from raybootstrap.model.inventory_file import Variable
from raybootstrap.sources import schema, text_file, validation, yaml_tree
from raybootstrap.sources.mistakes import Mistakes, suggestion

ONLY_FLAGS = ("job_file", "runtime_env_json", "address")
# Field names that differ from their flags.
KEYS = {"packages": "with"}
OTHER_WORDS = {"cmd": "command", "run": "command", "entrypoint": "command", "env_vars": "env", "num_nodes": "nodes"}
NEEDS_A_SHELL = re.compile(r"[$`|&;<>*~#\n]|^\w+=")
FOLDED_COMMAND = re.compile(r"^(command:\s*)>", re.MULTILINE)


class JobFile(NamedTuple):
    # By the fields of JobOptions. Only those that the file has.
    options: dict[str, Any]
    command: list[str]


def read(path: Path) -> JobFile:
    mistakes = Mistakes(str(path), "job-file-invalid")
    text, is_folded = FOLDED_COMMAND.subn(r"\1|", text_file.read_or_refuse(path, mistakes))
    data = yaml_tree.load(text, mistakes)
    if not isinstance(data, dict):
        raise mistakes.fatal(0, "expected `key: value` lines", "Write at least `command: python train.py`.")
    if is_folded and isinstance(data.get("command"), str):
        data["command"] = _folded(data["command"])
    model, values = _model(), {}
    try:
        loaded = model.model_validate({key: value for key, value in data.items() if value is not None})
        values = {name: getattr(loaded, name) for name in loaded.model_fields_set}
    except ValidationError as problem:
        keys = [field.alias or name for name, field in model.model_fields.items()]
        for details in problem.errors():
            place = tuple(part for part in details["loc"] if part != "[key]")
            if details["type"] == "extra_forbidden":
                close = suggestion(OTHER_WORDS.get(str(place[0]), str(place[0])), keys)
                mistakes.add(place, "there is no such key", close or f"The keys are: {', '.join(keys)}.")
            else:
                mistakes.add(place, *validation.explain(details, place))
    mistakes.raise_any()
    command = values.pop("command", [])
    return JobFile({name: _as_option(name, value, path.parent) for name, value in values.items()}, command)


def json_schema() -> dict[str, Any]:
    return schema.for_editors(_model(), "raybootstrap job")


def _as_option(name: str, value: Any, folder: Path) -> Any:
    if name == "env":
        return [key if text is None else f"{key}={text}" for key, text in value.items()]
    if isinstance(value, list):
        return [_as_option(name, item, folder) for item in value]
    if isinstance(value, Path):
        return folder / value.expanduser()
    is_wheel = name == "packages" and value.endswith(".whl") and "://" not in value and " @ " not in value
    return str(folder / os.path.expanduser(value)) if is_wheel else value


def _model() -> type[BaseModel]:
    words = BeforeValidator(_words, json_schema_input_type=str | list[str])
    fields: dict[str, Any] = {"command": (Annotated[list[str], words], Field(None, description="What to run."))}
    for field in (field for field in dataclasses.fields(JobOptions) if field.name not in ONLY_FLAGS):
        optional, option = get_args(field.type)
        kind: Any = next(iter(get_args(optional)), optional)
        if field.name == "env":
            kind = dict[Variable, str | None]
        elif field.name == "hosts":
            kind = Annotated[str, BeforeValidator(_joined, json_schema_input_type=str | list[str])]
        elif option.parser:
            kind = Annotated[float, BeforeValidator(_time(option.parser), json_schema_input_type=str)]
        elif get_args(kind):
            kind = Annotated[kind, BeforeValidator(_listed, json_schema_input_type=str | list[str])]
        fields[field.name] = (kind, Field(None, alias=KEYS.get(field.name), description=option.help, ge=option.min))
    return create_model("Job", __config__=ConfigDict(extra="forbid"), **fields)


def _folded(lines: str) -> str:
    """YAML's own folding would let a comment swallow all later lines, and would not join those that are indented."""
    paragraphs = re.split(r"\n\s*\n", shell_text.without_comments(lines).strip())
    return "\n".join(re.sub(r"[ \t]*(\\[ \t]*)?\n[ \t]*", " ", paragraph) for paragraph in paragraphs)


def _words(command: Any) -> Any:
    """A list arrives as it is. Text means what it would in a shell, though one is started only if it has work to do."""
    if not isinstance(command, str):
        return command
    command = shell_text.without_comments(command)
    line, parts = command.replace("\\\n", "").strip(), [part.words for part in shell_text.commands(command)]
    # Hydra's `seed=2` would pass for a variable, which is of no use in the last line.
    ends_in_variable = "\n" in line and parts[-1:] == [[]]
    if ends_in_variable or any(re.match(r"-|\+*\w+\.[\w.]+=|\+", words[0]) for words in parts[1:] if words):
        raise InvalidValue("each line is a command of its own, and one is only an argument", "Write `>` for the `|`.")
    if NEEDS_A_SHELL.search(line):
        # A line that fails must fail the job, wherever it stands.
        return ["bash", "-e", "-o", "pipefail", "-c", command.strip()]
    try:
        return shlex.split(line)
    except ValueError as problem:
        raise InvalidValue(f"it can't be split into words: {problem}", "Close its quotes, or give a list.") from None


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _joined(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else value


def _time(parse: Callable[[str], float]) -> Callable[[Any], float]:
    def checked(given: Any) -> float:
        try:
            return parse(given)
        except BadParameter as problem:
            cause, _, remedy = problem.message.partition(". ")
            raise InvalidValue(cause, remedy or "Give a longer time.") from None

    return checked
