"""Renames, selects, concatenates, transposes and casts: columns into a declared schema."""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from obsbuf._contract.field import Field
from obsbuf._contract.schema import as_schema
from obsbuf._contract.tree import Branch, Node, fields_of, join, map_fields, walk
from obsbuf._core import native
from obsbuf._datasets.casts import check_fit, conformed, padded_parts
from obsbuf._datasets.collection import JOINING, Collection, nested
from obsbuf._datasets.columns import Column, Derived
from obsbuf._datasets.errors import DemoError, listed, shown
from obsbuf._datasets.frames import assign, channel_axis
from obsbuf._datasets.lazy_episode import LazyEpisode
from obsbuf._datasets.roles import ROLES, Columns
from obsbuf._errors import ContractError, ShapeError, StructureError, brief, together
from obsbuf._memory.packing import Array, Shape, Spec

_Sources = dict[str, list[str]]  # for each new path, those that it is made of
_NAME_IT = "Name its source with fields= (--field NAME=SOURCE)."
_Maker = Callable[..., Column]


def reshape(collection: Collection, role: str, declaration: Any, fields: Any = None) -> None:
    """Give `obs` or `action` a schema, new `fields`, or both."""
    typical = collection.typical
    tree = None if declaration is None else as_schema(declaration)._tree
    declared = {} if tree is None else {join(role, p): f for p, f in fields_of(tree).items()}
    sources = _named(typical, fields or {})
    padders = {} if tree is None else padded_parts(role, tree, sources or typical.of(role))
    if tree is not None:
        sources = _matched(typical, role, tree, sources, padders)
    nested(dict.fromkeys(sources))  # refuses a field within a field

    makers, errors = {}, []
    for path, names in sources.items():
        try:
            examples = [typical.columns[name] for name in names]
            makers[path] = padders.get(path, _maker)(path, examples, declared.get(path))
        except ContractError as error:
            errors.append(error)
    if errors:
        raise together(errors)
    for path, names in sources.items():
        if len(names) > 1:  # a group's order is its file's, and equal shapes do not show it
            convention = f"{JOINING} {path} ({', '.join(sorted(names))})"
            collection.conventions[convention] = ", ".join(names)
    had_successors = typical.has_successors
    for episode in collection.episodes:
        rest = episode.of(*{*ROLES} - {role, f"next_{role}"})
        episode.columns = _remade(episode, typical, sources, makers) | rest
    if is_ragged := len({e.has_successors for e in collection.episodes if e.steps}) > 1:
        for episode in collection.episodes:  # an extra has T rows in some, and T + 1 in others
            episode.columns |= {p: c.part(0, episode.steps) for p, c in episode.of("obs").items()}
    if is_ragged or (had_successors and not typical.has_successors):
        collection.findings.note(
            "each last observation is left out, as an extra in fields has none"
        )

    collection.declared.pop(role, None)
    if tree is not None:
        collection.declared[role] = map_fields(tree, lambda field: field.stored)
    if fields:
        collection.tuples = {path for path in collection.tuples if not path.startswith(role)}
        collection.metadata.pop("observation_space", None)


def _named(typical: LazyEpisode, fields: Mapping[str, str | Sequence[str]]) -> _Sources:
    sources: _Sources = {}
    for key, given in fields.items():
        names = [given] if isinstance(given, str) else given
        are_text = isinstance(names, Sequence) and all(isinstance(n, str) for n in (key, *names))
        if not (are_text and names) or (key and "" in key.split("/")):
            fix = 'Write fields={"rgb": ["hand/rgb", "base/rgb"]} (--field rgb=hand/rgb,base/rgb).'
            expected = "a name with one or more sources"
            raise StructureError("fields", expected, brief({key: given}), fix)
        found = [_below(typical, name) for name in names]
        if isinstance(given, str):  # a group keeps its structure
            sources |= {join("obs", join(key, rest)): [path] for rest, path in found[0].items()}
        else:
            sources[join("obs", key)] = [path for paths in found for path in paths.values()]
    return sources


def sources_of(typical: LazyEpisode, name: str, fields: Mapping[str, Any]) -> list[str]:
    """The file's columns that a name stands for, as the file has it or as `fields` gives it."""
    made, start = _named(typical, fields), join("obs", name)
    paths = [path for path in made if f"{path}/".startswith(f"{start}/")]
    return [each for path in paths for each in made[path]] or [*_found(typical, name).values()]


def _below(typical: LazyEpisode, name: str) -> dict[str, str]:
    if found := _found(typical, name):
        return found
    offer = _offer(typical.of("obs", "extras"))
    raise StructureError("fields", "a field of the file", brief(name), offer)


def _found(typical: LazyEpisode, name: str) -> dict[str, str]:
    """The columns at or below a name, by what is left of their paths."""
    columns = typical.of("obs", "extras")
    for start in (join("obs", name), name):
        paths = (path for path in columns if path == start or path.startswith(f"{start}/"))
        if found := {path[len(start) + 1 :]: path for path in paths}:
            return found
    return {}


def _offer(columns: Columns) -> str:
    return f"The file has: {listed((path.removeprefix('obs/') for path in columns), 40)}."


def _matched(
    typical: LazyEpisode, role: str, tree: Node, named: _Sources, padded: Container[str]
) -> _Sources:
    """A source for each declared field: the one that was named, or that of the same path.

    The `padded` fields are made of the column at their parent's path.
    """
    paths = [join(role, path) for path in fields_of(tree)]
    origins = {path: path.rpartition("/")[0] if path in padded else path for path in paths}
    present, wanted = typical.of(role), dict.fromkeys(origins.values())
    offer = _offer(typical.of(role, "extras") if role == "obs" else present)
    advice = f"{_NAME_IT} {offer}" if role == "obs" else offer
    errors = [
        StructureError(path, "this field", "none", advice)
        for path in wanted
        if path not in named and path not in present
    ]
    branches = {join(role, path): node for path, node in walk(tree) if isinstance(node, Branch)}
    for path in named or present:
        above = [node for at, node in branches.items() if path.startswith(f"{at}/")]
        if path not in wanted and (named or not (above and above[-1].ignores_unknown)):
            fix = 'Declare it, or drop such keys with Schema(..., unknown="ignore").'
            fix = "Declare it, or take it out of fields= (--field)." if named else fix
            errors.append(StructureError(path, "only declared fields", "this one too", fix))
    if errors:
        raise together(errors)
    return {path: named.get(origin, [origin]) for path, origin in origins.items()}


def _remade(
    episode: LazyEpisode, typical: LazyEpisode, sources: _Sources, makers: dict[str, _Maker]
) -> Columns:
    names = [name for each in sources.values() for name in each]
    if not episode.steps and not all(name in episode.columns for name in names):
        found = {name: typical.columns[name].part(0, 0) for name in names}
    else:
        found = {name: _stepwise(episode, name) for name in names}
    rows = min((column.rows for column in found.values()), default=0)
    later = {name: episode.columns.get(f"next_{name}") for name in names}
    made = {}
    for path, each in sources.items():
        made[path] = makers[path](*(found[name].part(0, rows) for name in each))
        if all(later.values()):
            made[f"next_{path}"] = makers[path](*(later[name] for name in each))
    return made


def _stepwise(episode: LazyEpisode, name: str) -> Column:
    column, steps = episode.columns.get(name), episode.steps
    if column is None or (steps and column.rows not in (steps, steps + 1)):
        found = f"{column.rows:,} rows" if column else "no rows"
        raise DemoError(f"{episode.title}: {shown(name)} has {found} for {steps:,} actions.")
    return column


def _maker(path: str, examples: list[Column], field: Field | None) -> _Maker:
    """Checks now whatever does not depend on the values."""
    casts: list[_Maker] = [lambda column: column] * len(examples)
    if field and len({each.item.dtype for each in examples}) > 1:  # each by its own dtype's rule
        parts = [Field(each.item.shape, field.dtype, lossy=field.lossy) for each in examples]
        casts = [_caster(path, *pair) for pair in zip(parts, examples, strict=True)]
    items = [cast(each).item for cast, each in zip(casts, examples, strict=True)]
    join_rows, item = _joiner(path, items, field) if len(items) > 1 else (None, items[0])

    def joined(*columns: Column) -> Column:
        parts = [cast(column) for cast, column in zip(casts, columns, strict=True)]
        return Derived(join_rows, item, *parts) if join_rows else parts[0]

    if not field:
        return joined
    rows = min(each.rows for each in examples)
    conform = _caster(path, field, joined(*(each.part(0, rows) for each in examples)))
    return lambda *columns: conform(joined(*columns))


def _caster(path: str, field: Field, example: Column) -> _Maker:
    """A function that gives such a column the layout and dtype of a field."""
    check_fit(path, field, example)
    target = Spec(field.shape, field.dtype)
    if example.item == target and not (field._layouts[0].moves_data or field.finite):
        return lambda column: column
    return functools.partial(Derived, conformed(path, field), target)


def _joiner(path: str, items: list[Spec], field: Field | None) -> tuple[Callable[..., Array], Spec]:
    shapes = [item.shape or (1,) for item in items]
    if field and len(field.shape) == 1:
        shapes = [(math.prod(shape),) for shape in shapes]
    elif field and "C" in field._names:  # a frame without channels counts as one
        shapes = [(*shape, 1) if len(shape) + 1 == len(field.shape) else shape for shape in shapes]
    axis, shape = _joining_axis(path, shapes, field, items[0])
    item = Spec(shape, np.result_type(*(item.dtype for item in items)))

    def join_rows(*parts: Array) -> Array:
        result, at = np.empty((len(parts[0]), *shape), item.dtype), 0
        for part, size in zip(parts, shapes, strict=True):
            target = result[(slice(None),) * (axis + 1) + (slice(at, at := at + size[axis]),)]
            if part.dtype == item.dtype:
                assign(target, part.reshape(target.shape))
            elif not native.copy(target, part.reshape(target.shape), False):
                raise DemoError(
                    f"{shown(path)}: {item.dtype} cannot hold a {part.dtype} value of it."
                    " Keep that part as a field of its own."
                )
        return result

    return join_rows, item


def _joining_axis(
    path: str, shapes: list[Shape], field: Field | None, first: Spec
) -> tuple[int, Shape]:
    """The one axis that gives a declared shape. Undeclared, that of the channels, else the last."""
    results = {
        axis: (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])
        for axis in range(len(shapes[0]))
        if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) == 1
    }
    if field:
        arriving = [layout.shape for layout in field._layouts]
        axes = [axis for axis, shape in results.items() if shape in arriving]
    else:
        axes = [len(shapes[0]) - 1 if (channels := channel_axis(first)) is None else channels]
    if len(axes) == 1 and axes[0] in results:
        return axes[0], results[axes[0]]
    expected = f"parts that join into {field.shape} in one way" if field else "parts that join"
    fix = "Declare the joined shape in obs= (--schema); one with a single axis flattens the parts."
    raise ShapeError(path, expected, brief(shapes), fix)
