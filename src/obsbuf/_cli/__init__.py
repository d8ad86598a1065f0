"""The `obsbuf` command. Progress goes to stderr and results to stdout."""

import io
import os
import sys
from typing import Annotated

import typer

from obsbuf._cli.check import check
from obsbuf._cli.collect import collect
from obsbuf._cli.convert import convert
from obsbuf._cli.doctor import doctor
from obsbuf._cli.inspect import inspect

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(collect)
app.command()(convert)
app.command()(inspect)
app.command()(check)
app.command()(doctor)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print("obsbuf", sys.modules["obsbuf"].__version__)
        raise typer.Exit


_VERSION = typer.Option("--version", "-V", help="Print the version.", callback=_show_version)


@app.callback()
def _describe(version: Annotated[bool, _VERSION] = False) -> None:
    """Carry observations from simulators to the learner."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a field's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="obsbuf")
    finally:
        try:
            sys.stdout.flush()
        except BrokenPipeError:  # as in `| head`. Python would complain of it on the way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
