"""Demonstrations: any robot-learning HDF5 file, read lazily, converted, and sampled from disk.

`hdf5` makes a file a tree of lazy `columns`, and one of the `formats` arranges those as a
`collection` of episodes. `loading` applies the options to it. Data is read only after that, by
`episodes`, `sampling`, `exports`, `report` or `pictures`.

The four subpackages import h5py, so the modules here import them only when a file is opened.
"""

from obsbuf._datasets.convert import convert
from obsbuf._datasets.demos import Demos
from obsbuf._datasets.errors import DemoError

__all__ = ["DemoError", "Demos", "convert"]
