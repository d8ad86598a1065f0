"""The declaration of a value whose length varies."""

from typing import Any

from obsbuf._arguments import fixed_arguments, whole_number
from obsbuf._contract import axes
from obsbuf._contract.field import Field
from obsbuf._contract.padding import padded_branch
from obsbuf._contract.schema import Schema, tree_text
from obsbuf._contract.tree import Node
from obsbuf._errors import ShapeError
from obsbuf._memory.packing import Shape


@fixed_arguments()
class Padded(Schema):
    """An array whose first axis varies, such as a point cloud. It goes wherever a `Field` does.

    It stands for two fields: `values`, padded with zeros, and an int64 `length`. It takes the array
    or a dict of those two. A value that is too long is refused.

    Args:
        shape: As for a `Field`, with the largest size of the first axis: `"N=1024 3"`.
        dtype, lossy, device, finite: As for a `Field`.
    """

    def __init__(
        self,
        shape: str | Shape,
        dtype: Any,
        *,
        lossy: bool = False,
        device: Any = None,
        finite: bool = False,
    ) -> None:
        names, sizes = axes.parse_shape(shape)
        try:
            axes.layouts(names, sizes, None)
        except ShapeError as error:  # whose fix is a Field's `source`
            fix = "Leave out the axes' names, and send values in the declared order."
            raise ShapeError(error.path, error.expected, error.found, fix) from None
        self._tree = padded_branch(Field(shape, dtype, lossy=lossy, device=device, finite=finite))

    @classmethod
    def text(cls, size: int, *, device: Any = None) -> "Padded":
        """A `str`, held as at most `size` bytes of UTF-8."""
        values = Field((whole_number("size", size, least=0),), "uint8", device=device)
        result = object.__new__(cls)
        result._tree = padded_branch(values, is_text=True)
        return result

    @classmethod
    def _from_tree(cls, tree: Node) -> Schema:
        return Schema(tree)

    def __repr__(self) -> str:
        return tree_text(self._tree)
