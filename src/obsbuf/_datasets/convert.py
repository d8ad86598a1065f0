"""Converts demonstrations to a declared schema and another format, in bounded memory."""

import contextlib
import errno
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Unpack

from obsbuf._arguments import flag, whole_number
from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import pieces
from obsbuf._datasets.errors import DemoError, shown, warn_of_ignored
from obsbuf._datasets.findings import UNSEEN_FLAGS, Fault
from obsbuf._datasets.inputs import MINARI_DATA, input_files, input_paths
from obsbuf._datasets.options import FileName, Options, checked, spelled
from obsbuf._errors import warn
from obsbuf._threads import delaying_exit


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote, and what it left out."""

    episodes: int
    steps: int
    skipped: list[str]
    warnings: list[str]


def convert(
    source: FileName | Sequence[FileName],
    target: FileName,
    *,
    to: Literal["obsbuf", "robomimic", "minari"] = "obsbuf",
    compression: int = 1,
    force: bool = False,
    progress: Callable[[int, int], object] | None = None,
    **options: Unpack[Options],
) -> Conversion:
    """Write the episodes of one or more inputs to `target`, whole or not at all.

    Args:
        to: The format to write. For `"minari"`, `target` is the dataset's folder.
        compression: The gzip level, from 0 to 9. At 0 chunks are stored, with their checksums.
        force: Replace `target` if it exists.
        progress: Called with the bytes done and the bytes in all.
        options: Those of `Demos.open`.

    Raises:
        DemoError: An input cannot be read, or the format cannot hold it.
        ContractError: The data does not fit `obs=` or `action=`.
        FileExistsError: `target` exists, and `force` is not set.
    """
    with delaying_exit(), contextlib.ExitStack() as stack:
        from obsbuf._datasets.loading import load
        from obsbuf._datasets.writers import WRITERS, write_collection
        from obsbuf._datasets.writers.existing import may_be_an_input
        from obsbuf._datasets.writers.hdf5 import Output

        if to not in WRITERS:
            raise ValueError(f"to: expected one of {tuple(WRITERS)}, found {to!r}.")
        if whole_number("compression", compression, least=0) > 9:
            raise ValueError(
                f"compression: expected a gzip level from 0 to 9, found {compression}."
            )
        paths, path, options = input_paths(source), Path(target).absolute(), checked(options)
        force = flag("force", force)

        def check_vacant() -> None:
            if os.path.lexists(path) and not force:
                text = f"The output exists; pass {spelled('force')} to replace it"
                if may_be_an_input(path, paths, to):
                    text = "The output exists, and looks like an input. Name a new output, last"
                raise FileExistsError(errno.EEXIST, text, os.fspath(target))

        check_vacant()
        _check_target(path, to, [file for each in paths for file in input_files(each)])
        collection, handles = load(paths, options)
        stack.callback(handles.close)
        if not collection.episodes:
            reasons = (f" {text[0].upper()}{text[1:]}." for text in collection.findings.warnings)
            raise DemoError(f"There is no episode to write.{''.join(reasons)}")
        warn_of_ignored(collection.findings.ignored)
        if to == "obsbuf" and UNSEEN_FLAGS in collection.findings.notes:
            warn(f"obsbuf: a flag is never seen: {UNSEEN_FLAGS}.")
        output = Output(path, compression, check_vacant, progress or (lambda done, total: None))
        try:
            written = write_collection(collection, to, output)
        except DemoError:
            if not (options.get("skip_bad") and _drop_unreadable(collection)):
                raise
            written = write_collection(collection, to, output)
    return Conversion(
        len(written.episodes), written.steps, written.findings.skipped, written.findings.warnings
    )


def _check_target(path: Path, to: str, inputs: list[Path]) -> None:
    file = path / "data" / MINARI_DATA if to == "minari" else path
    if file.exists() and any(each.exists() and each.samefile(file) for each in inputs):
        raise DemoError(f"{shown(path)} is an input. Write to another name.")
    if to != "minari" or not path.exists():
        return
    if not path.is_dir() or ((path / "data").exists() and not file.exists()):
        raise DemoError(f"{shown(path)} is not a Minari dataset, so it is not replaced.")


def _drop_unreadable(collection: Collection) -> bool:
    """Reads everything, to find all the damage at once. Whether that left some, and not all."""
    sound = []
    for episode in collection.episodes:
        try:
            _ = episode.metadata(), episode.task
            for column in episode.columns.values():
                for _ in pieces([column]):
                    pass
            sound.append(episode)
        except DemoError as error:
            collection.findings.faults.append(Fault(episode.title, str(error)))
    is_mended = 0 < len(sound) < len(collection.episodes)
    collection.episodes = sound
    return is_mended
