"""`obsbuf convert`: demonstrations, to a declared schema and another format."""

import sys
import warnings
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from obsbuf._cli.demo_options import with_demo_options
from obsbuf._datasets import convert as convert_files
from obsbuf._datasets.errors import shown
from obsbuf._datasets.options import Options
from obsbuf._errors import printable

_Format = StrEnum("_Format", "obsbuf robomimic minari lerobot")


@with_demo_options
def convert(
    inputs: Annotated[list[Path], typer.Argument(help="Files or folders.", metavar="IN...")],
    out: Annotated[Path, typer.Argument(help="A file, or a dataset's folder.", metavar="OUT")],
    to: Annotated[_Format, typer.Option(help="The format to write.")] = _Format.obsbuf,
    fps: Annotated[float | None, typer.Option(help="For LeRobot: steps per second.")] = None,
    task: Annotated[
        str | None, typer.Option(help="For LeRobot: the task of episodes that have none.")
    ] = None,
    lossless: Annotated[
        bool, typer.Option("--lossless", help="For LeRobot: PNG images, not lossy video.")
    ] = False,
    compression: Annotated[int, typer.Option(min=0, max=9, help="The gzip level.")] = 1,
    force: Annotated[bool, typer.Option("--force", help="Replace OUT if it exists.")] = False,
    *,
    options: Options,
) -> None:
    """Convert or merge demonstration files."""
    console = Console(stderr=True)
    bar = Progress(*Progress.get_default_columns(), DownloadColumn(), console=console)
    job = bar.add_task("converting")

    def show(done: int, total: int) -> None:
        bar.start()  # only now, so that a refusal is the only thing printed
        bar.update(job, completed=done, total=total)

    try:
        settings: Any = {"to": to.value, "compression": compression, "force": force, **options}
        settings |= {"fps": fps, "task": task, "lossless": lossless}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Ignored: |obsbuf: ")  # the result has them too
            result = convert_files(inputs, out, progress=show, **settings)
    except BaseException:
        bar.live.transient = True
        raise
    finally:
        if bar.live.is_started:
            bar.stop()
    for line in result.warnings:
        print("warning:", printable(line), file=sys.stderr)
    for line in result.skipped:
        print("skipped", printable(line))
    print(f"wrote {result.episodes:,} episodes of {result.steps:,} steps in all to {shown(out)}")
