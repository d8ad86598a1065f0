"""From names of files and options to one collection of episodes that agree."""

from collections.abc import Container, Iterator
from pathlib import Path

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.containers import open_container
from obsbuf._datasets.containers.base import Handles
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.findings import Fault, Findings
from obsbuf._datasets.inputs import input_files, passed_over
from obsbuf._datasets.layouts import read_file
from obsbuf._datasets.layouts.registered import read_path
from obsbuf._datasets.options import Options, spelled
from obsbuf._datasets.recorder import RECORDING
from obsbuf._datasets.transforms.corrections import correct, fill_in
from obsbuf._datasets.transforms.merging import merged
from obsbuf._datasets.transforms.outliers import drop_outliers
from obsbuf._datasets.transforms.reshaping import reshape
from obsbuf._datasets.transforms.resizing import resize
from obsbuf._datasets.transforms.selection import keep_split, keep_successful
from obsbuf._errors import warn
from obsbuf._steps.columns import FLAGS

_REPEATS = "episodes come twice, as the folder holds files and their conversion"
_FOR_SOME_FILES = {
    "jpeg_order": "JPEG frames",
    "episode_ends": "D4RL files",
    "max_steps": "D4RL files and flat mappings",
}
_IDLE_WHEN = {
    "dones": "no end flag",
    "reward": "rewards of its own, which are kept",
    **dict.fromkeys(FLAGS, "that flag already, which is kept"),
}


def load(
    paths: list[Path],
    options: Options,
    *,
    skip_odd_lengths: bool = False,
    only: Container[Path] | None = None,
) -> tuple[Collection, Handles]:
    """The episodes, and the files to close afterwards. Those that were skipped are in `faults`.

    With `only`, other files in a folder are passed over, as a recorder may have added them since.
    """
    handles = Handles()
    try:
        inputs = [_read(path, options, handles, only, len(paths) == 1) for path in paths]
        whole = _apply(options, inputs)
        if whole.findings.faults and not (skip_odd_lengths or options.get("skip_bad")):
            raise _refusal(whole.findings.faults)
        # A folder that has a stamp went to a registered reader as a whole.
        unread = [each for each in passed_over(paths) if each.parent not in handles.stamps]
        whole.findings.ignored = list(_ignored(unread, options, whole))
    except BaseException:
        handles.close()
        raise
    return whole, handles


def _read(
    path: Path, options: Options, handles: Handles, only: Container[Path] | None, is_alone: bool
) -> Collection:
    if known := read_path(path, options, handles):
        return _with_source(known, path)
    parts, files = [], input_files(path)
    files = [file for file in files if only is None or file in only] or files
    for file in files:
        try:
            known = None if file == path else read_path(file, options, handles)
            part = known or read_file(open_container(file, handles), options)
            parts.append(_with_source(part, file))
        except DemoError as error:
            if is_alone and len(files) == 1:
                raise
            parts.append(Collection(findings=Findings([Fault(shown(file.name), str(error))])))
    origins = {str(file) for file in files}
    for file, part in zip(files, parts, strict=True):
        if ({episode.source for episode in part.episodes} - {str(file)}) & origins:
            part.findings.note(_REPEATS, file.name)
            warn(f"obsbuf: {shown(path)}: {_REPEATS}: {shown(file.name)}.")
    headers = [part for part in parts if part.file == RECORDING and not part.episodes]
    return merged([part for part in parts if part not in headers] or parts)


def _with_source(collection: Collection, file: Path) -> Collection:
    for episode in collection.episodes:
        episode.source = episode.source or str(file)
    return collection


def _apply(options: Options, inputs: list[Collection]) -> Collection:
    """In the order of the table in docs/demos.md."""
    for name, users in _FOR_SOME_FILES.items():
        if name in options and not any(
            name in each.findings.used or each.findings.faults for each in inputs
        ):
            raise DemoError(f"{name} has no effect on this input: it is for {users}.")
    for each in inputs:
        if (split := options.get("split")) is not None:
            keep_split(each, split)
        drop_outliers(each)
    _refuse_faults(inputs, options)
    for each in inputs:
        if each.episodes and (by := options.get("successful")):
            keep_successful(each, by)
        if not each.episodes:
            continue
        correct(each, options)
        if "resize" in options:
            resize(each, options["resize"], options.get("fields"))
        if "obs" in options or options.get("fields"):
            reshape(each, "obs", options.get("obs"), options.get("fields"))
        if "action" in options:
            reshape(each, "action", options["action"])
        fill_in(each, options)
    whole = merged(inputs)
    if len(inputs) > 1:
        drop_outliers(whole)
        _refuse_faults([whole], options)
    whole.episodes = whole.episodes[: options.get("limit")]
    return whole


def _ignored(unread: list[Path], options: Options, whole: Collection) -> Iterator[str]:
    if unread:
        yield (
            "subfolders are not read, nor files of another kind, unless they are named as inputs: "
            + listed(each.name for each in unread)
        )
    if not options.get("fields", True):
        yield "fields has no effect, as it is empty: no field is dropped for it"
    for name in options if whole.episodes else ():
        if name not in whole.findings.used and name in _IDLE_WHEN:
            yield f"{name} has no effect, as the input has {_IDLE_WHEN[name]}"
        elif name not in whole.findings.used and name in _FOR_SOME_FILES:  # or a skipped file's
            yield f"{name} has no effect, as it is for {_FOR_SOME_FILES[name]}"


def _refuse_faults(parts: list[Collection], options: Options) -> None:
    """But for mismatched lengths, which are left to `load`."""
    faults = [fault for part in parts for fault in part.findings.faults]
    if faults and not any(part.episodes for part in parts):
        raise _refusal(faults, can_skip=False)
    if not options.get("skip_bad") and not all(fault.is_of_length for fault in faults):
        raise _refusal(faults)


def _refusal(faults: list[Fault], *, can_skip: bool = True) -> DemoError:
    text = f"{faults[0].title}: {faults[0].reason}"
    if len(faults) > 1:
        text = f"{len(faults):,} episodes cannot be used. The first, {text}"
    if can_skip:
        text += "" if text.endswith("\n") else " "
        text += f"Pass {spelled('skip_bad')} to go on with the others."
    return DemoError(text.strip())
