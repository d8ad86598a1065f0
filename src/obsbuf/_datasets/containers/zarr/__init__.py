"""Reads a Zarr store of version 2 or 3, in a folder or a zip, as a tree of lazy columns.

The zarr package is not used: it runs whichever codec a store names, pickle too, reads a missing
chunk silently, and has an event loop in a thread that a fork lacks.
"""

from typing import Any

from obsbuf._contract.tree import join
from obsbuf._datasets.containers.base import Container, Group, NonColumn, entry_for, natural, place
from obsbuf._datasets.containers.zarr.columns import ZarrColumn
from obsbuf._datasets.containers.zarr.keys import Keys, stem
from obsbuf._datasets.containers.zarr.metadata import NotNumbersError, parse
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.text_files import LFS_ADVICE, LFS_START, MAX_TEXT_BYTES, parsed
from obsbuf._errors import printable

_MISSING = (
    "chunks are missing: either the copy is incomplete, or the writer left out those that hold"
    " only the fill value"
)


class ZarrStore(Container):
    kind = "zarr"
    _keys: Keys
    _top: str  # the store's own folder, in a zip that has one

    def read_tree(self, *, allow_external: bool) -> Group:
        self._keys = keys = Keys(self.path, self._handles, allow_external=allow_external)
        self.handle()
        documents = [name for name in keys.documents if not name.startswith("__MACOSX/")]
        folders = dict(name.rpartition("/")[::2] for name in sorted(documents, key=natural))
        self._top = top = self._top_folder([*folders])
        root, arrays = Group(self, ""), set()
        for folder, document in folders.items():
            name = folder.removeprefix(top).lstrip("/")
            try:
                described = self._document(join(folder, document))
                if document == ".zgroup" or described.get("node_type") == "group":
                    place(root, name, Group(self, name))
                    continue
                arrays.add(stem(folder))
                node = self._entry(folder, name, described)
            except DemoError as error:
                arrays.add(stem(folder))
                node = DemoError(*error.args)
            if not name:
                lone = self.error("expected a group of arrays, found one array. Name its store.")
                raise node if isinstance(node, DemoError) else lone
            place(root, name, node)
        for folder in sorted(keys.stems - arrays):
            if (name := folder.removeprefix(top).lstrip("/")) and folder.startswith(top):
                lack = f"{shown(name)} has chunks, but no .zarray or zarr.json"
                place(root, name, self.error(f"{lack}. Copy it again, with its hidden files."))
        return root

    def _top_folder(self, folders: list[str]) -> str:
        if not folders:
            lack = "it has no .zgroup or zarr.json. If it is a copy, that left out hidden files"
            raise DemoError(f"{shown(self.path)} is not a Zarr store: {lack}.")
        if "" in folders or self.path.is_dir():
            return ""
        top = min(folders, key=len)
        if others := [name for name in folders if not f"{name}/".startswith(f"{top}/")]:
            names = listed([top, min(others, key=len)])
            raise self.error(f"it holds several stores, such as {names}. Unpack it.")
        return top

    def _entry(self, folder: str, name: str, document: dict[str, Any]) -> Any:
        try:
            array = parse(document)
            column = ZarrColumn(self, self._keys, self._handles.cache, folder, name, array)
            filled = column.judge_missing()
        except NotNumbersError as error:
            return NonColumn(*error.args)
        except DemoError as error:
            raise self.error(f"{shown(name)} {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            cause = f"it lacks or misspells {error}" if isinstance(error, KeyError) else str(error)
            raise self.error(f"{shown(name)} has invalid metadata: {printable(cause)}.") from None
        if filled:
            self.doubts.note(_MISSING, f"{name} ({filled})")
        dtype = "U1" if array.is_text else array.dtype
        return entry_for(self, name, array.shape, dtype, lambda: column, column.whole_array)

    def _document(self, name: str) -> dict[str, Any]:
        if (file := self._keys.get(name)) is None:
            return {}
        if file.size > MAX_TEXT_BYTES:
            raise self.error(f"{shown(name)} is too large: the limit is {MAX_TEXT_BYTES:,} bytes.")
        if (data := file.read(0, file.size)).startswith(LFS_START):
            raise self.error(f"{shown(name)} {LFS_ADVICE}")
        return parsed(data, f"{shown(self.path)}: {shown(name)}")

    def attributes(self, name: str, *only: str) -> dict[str, Any]:
        folder = "/".join(filter(None, [self._top, name]))
        found = self._document(join(folder, "zarr.json")).get("attributes")
        found = found if isinstance(found, dict) else self._document(join(folder, ".zattrs"))
        return {key: found[key] for key in only or found if found.get(key) is not None}

    def open_file(self) -> Keys:
        return self._keys

    def stamp(self) -> tuple[int, ...]:
        return self._keys.stamp
