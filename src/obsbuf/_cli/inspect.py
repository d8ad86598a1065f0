"""`obsbuf inspect`: what a demonstration file holds, what is odd about it, and how it looks."""

import contextlib
import json
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from obsbuf._cli.demo_options import with_demo_options
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.options import Options, checked
from obsbuf._errors import printable
from obsbuf._memory.limits import in_units

_LENGTHS = "{min:,} to {max:,} steps, median {median:,.10g}"
_TASKS = 10


@with_demo_options
def inspect(
    files: Annotated[list[Path], typer.Argument(help="Files or folders.", metavar="FILE...")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
    scan_all: Annotated[bool, typer.Option("--all", help="Check every value.")] = False,
    sheet: Annotated[Path | None, typer.Option(help="Draw a contact sheet, as .png.")] = None,
    video: Annotated[Path | None, typer.Option(help="Draw an episode, as .mp4 or .gif.")] = None,
    episode: Annotated[int | None, typer.Option(min=0, help="Which episode to draw.")] = None,
    *,
    options: Options,
) -> None:
    """Describe demonstrations or a saved buffer. Several are taken together, as by `convert`."""
    from obsbuf._datasets import pictures
    from obsbuf._datasets.loading import load
    from obsbuf._datasets.report import report

    if sheet and video and sheet.resolve() == video.resolve():
        raise DemoError(f"--sheet and --video: expected two names, found {shown(sheet)} for both.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "obsbuf: ")  # the report has them
        collection, handles = load(files, checked(options), skip_odd_lengths=True)
    if episode is not None and not (sheet or video):
        collection.findings.ignored.append(
            "--episode has no effect, as it is for --sheet and --video"
        )
    with contextlib.closing(handles):
        results = report(collection, scan_all=scan_all)
        if video:
            pictures.video(collection, video, episode)
        if sheet:
            pictures.sheet(collection, sheet, episode)
    if as_json:
        print(json.dumps(results))
        return
    for label, text in _lines(results):
        print(f"{label:<12}{printable(text)}")


def _lines(results: dict[str, Any]) -> list[tuple[str, str]]:
    fields = results["fields"]
    successful = "" if results["successful"] is None else f" ({results['successful']:,} successful)"
    lines = [
        ("format", results["format"]),
        ("episodes", f"{results['episodes']:,}{successful}"),
        ("steps", f"{results['steps']:,}"),
        *([("lengths", _LENGTHS.format(**results["lengths"]))] if results["lengths"] else []),
        ("in memory", in_units(results["bytes"])),
        *(("split", f"{shown(name)}: {count:,}") for name, count in results["splits"].items()),
    ]
    tasks = list(results["tasks"].items())
    lines += [("task", f"{shown(text)}: {count:,}") for text, count in tasks[:_TASKS]]
    if len(tasks) > _TASKS:
        lines.append(("task", f"and {len(tasks) - _TASKS:,} more, which --json lists"))
    width = min(60, max((len(shown(path)) for path in fields), default=0))
    for path, field in fields.items():
        if not path.startswith("next_obs"):
            label = "extra" if path.startswith("extras/") else "field"
            lines.append((label, f"{shown(path):<{width}}  {field['dtype']} {field['shape']}"))
    roles = {path.partition("/")[0] for path in fields}
    lacking = [r for r in ("obs", "action", "reward", "terminated", "truncated") if r not in roles]
    if "obs" in roles and not results["has_last_obs"]:
        lacking.append("the observation after each last step")
    lines += [("lacks", ", ".join(lacking))] if lacking else []
    return lines + [("warning", text) for text in results["warnings"]]
