"""Reads an HDF5 file that nobody vouches for, as a tree of lazy columns."""

import contextlib
from typing import Any

from obsbuf._datasets.containers.base import Container, Group
from obsbuf._datasets.errors import DemoError, shown
from obsbuf._files.library import using_h5py
from obsbuf._signals import HeldSignals

with using_h5py() as h5py:  # before any module of this package imports it
    from obsbuf._datasets.containers.hdf5.files import encoded, open_hdf5, reading
    from obsbuf._datasets.containers.hdf5.tree import TreeReader, plain


class Hdf5File(Container):
    kind = "hdf5"

    def read_tree(self, *, allow_external: bool) -> Group:
        return TreeReader(self, allow_external=allow_external).root

    def attributes(self, name: str, *only: str) -> dict[str, Any]:
        with reading(self, name):
            found, values = self.handle()[encoded(name or "/")].attrs, {}
            if not only:
                with HeldSignals():  # h5py turns an interrupt in a callback into a SystemError
                    only = tuple(found)
            for key in only:
                with contextlib.suppress(TypeError):  # of a type that NumPy lacks
                    values[plain(key)] = plain(found.get(key))
        return {key: value for key, value in values.items() if value is not None}

    def open_file(self) -> Any:
        return open_hdf5(self.path)

    def open_array(self, name: str) -> Any:
        file = self.handle()
        dataset = h5py.Dataset(h5py.h5o.open(file.id, encoded(name)), readonly=True)
        if dataset.external:  # which HDF5 would look for in the working directory
            access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
            access.set_efile_prefix(b"${ORIGIN}")
            del dataset
            return h5py.Dataset(h5py.h5d.open(file.id, encoded(name), access), readonly=True)
        return dataset

    def for_readers(self) -> Any:
        return self.handle()

    def name_of(self, value: Any) -> str | None:
        if not isinstance(value, h5py.Dataset | h5py.Group):
            return None
        if value.file != self.handle():
            raise DemoError(f"{shown(value.name)} is in another file; give it as an array.")
        return str(value.name)
