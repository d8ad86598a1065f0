"""The options that `convert` and `inspect` share: how to read a file, and what to make of it."""

import functools
import inspect
import re
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from obsbuf._cli.mistakes import reported
from obsbuf._contract.schema import Schema
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.options import Options
from obsbuf._datasets.text_files import read_text
from obsbuf._errors import ContractError, brief, with_origin

_Order = StrEnum("_Order", "rgb bgr")
_Ends = StrEnum("_Ends", "either terminals timeouts")
_Dones = StrEnum("_Dones", "terminated truncated")
_Flag = StrEnum("_Flag", "false last")


def _option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(
        *names, help=text, rich_help_panel="Reading", show_default=False, **settings
    )


def _options(
    mapping: Annotated[Path | None, _option("A TOML file that names the datasets.")] = None,
    schema: Annotated[Path | None, _option("A JSON schema for the observations.")] = None,
    action_schema: Annotated[Path | None, _option("A JSON schema for the actions.")] = None,
    field: Annotated[
        list[str] | None,
        _option("Keep, rename or concatenate fields. Repeat it.", metavar="NAME[=SOURCE,...]"),
    ] = None,
    resize: Annotated[
        list[str] | None,
        _option("Resize all frames, or those of NAME. Repeat it.", metavar="[NAME=]HEIGHTxWIDTH"),
    ] = None,
    split: Annotated[str | None, _option("Keep the episodes of one mask or split.")] = None,
    successful: Annotated[bool, _option("Keep successful episodes.", "--successful")] = False,
    successful_by: Annotated[
        str | None, _option("Keep episodes whose last row of this is 1.", metavar="COLUMN")
    ] = None,
    limit: Annotated[int | None, _option("Keep the first N episodes.", min=1, metavar="N")] = None,
    skip_bad: Annotated[bool, _option("Leave out and report bad episodes.", "--skip-bad")] = False,
    allow_external: Annotated[
        bool, _option("Follow links out of the input's folder.", "--allow-external")
    ] = False,
    fill_missing: Annotated[
        bool, _option("Read missing Zarr chunks as the fill value.", "--fill-missing")
    ] = False,
    jpeg_order: Annotated[_Order | None, _option("The channel order inside JPEGs.")] = None,
    flip: Annotated[bool | None, _option("Flip frames top to bottom.", "--flip/--no-flip")] = None,
    realign: Annotated[bool, _option("Pair each obs with the next action.", "--realign")] = False,
    episode_ends: Annotated[_Ends | None, _option("Which D4RL flags end an episode.")] = None,
    max_steps: Annotated[int | None, _option("The step limit of a D4RL env.", min=1)] = None,
    dones: Annotated[_Dones | None, _option("What the file's end flag means.")] = None,
    drop_last: Annotated[
        bool, _option("Leave out last steps that have no successor.", "--drop-last")
    ] = False,
    reward: Annotated[
        str | None,
        _option("The reward if the file has none, or a sparse one.", metavar="NUMBER|success|last"),
    ] = None,
    terminated: Annotated[
        _Flag | None,
        _option("If the file lacks it: never set, or on last steps.", case_sensitive=False),
    ] = None,
    truncated: Annotated[_Flag | None, _option("Likewise.", case_sensitive=False)] = None,
) -> Options:
    given: dict[str, Any] = {k: getattr(v, "value", v) for k, v in locals().items()}
    given |= {
        "obs": _schema(given.pop("schema")),
        "action": _schema(given.pop("action_schema")),
        "fields": _fields(given.pop("field") or []),
        "resize": dict(map(_size, resize)) if resize else None,
        "reward": reward if reward in (None, "success", "last") else _number(str(reward)),
        "successful": successful if given.pop("successful_by") is None else successful_by,
        **{name: False for name in ("terminated", "truncated") if given[name] == "false"},
    }
    options: Any = {name: value for name, value in given.items() if value is not None}
    return Options(**options)  # type: ignore[typeddict-item]


def with_demo_options(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options above, gathered in its last parameter, and reports mistakes."""
    shared = inspect.signature(_options).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        with reported(DemoError, OSError):
            try:
                options = _options(**{name: arguments.pop(name) for name in shared})
                command(**arguments, options=options)
            except ContractError as error:
                for each in error.errors:
                    each.fix = _for_json(each.fix)
                raise

    *own, _ = inspect.signature(command).parameters.values()
    parameters = [*own, *shared.values()]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _for_json(fix: str) -> str:
    """A fix that names arguments of `Field` or `Schema`, as a schema's file spells them."""
    fix = fix.replace("lossy=True", '"lossy": true')
    fix = fix.replace('Schema(..., unknown="ignore")', '"unknown": "ignore"')
    return re.sub(r'\b(source|history)=(")?', lambda m: f'"{m[1]}"' + ': "' * bool(m[2]), fix)


def _schema(path: Path | None) -> Schema | None:
    try:
        return None if path is None else Schema.from_json(read_text(path))
    except ContractError as error:
        raise with_origin(error, shown(path or "")) from None


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise DemoError(
            f"--reward: expected a number, success or last, found {brief(text)}."
        ) from None


def _size(text: str) -> tuple[str, tuple[int, int]]:
    side = r"\s*([1-9][0-9]{0,8})\s*"
    if not (match := re.fullmatch(rf"(?:(.*)=)?{side}[xX×,]{side}", text)):
        raise DemoError(f"--resize: expected 96x128 or NAME=96x128, found {brief(text)}.")
    return (match[1] or "").strip(), (int(match[2]), int(match[3]))


def _fields(texts: list[str]) -> dict[str, str | list[str]] | None:
    fields: dict[str, str | list[str]] = {}
    for text in texts:
        name, has_source, source = map(str.strip, text.partition("="))
        if name in fields:
            raise DemoError(f"--field: {brief(name)} is given twice.")
        parts = [part.strip() for part in source.split(",") if part.strip()]
        fields[name] = name if not has_source else parts if "," in source else source
    return fields or None
