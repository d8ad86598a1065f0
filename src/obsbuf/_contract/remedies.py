"""What a caller can do about a value that does not fit, besides sending another.

That depends on who made the field. Its author can add `lossy=True`; someone who gave an adapter a
space can only change the space; nobody can change a flag's. So each field carries its `Remedies`,
and a fix names an option only by quoting them. They take no part in equality, `repr` or JSON.
"""

from typing import NamedTuple


class Remedies(NamedTuple):
    """Parts of sentences. Each is empty if the caller has no such means."""

    declaration: str = ""  # what to edit, for another shape or other keys
    dtype: str = ""  # how to have the dtype {}
    option: str = ""  # how to have a Field's {option}, which would give this {field}
    batch: str = ""  # how to say that a value is a batch of {}
    ignore: str = ""  # how to drop unknown keys
    note: str = ""  # a sentence after the fix
    capacity: str = ""  # set in an adapter's buffer, which has no storage= or shared=

    def either(self, *ways: str) -> str:
        """A sentence that offers the ways that are not empty."""
        *others, last = filter(None, ways)
        text = f"{', '.join(others)}, or {last}" if others else last
        return f"{text[0].upper()}{text[1:]}. {self.note}".rstrip()

    def editing(self, verb: str) -> str:
        return self.declaration and f"{verb} {self.declaration}"


def read_from(declaration: str, argument: str = "", note: str = "") -> Remedies:
    """For a field made from `declaration`. With an `argument`, a Field can be given instead."""
    dtype = f'give {declaration} a dtype such as "{{}}"'
    option = argument and f"declare it in {argument} as {{field}}"
    return Remedies(declaration, dtype, option, note=note)


FIXED = Remedies()
DECLARED = Remedies(
    "the declaration",
    'declare a wider dtype such as "{}"',
    "declare {option}",
    "say batch={}",
    'drop such keys with Schema(..., unknown="ignore")',
)
ANNOTATION = Remedies("the annotation", 'annotate it with a wider dtype such as "{}"')
SPACE = read_from("the space")
