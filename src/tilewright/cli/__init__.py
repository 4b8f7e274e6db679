"""The `tilewright` command."""

import contextlib
import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import tilewright
from tilewright.base.errors import Error
from tilewright.bench.results import inert
from tilewright.cli.bench import bench
from tilewright.cli.cache import cache
from tilewright.cli.demo import demo
from tilewright.cli.info import info
from tilewright.cli.inspect import inspect
from tilewright.cli.kernels import kernels
from tilewright.cli.tune import tune

_app = typer.Typer(
    help="GPU kernels written in Python.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (info, demo, bench, tune, kernels, inspect):
    _app.command()(_command)
_app.add_typer(cache, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tilewright {tilewright.__version__}")
        raise typer.Exit


@_app.callback()
def _own_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


def _flush_output() -> None:
    try:
        print(end="", flush=True)
    except OSError as error:
        with contextlib.suppress(OSError):
            sys.stdout.close()  # Otherwise Python would try again as it exits.
        raise Error(f"cannot write to standard output: {error.strerror}") from None


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command line, and exits."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack a letter of a name from a table.
    try:
        try:
            _app(args=arguments, prog_name="tilewright")
        finally:
            _flush_output()
    except (Error, OSError) as error:
        message = "\n".join([f"error: {error}", *getattr(error, "__notes__", ())])
        print(*map(inert, message.expandtabs().split("\n")), sep="\n", file=sys.stderr)
        sys.exit(1)
