"""What was assumed, left out or found wrong while demonstrations were read."""

from dataclasses import dataclass, field
from typing import NamedTuple

from obsbuf._datasets.errors import listed

UNSEEN_FLAGS = (
    '"last" or "success" sets a value on steps that have no stored successor;'
    " drop_last=True (--drop-last) sets it on the steps before them"
)


class Fault(NamedTuple):
    """Why an episode, or a whole file, cannot be used."""

    title: str
    reason: str
    is_of_length: bool = False


@dataclass(eq=False)
class Findings:
    faults: list[Fault] = field(default_factory=list)
    notes: dict[str, dict[str, None]] = field(default_factory=dict)
    """Warnings, each with the names that it concerns."""
    used: set[str] = field(default_factory=set)
    """Of the options that only some files have a use for, those that had one."""
    ignored: list[str] = field(default_factory=list)
    """The warnings that something which the user gave had no effect."""

    @property
    def warnings(self) -> list[str]:
        notes = (f"{text}: {listed(each)}" if each else text for text, each in self.notes.items())
        return [*self.ignored, *notes]

    @property
    def skipped(self) -> list[str]:
        return [f"{fault.title}: {fault.reason}" for fault in self.faults]

    def note(self, text: str, *names: str) -> None:
        self.notes.setdefault(text, {}).update(dict.fromkeys(names))

    def absorb(self, other: "Findings") -> None:
        self.faults += other.faults
        self.used |= other.used
        for text, names in other.notes.items():
            self.note(text, *names)
