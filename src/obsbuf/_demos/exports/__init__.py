"""One writer for each format. Each module has `write(collection, output)`, which first refuses
whatever its format cannot hold."""

from obsbuf._demos.collection import Collection, Recording


def with_steps(collection: Collection) -> list[Recording]:
    """Drops the empty episodes, which other tools' loaders fail on."""
    if empty := [episode.name for episode in collection.episodes if not episode.steps]:
        collection.note("left out of the export, as they are empty", *empty)
    collection.episodes = [episode for episode in collection.episodes if episode.steps]
    return collection.episodes
