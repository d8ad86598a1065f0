"""Demonstrations: robot datasets, read lazily, converted, recorded, and sampled from disk.

One of the `containers` makes a file a tree of lazy `columns`, and one of the `layouts` arranges
those as a `collection` of episodes. `loading` does both, and applies the options as `transforms`.
Data is read only after that, by `episodes`, `sampling`, `writers`, `report` or `pictures`.

`loading` and `writers` bring in Pillow and h5py, so they are imported only when a file is opened.
"""

from obsbuf._datasets.convert import convert
from obsbuf._datasets.demos import Demos
from obsbuf._datasets.errors import DemoError
from obsbuf._datasets.recorder import Recorder

__all__ = ["DemoError", "Demos", "Recorder", "convert"]
