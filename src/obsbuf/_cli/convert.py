"""`obsbuf convert`: demonstrations, to a declared schema and another format."""

import os
import shutil
import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from obsbuf._cli.demo_options import with_demo_options
from obsbuf._demos import convert as convert_files
from obsbuf._demos.errors import DemoError, shown
from obsbuf._demos.options import Options
from obsbuf._errors import printable
from obsbuf._files.drafts import remove

_Format = StrEnum("_Format", "obsbuf robomimic minari")


@with_demo_options
def convert(
    inputs: Annotated[list[Path], typer.Argument(help="Files or folders.", metavar="IN...")],
    out: Annotated[Path, typer.Argument(help="A file, or for Minari a folder.", metavar="OUT")],
    to: Annotated[_Format, typer.Option(help="The format to write.")] = _Format.obsbuf,
    compression: Annotated[int, typer.Option(min=0, max=9, help="The gzip level.")] = 1,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
    *,
    options: Options,
) -> None:
    """Convert or merge demonstration files."""
    from obsbuf._demos.exports.occupants import is_recording

    console = Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), DownloadColumn(), console=console)
    task = bar.add_task("converting")

    def show(done: int, total: int) -> None:
        bar.start()  # only now, so that a refusal is the only thing printed
        bar.update(task, completed=done, total=total)

    spare = _spare_name(out) if force and is_recording(out) else None
    try:
        settings: Any = {"to": to.value, "compression": compression, "force": force, **options}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Ignored: |obsbuf: ")  # the result has them too
            result = convert_files(inputs, out, progress=show, **settings)
    except BaseException:
        if spare and is_recording(out):
            remove(spare)
        bar.live.transient = True
        raise
    finally:
        if bar.live.is_started:
            bar.stop()
    if spare:
        print(
            f"warning: the recording that was replaced is kept as {shown(spare)}", file=sys.stderr
        )
    for line in result.warnings:
        print("warning:", printable(line), file=sys.stderr)
    for line in result.skipped:
        print("skipped", printable(line))
    print(f"wrote {result.episodes:,} episodes of {result.steps:,} steps in all to {shown(out)}")


def _spare_name(recording: Path) -> Path:
    """A second name that outlasts `--force`, since OUT is a recording when OUT was left out."""
    original = recording.resolve()
    spare = original.with_name(f"{original.name}.replaced")
    try:
        if original.is_dir():
            shutil.copytree(original, spare, copy_function=os.link)
        else:
            os.link(original, spare)
    except OSError as error:
        cause = f"looks like a recording, and cannot be kept as {shown(spare)} ({error.strerror})"
        raise DemoError(f"{shown(recording)} {cause}. Give a new name after the inputs.") from None
    return spare
