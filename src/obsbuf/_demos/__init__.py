"""Demonstrations: any robot-learning HDF5 file, read lazily, converted, and sampled from disk.

A reader describes a file as episodes of lazy columns. Everything else works on those columns.
"""

from obsbuf._demos.convert import convert
from obsbuf._demos.demos import Demos
from obsbuf._demos.errors import DemoError

__all__ = ["DemoError", "Demos", "convert"]
