"""The declaration of a whole value."""

from collections.abc import Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, Literal, Union, cast

from obsbuf._arguments import fixed_arguments, flag
from obsbuf._contract import inference, serial
from obsbuf._contract.decoding import decoded
from obsbuf._contract.field import Field, own_remedies, replaced, with_remedies
from obsbuf._contract.padding import padded_text
from obsbuf._contract.placement import conform_onto
from obsbuf._contract.plan import Plan, batch_shape
from obsbuf._contract.remedies import DECLARED
from obsbuf._contract.tree import Branch, Node, build_tree, fields_of, map_fields, offering, walk
from obsbuf._device.names import parse_device, resolve_device
from obsbuf._errors import warn_unused
from obsbuf._memory.packing import Shape
from obsbuf._pickling import State, read_state, versioned

Declaration = Union["Schema", Node, Mapping[str, Any], tuple[Any, ...]]


@fixed_arguments()
class Schema:
    """Fields, nested in dicts and tuples. A schema is immutable, and pickles.

    Args:
        fields: A `Field`, a `Schema`, or a dict or tuple of them, to any depth up to 32.
        device: The device of every field that names none.
        unknown: `"ignore"` drops keys that are not declared, in place of raising.
    """

    def __init__(
        self,
        fields: Declaration,
        *,
        device: Any = None,
        unknown: Literal["error", "ignore"] = "error",
    ) -> None:
        if unknown not in ("error", "ignore"):
            raise ValueError(f'unknown: expected "error" or "ignore", found {unknown!r}.')
        default = None if device is None else parse_device(device)
        self._tree = map_fields(
            build_tree(fields, lambda part: part._tree if isinstance(part, Schema) else part),
            lambda field: (
                replaced(field, device=default) if default and not field.device else field
            ),
            ignore=unknown == "ignore",
        )

    @classmethod
    def of(cls, description: object, *, history: bool = False) -> "Schema":
        """Read a schema from a TypedDict of jaxtyping annotations, a space or an example item.

        With `history`, the first axis of each image is declared as a frame stack.
        """
        history = flag("history", history)

        def expand(part: Any) -> object:
            for extra in (part, *getattr(part, "__metadata__", ())):  # Annotated[..., schema]
                if isinstance(extra, Schema | Field):
                    return as_schema(extra)._tree
            return inference.expand(part, history=history)

        schema = cls._from_tree(build_tree(description, expand))
        # An RGB image is plainly no stack. Anything else may be one that was not recognized.
        if history and not any(
            field.history or (field._names[-1:], field.shape[-1:]) == (("C",), (3,))
            for field in schema.fields.values()
        ):
            warn_unused("history=True", "no field is a uint8 stack with its frames first")
        return schema

    @classmethod
    def from_json(cls, text: str | bytes) -> "Schema":
        """Read what `to_json` wrote. Nothing in the text is evaluated."""
        return cls._from_tree(serial.loads(text))

    @classmethod
    def _from_tree(cls, tree: Node) -> "Schema":
        return cls(tree)

    def to_json(self) -> str:
        """The text that `from_json` and the commands' `--schema` read."""
        return serial.dumps(self._tree)

    @property
    def fields(self) -> Mapping[str, Field]:
        """Every field by its path, such as `"agent/qpos"`. A lone field's path is empty."""
        return MappingProxyType(self._plan.fields)

    @cached_property
    def stored(self) -> "Schema":
        """The schema of values that are conformed already."""
        return Schema(map_fields(self._tree, lambda field: field.stored))

    def check(self, value: object, batch: int | Shape | None = None) -> None:
        """Raise a `ContractError` unless `value` has the declared layout, dtype and device."""
        self._plan.check(value, batch_shape(batch))

    def conform(self, value: object, batch: int | Shape | None = None) -> Any:
        """Return a copy of `value` in the declared layout, dtype and device, or raise.

        Fields with a device come back as tensors, and the others as NumPy arrays.
        """
        plan, shape = self._plan, batch_shape(batch)
        devices = [f.device and resolve_device(f.device, path) for path, f in plan.fields.items()]
        if not any(devices):
            return plan.nest(plan.conform(value, shape))
        return plan.nest(conform_onto(plan, value, shape, devices))

    def decode(self, value: Any, *, dtype: Any = None, channels_last: bool = False) -> Any:
        """Turn the uint8 images among conformed tensors into floats from 0 to 1, on their device.

        An image is a field with axes named `H` and `W`; other fields are passed on as they are.
        `dtype` is a torch float type, float32 by default. `channels_last` gives images that end in
        `C H W` that memory format, and leaves their shape alone.
        """
        channels_last = flag("channels_last", channels_last)
        return self._plan.nest(decoded(self._tree, value, dtype, channels_last))

    @cached_property
    def _plan(self) -> Plan:
        return Plan(self._tree)

    @cached_property
    def _item_plan(self) -> Plan:
        """For a caller that takes one item, and has no `batch` argument."""
        return Plan(offering(self._tree, batch=""))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Schema | Field):
            return NotImplemented
        return self._tree == (other._tree if isinstance(other, Schema) else other)

    def __hash__(self) -> int:
        return hash(self._tree)

    def __repr__(self) -> str:
        ignores = getattr(self._tree, "ignores_unknown", False)
        options = ", unknown='ignore'" if ignores else ""
        return f"Schema({tree_text(self._tree)}{options})"

    def __getstate__(self) -> State:
        remedies = [own_remedies(field) for field in fields_of(self._tree).values()]
        state: State = {"json": self.to_json(), "remedies": remedies}
        # JSON has only the name of a key such as an Enum's member.
        keys = {p: n.keys for p, n in walk(self._tree) if isinstance(n, Branch) and n.keys}
        return versioned(state | {"keys": keys} if keys else state)

    def __setstate__(self, state: State) -> None:
        state = read_state("Schema", state)
        remedies = (DECLARED._replace(**own) for own in state["remedies"])
        tree = serial.loads(state["json"])
        for path, node in walk(tree):
            if path in state.get("keys", ()):
                vars(node)["keys"] = state["keys"][path]
        self._tree = map_fields(tree, lambda field: with_remedies(field, next(remedies)))


Field._schema_class = Schema


def tree_text(node: Node) -> str:
    """How the tree is written in Python."""
    if isinstance(node, Field):
        return repr(node)
    if node.padding:
        return padded_text(node)
    parts = {name: tree_text(child) for name, child in node.children.items()}
    if node.is_tuple:
        return f"({', '.join(parts.values())}{',' * (len(parts) == 1)})"
    return "{" + ", ".join(f"{node.key(name)!r}: {part}" for name, part in parts.items()) + "}"


def as_schema(declaration: Any) -> Schema:
    """What an argument such as `obs=` means: a schema, a field, a space or a TypedDict."""
    if isinstance(declaration, Schema):
        return declaration
    if isinstance(declaration, Field):
        return cast(Schema, declaration._schema)
    if inference.is_space(declaration) or isinstance(declaration, type):
        return Schema.of(declaration)
    return Schema(declaration)
