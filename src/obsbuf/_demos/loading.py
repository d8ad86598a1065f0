"""From names of files and options to one collection of episodes that agree."""

import os
from collections.abc import Sequence
from pathlib import Path

from obsbuf._demos.adjusting import adjust
from obsbuf._demos.agreement import settle
from obsbuf._demos.collection import Collection, Fault, Recording
from obsbuf._demos.columns import Column
from obsbuf._demos.errors import DemoError, listed, shown
from obsbuf._demos.files import Handles
from obsbuf._demos.formats import read_file
from obsbuf._demos.formats.minari import SPACES, data_file
from obsbuf._demos.links import Fence
from obsbuf._demos.options import FileName, Options, spelled
from obsbuf._demos.outline import natural, outline
from obsbuf._demos.reshaping import reshape
from obsbuf._demos.stored import Place
from obsbuf._errors import brief

_SUFFIXES = (".h5", ".hdf5", ".hdf")
_FOR_SOME_FILES = {
    "jpeg_order": "JPEG frames",
    "episode_ends": "D4RL files",
    "max_steps": "D4RL files and flat mappings",
}


def input_paths(inputs: FileName | Sequence[FileName]) -> list[Path]:
    names = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not names:
        raise DemoError("Expected at least one input.")
    return [Path(name).absolute() for name in names]


def input_files(path: Path) -> list[Path]:
    """A file, the one in a Minari dataset, or every HDF5 file in a folder."""
    if not os.path.isdir(path):  # noqa: PTH112  (never raises)
        return [path]
    if found := data_file(path):
        return [found]
    try:
        files = [f for f in path.iterdir() if f.suffix.lower() in _SUFFIXES and f.name[0] != "."]
    except OSError as error:
        raise DemoError(f"{shown(path)}: {error.strerror}.") from None
    if not files:
        raise DemoError(f"{shown(path)} is a folder with no .h5 or .hdf5 file directly in it.")
    return sorted(files, key=lambda file: natural(file.name))


def load(paths: list[Path], options: Options, handles: Handles) -> Collection:
    """Raises for bad episodes, but for those of mismatched lengths: they are left in `faults`."""
    inputs = [_read(path, options, handles, is_alone=len(paths) == 1) for path in paths]
    for name, users in _FOR_SOME_FILES.items():
        if name in options and not any(name in each.used or each.faults for each in inputs):
            raise DemoError(f"{name} has no effect on this input: it is for {users}.")
    for each in inputs:
        if "split" in options:
            _keep_split(each, options["split"] or "")
        settle(each)
    _refuse_faults(inputs, options)
    for each in inputs:
        if each.episodes:
            _shape(each, options)
    whole = _merged(inputs)
    if len(inputs) > 1:
        settle(whole)
        _refuse_faults([whole], options)
    whole.episodes = whole.episodes[: options.get("limit")]
    return whole


def _refuse_faults(parts: list[Collection], options: Options) -> None:
    faults = [fault for part in parts for fault in part.faults]
    if faults and not any(part.episodes for part in parts):
        raise refusal(faults, can_skip=False)
    if not options.get("skip_bad") and not all(fault.is_of_length for fault in faults):
        raise refusal(faults)


def refusal(faults: list[Fault], *, can_skip: bool = True) -> DemoError:
    first, *others = faults
    cause, _, listing = f"{first.title}: {first.reason}".partition("\n")
    text = f"{len(faults):,} episodes cannot be used. The first, {cause}" if others else cause
    advice = f"Pass {spelled('skip_bad')} to go on with the others." if can_skip else ""
    return DemoError(
        f"{text}\n{listing}{advice}".strip() if listing else f"{text} {advice}".strip()
    )


def _read(path: Path, options: Options, handles: Handles, *, is_alone: bool) -> Collection:
    parts = []
    for file in (files := input_files(path)):
        part = Collection(file=file.name, options=options)
        try:
            fence = Fence(None if options.get("allow_external") else file.parent)
            read_file(outline(Place(handles, file), fence), part)
        except DemoError as error:
            if is_alone and len(files) == 1:
                raise
            part = Collection(faults=[Fault(shown(file.name), str(error))])
        parts.append(part)
    return _merged(parts)


def _shape(collection: Collection, options: Options) -> None:
    if by := options.get("successful"):
        _keep_successful(collection, by)
        if not collection.episodes:
            return
    adjust(collection, options)
    if "obs" in options or options.get("fields"):
        reshape(collection, "obs", options.get("obs"), options.get("fields"))
    if "action" in options:
        reshape(collection, "action", options["action"])


def _keep_split(collection: Collection, split: str) -> None:
    known = dict.fromkeys(name for episode in collection.episodes for name in episode.splits)
    if split not in known and collection.episodes:
        found = f"{shown(collection.file)} has no episode in {shown(split)}"
        raise DemoError(f"split: {found}. Its splits: {listed(known, 20)}.")
    collection.episodes = [episode for episode in collection.episodes if split in episode.splits]


def _keep_successful(collection: Collection, by: bool | str) -> None:
    def succeeded(episode: Recording) -> bool:
        if isinstance(by, str):
            episode.success = episode.columns.get(by) or episode.columns.get(f"extras/{by}")
        if (verdict := episode.succeeded()) is None and episode.steps:
            lack = f"has no {shown(by)}" if isinstance(by, str) else "does not record success"
            if isinstance(column := episode.success, Column):
                last = brief(column.read(column.rows - 1, column.rows)[0].tolist())
                lack = f"ends with {last}, which does not tell success (1) from failure (0)"
            scalars = [path for path, column in episode.columns.items() if not column.item.shape]
            raise DemoError(
                f"successful: {episode.title} {lack}. Name a column whose last row is 1 or 0, as in"
                f' successful="reward" (--successful-by reward). It has: {listed(scalars, 20)}.'
            )
        return bool(verdict)

    before = len(collection.episodes)
    collection.episodes = list(filter(succeeded, collection.episodes))
    if not collection.episodes:
        collection.note(f"none of the {before:,} episodes is successful", collection.file)


def _merged(parts: list[Collection]) -> Collection:
    if len(parts) == 1:
        return parts[0]
    sound = [part for part in parts if part.episodes]
    first = (sound or parts)[0]
    whole = Collection(first.format, first.file, metadata=dict(first.metadata))
    for part in sound:
        for convention, value in part.conventions.items():
            whole.declare(convention, value, f"{shown(part.file)}: ")
        whole.episodes += part.episodes
        whole.tuples |= part.tuples
    for role, tree in first.declared.items():
        if all(part.declared.get(role, tree) == tree for part in sound):
            whole.declared[role] = tree
    for part in parts:
        whole.faults += part.faults
        whole.used |= part.used
        for text, names in part.notes.items():
            whole.note(text, *names)
    texts = [{key: repr(value) for key, value in part.metadata.items()} for part in sound]
    if odd := {key for text in texts for key, _ in text.items() ^ texts[0].items()}:
        for key in odd & {*SPACES.values()}:  # whose bounds need not hold for the others
            whole.metadata.pop(key, None)
        whole.metadata["inputs"] = [{"file": p.file, "metadata": p.metadata} for p in sound]
        if envs := odd & {"env_args", "env_info", "env_spec"}:
            whole.note("differs between the inputs, and the first one's is kept", *sorted(envs))
    return whole
