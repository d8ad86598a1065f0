"""Reads a folder of TensorFlow Datasets in which each record is an episode, without TensorFlow.

The tree has a group for each split, and in it one for each episode, which holds the features of
its steps. The episode's other features are that group's attributes.
"""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from obsbuf._contract.tree import MAX_FIELDS
from obsbuf._datasets.containers.base import (
    MAX_ITEM_BYTES,
    Container,
    Group,
    NonColumn,
    attempt,
    member,
    natural,
    place,
)
from obsbuf._datasets.containers.ranges import File
from obsbuf._datasets.containers.tfrecord.columns import FeatureColumn, count
from obsbuf._datasets.containers.tfrecord.features import STEPS, Feature, leaves
from obsbuf._datasets.containers.tfrecord.records import Record, records
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._datasets.text_files import parsed, read_text, regular_file
from obsbuf._errors import brief, printable
from obsbuf._memory.packing import Array

_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_MAX_SHARDS, _MAX_STEPS = 1 << 16, 1 << 22
_MAX_ATTRIBUTE_BYTES = 1 << 20


class TfdsFolder(Container):
    kind = "tfrecord"
    folder: Path  # that of the version which is read
    absent: dict[str, tuple[list[str], int]]  # each split's missing shards, and its number of all

    def read_tree(self, *, allow_external: bool) -> Group:
        self._allow_external, self._stamp = allow_external, [0, 0]
        self.absent, self._records = {}, dict[str, Record]()
        versions = [found.parent.name for found in self.path.glob("[0-9]*.*.*/features.json")]
        is_version = (self.path / "features.json").exists()
        self.folder = (
            self.path if is_version else self._member(max(versions, key=natural), self.path)
        )
        self._read_features()
        root = Group(self, "")
        with self._document("dataset_info.json") as self._info:
            splits = dict(self._splits())
        for split, shards in splits.items():
            root[split] = self._split(split, shards)
        self.handle()
        return root

    def _member(self, name: str, folder: Path | None = None) -> Path:
        return member(folder or self.folder, name, allow_external=self._allow_external)

    def _stamped(self, size: int, modified: int) -> None:
        self._stamp = [self._stamp[0] + size, self._stamp[1] + modified]

    @contextlib.contextmanager
    def _document(self, name: str) -> Iterator[dict[str, Any]]:
        status = regular_file(path := self._member(name))
        self._stamped(status.st_size, status.st_mtime_ns)
        document = parsed(read_text(path), shown(path))
        try:
            yield document
        except DemoError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            found = f"is not as TensorFlow Datasets writes it: {printable(cause)}"
            raise DemoError(f"{shown(path)} {found}.") from None

    def _read_features(self) -> None:
        with self._document("features.json") as document:
            if "featuresDict" not in document:
                raise ValueError("it lacks 'featuresDict', as those from before version 4.5 do")
            self._features = dict(leaves(document))
        if len(self._features) > MAX_FIELDS:
            raise self.error(f"features.json has more than {MAX_FIELDS:,} features.")
        for key, feature in self._features.items():
            if abs(feature.item.nbytes) > MAX_ITEM_BYTES:
                limit = f"too large: the limit is {MAX_ITEM_BYTES:,} bytes"
                raise self.error(
                    f"{shown(key)} has items of {feature.item.shape}, which is {limit}."
                )
        inner = (key for key in self._features if key.startswith(f"{STEPS}/"))
        self._paths = {key: key.partition("/")[2] for key in inner}
        readable = [key for key in self._paths if self._features[key].kind]
        if not readable:
            raise self.error("this TensorFlow dataset is not RLDS: features.json has no steps.")
        self._counted = f"{STEPS}/is_first" if f"{STEPS}/is_first" in readable else readable[0]

    def _splits(self) -> Iterator[tuple[str, dict[str, int]]]:
        """Each split's shards, with the numbers of their episodes."""
        if (kind := self._info.get("fileFormat", "tfrecord")) != "tfrecord":
            raise self.error(f"its fileFormat is {brief(kind)}, and only tfrecord is read.")
        if sum(len(split.get("shardLengths", ())) for split in self._info["splits"]) > _MAX_SHARDS:
            raise self.error(f"it lists more than {_MAX_SHARDS:,} shards, which is the limit.")
        for split in self._info["splits"]:
            lengths, shards = split.get("shardLengths", []), {}
            if not (isinstance(lengths, list) and re.fullmatch(r"[^/]+", split["name"])):
                raise ValueError(f"{brief(split)} is no split")
            words = {"DATASET": self._info["name"], "SPLIT": split["name"], "FILEFORMAT": kind}
            for number, length in enumerate(lengths):
                words |= {"SHARD_INDEX": f"{number:05}", "NUM_SHARDS": f"{len(lengths):05}"}
                words["SHARD_X_OF_Y"] = f"{number:05}-of-{len(lengths):05}"
                pieces = re.split(r"\{(\w+)\}", split.get("filepathTemplate") or _TEMPLATE)
                pieces[1::2] = [words[word] for word in pieces[1::2]]
                shards["".join(pieces)] = int(length)
            if len(shards) != len(lengths):
                raise ValueError("its filepathTemplate gives several shards one name")
            yield split["name"], shards

    def _split(self, split: str, shards: dict[str, int]) -> Group:
        """Episodes are numbered as in the whole split, whichever shards are missing."""
        group, first = Group(self, split), 0
        paths = {name: self._member(name) for name in shards}
        if missing := [name for name, path in paths.items() if not path.exists()]:
            self.absent[split] = missing, len(shards)
        for name, length in shards.items():
            found = attempt(self._shard, paths[name], length) if paths[name].exists() else []
            if isinstance(found, DemoError):
                group[name], found = found, []
            for number, record in enumerate(found, first):
                key = f"episode_{number}"
                group[key] = attempt(self._episode, f"{split}/{key}", record)
            first += length
        return group

    def _shard(self, path: Path, length: int) -> list[Record]:
        file = File.at(path)
        self._stamped(file.size, file.modified)
        found = [record for _, record in zip(range(length + 1), records(file), strict=False)]
        if len(found) != length:
            held = "more" if len(found) > length else f"{len(found):,}"
            fix = "It is truncated, or from another version."
            raise file.error(f"has {held} episodes, but dataset_info.json says {length:,}. {fix}")
        return found

    def _episode(self, name: str, record: Record) -> Group:
        group, stored = Group(self, name), record.features()
        for key in self._paths:
            if self._features[key].kind and key not in stored:
                record.check()
                raise record.error(f"lacks {shown(key)}, which features.json lists.")
        feature = self._features[self._counted]
        width = math.prod(feature.item.shape) if feature.form == "none" else 1
        if (rows := count(record, stored[self._counted], _MAX_STEPS) // width) > _MAX_STEPS:
            raise record.error(f"has more than {_MAX_STEPS:,} steps, which is the limit.")
        for key, path in self._paths.items():
            node: Any = NonColumn((feature := self._features[key]).form)
            if feature.kind:
                cache = self._handles.cache
                node = FeatureColumn(record, (name, path), feature, stored[key], rows, cache)
            place(group, path, node)
        self._records[name] = record
        return group

    def attributes(self, name: str, *only: str) -> dict[str, Any]:
        found = {} if name else dict(self._info)
        if record := self._records.get(name):
            for key, values in record.features().items():
                feature = self._features.get(key, Feature("unknown"))
                size = max(values.stop - values.start, feature.item.nbytes)
                is_plain = feature.kind and feature.form != "image" and key not in self._paths
                if is_plain and 0 < values.stop - values.start <= size <= _MAX_ATTRIBUTE_BYTES:
                    cache = self._handles.cache
                    value = FeatureColumn(record, (name, key), feature, values, 1, cache).whole()[0]
                    plain = text(value) if feature.form == "text" else value.tolist()
                    found[key.removeprefix("episode_metadata/")] = plain
        return {key: found[key] for key in only or found if found.get(key) is not None}

    def open_file(self) -> None:
        """Each read opens its own shard."""

    def stamp(self) -> tuple[int, ...]:
        return tuple(self._stamp)


def text(data: Array) -> str:
    return bytes(data).decode("utf-8", "replace")
