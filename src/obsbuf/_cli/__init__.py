"""The `obsbuf` command. Progress goes to stderr and results to stdout."""

import io
import sys

import typer

from obsbuf._cli.check import check
from obsbuf._cli.collect import collect
from obsbuf._cli.convert import convert
from obsbuf._cli.doctor import doctor
from obsbuf._cli.inspect import inspect

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(collect)
app.command()(convert)
app.command()(inspect)
app.command()(check)
app.command()(doctor)


@app.callback()
def _describe() -> None:
    """Carry observations from simulators to the learner."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a field's name may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="obsbuf")
