"""One writer for each format. Each module has `write(collection, output)`, which first refuses
whatever its format cannot hold."""

from dataclasses import replace

from obsbuf._datasets.collection import Collection
from obsbuf._datasets.columns import NotRepeatedError
from obsbuf._datasets.writers import lerobot, minari, native, robomimic
from obsbuf._datasets.writers.hdf5 import Output

__all__ = ["WRITERS", "Output", "native", "write_collection"]

WRITERS = {
    "obsbuf": native.write,
    "robomimic": robomimic.write,
    "minari": minari.write,
    "lerobot": lerobot.write,
}


def write_collection(collection: Collection, to: str, output: Output) -> Collection:
    """Returns what was written: a copy, since a writer may drop episodes."""
    if to in ("obsbuf", "minari") and collection.typical.of("next_obs"):
        try:
            chained = replace(
                collection, episodes=[each.without_next_obs() for each in collection.episodes]
            )
            WRITERS[to](chained, output)
            return chained
        except NotRepeatedError as error:
            collection.findings.note(
                "next_obs does not repeat obs, so both are kept in full", str(error)
            )
    WRITERS[to](copy := replace(collection), output)
    return copy
