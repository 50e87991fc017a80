"""The typer app on which the commands register.

`Cluster` and `handlers` are imported only when a command runs, so that --help is quick.
"""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.models import CommandFunctionType

from raybootstrap import __version__
from raybootstrap.cli.help import CommandsByTask, OptionsByTopic
from raybootstrap.cli.options import Common

if TYPE_CHECKING:
    from raybootstrap.cli.invocation import Invocation
    from raybootstrap.model.results import Result


class _App(typer.Typer):
    def command(self, *arguments: Any, **settings: Any) -> Callable[[CommandFunctionType], CommandFunctionType]:
        return super().command(*arguments, cls=OptionsByTopic, **settings)


app = _App(
    cls=CommandsByTask,
    help="Turn GPU machines into a Ray cluster that is proven able to train.",
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
Command = Annotated[list[str] | None, Argument(metavar="-- CMD...", help="What to run.", show_default=False)]
Detach = Annotated[bool, Option("--detach", "--no-wait", "-d", help="Return once Ray has accepted the job.")]
Ignore = Annotated[list[str] | None, Option(metavar="CODE", help="Go on in spite of this finding.")]
NoCheck = Annotated[bool, Option("--no-check", help="Skip the quick collective check.")]
OPTIONS_END_AT_COMMAND = {"allow_interspersed_args": False}


def run(common: Common, task: Callable[["Invocation"], "Result"], file: Path | None = None) -> int:
    """Runs a command's task, shows its result, and returns the exit status. `file` is the positional inventory."""
    from raybootstrap.cli import invocation

    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()
    return invocation.run(common, task, file)


@app.callback(invoke_without_command=True)
def _root(context: typer.Context, version: Annotated[bool, Option("--version", help="Print it.")] = False) -> None:
    if version or not context.invoked_subcommand:
        print(f"raybootstrap {__version__}" if version else context.get_help())
        raise typer.Exit(0 if version else 2)
