"""One writer for each format. Each module has `write(collection, output)`, which first refuses
whatever its format cannot hold."""

from dataclasses import replace

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import NotRepeatedError
from obsbuf._datasets.exports import minari, native, robomimic
from obsbuf._datasets.exports.writer import Output

WRITERS = {"obsbuf": native.write, "robomimic": robomimic.write, "minari": minari.write}


def export(collection: Collection, to: str, output: Output) -> Collection:
    """Returns what was written: a copy, since a writer may drop episodes."""
    if to != "robomimic" and collection.model.of("next_obs"):
        try:
            chained = replace(collection, episodes=[each.chained() for each in collection.episodes])
            WRITERS[to](chained, output)
            return chained
        except NotRepeatedError as error:
            collection.note("next_obs does not repeat obs, so both are kept in full", str(error))
    WRITERS[to](copy := replace(collection), output)
    return copy
