"""Keeps the episodes of a split, or the successful ones."""

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import Column
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._errors import brief


def keep_split(collection: Collection, split: str) -> None:
    known = dict.fromkeys(name for episode in collection.episodes for name in episode.splits)
    if split not in known and collection.episodes:
        found = f"{shown(collection.file)} has no episode in {shown(split)}"
        raise DemoError(f"split: {found}. Its splits: {listed(known, 20)}.")
    collection.episodes = [episode for episode in collection.episodes if split in episode.splits]


def keep_successful(collection: Collection, by: bool | str) -> None:
    def succeeded(episode: LazyEpisode) -> bool:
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
        collection.findings.note(f"none of the {before:,} episodes is successful", collection.file)
