"""Minari's Arrow and Parquet storage, whose container gives the tree of its HDF5 storage."""

from obsbuf._datasets.containers.base import Group
from obsbuf._datasets.layouts.builder import Builder
from obsbuf._datasets.layouts.minari import read_episodes


def detect(root: Group) -> str:
    return "minari"


def read(root: Group, into: Builder) -> None:
    read_episodes(root, into, root.attributes())
