"""Prints what programs may rely on, a line for each thing. It runs under any release."""

import dataclasses
import enum
import inspect
import typing

import pydantic
import typer

import raybootstrap
import raybootstrap.job
from raybootstrap.cli import options
from raybootstrap.cli.main import app
from raybootstrap.model import catalogue, results
from raybootstrap.model.inventory_file import InventoryFile


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        for option in command.params:
            default = option.default.value if isinstance(option.default, enum.Enum) else option.default
            yield from (f"flag {name} {flag} = {default}" for flag in option.opts)
    for name, kind in inspect.getmembers(options, inspect.isclass):
        if issubclass(kind, enum.Enum):
            yield from (f"choice {name} {one.value}" for one in kind)


def parameters(name, function):
    yield f"python {name}"
    for position, one in enumerate(inspect.signature(function).parameters.values()):
        place = one.kind.name.lower() if one.kind in (one.KEYWORD_ONLY, one.VAR_KEYWORD) else position
        default = "" if callable(one.default) else f" = {one.default!r}"
        yield f"python {name}({one.name}{default}) {place}"


def python_api():
    for module in (raybootstrap, raybootstrap.job):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(thing):
                yield from parameters(path, thing)
            elif issubclass(thing, Exception):
                yield from (f"python {path} is {base.__name__}" for base in thing.__mro__)
            elif fields_of(thing):
                yield from keys("python", thing, path)
            else:
                for method, function in inspect.getmembers(thing, inspect.isfunction):
                    if not method.startswith("_") or method.endswith("__"):
                        yield from parameters(f"{path}.{method}", function)


def fields_of(kind):
    if not inspect.isclass(kind) or not kind.__module__.startswith("raybootstrap"):
        return {}
    if issubclass(kind, pydantic.BaseModel):
        return {name: field.annotation for name, field in kind.model_fields.items() if not field.exclude}
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"):
        return typing.get_type_hints(kind)
    return {}


def keys(label, kind, path):
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"{label} {path} = {value}" for value in typing.get_args(kind))
    for inner in typing.get_args(kind):
        yield from keys(label, inner, path)
    for name, annotation in fields_of(kind).items():
        yield f"{label} {path}.{name}"
        yield from keys(label, annotation, f"{path}.{name}")


def surface():
    yield from flags()
    yield from python_api()
    yield from keys("inventory", InventoryFile, "")
    for name, kind in inspect.getmembers(results, inspect.isclass):
        if issubclass(kind, results.Result):
            yield from keys("json", kind, name)
    rows = catalogue.as_markdown().splitlines()
    yield from (f"code {row.split('`')[1]}" for row in rows if row.startswith("| `"))


if __name__ == "__main__":
    print(*sorted(set(surface())), sep="\n")
