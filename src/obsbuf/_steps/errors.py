"""The errors that every source of steps words alike."""

from obsbuf._errors import ContractError
from obsbuf._steps.plans import Fit

_ANY_STEP = Fit()


class NothingToDraw(ValueError):
    """The source has no step, or none that fits the read."""


class UnknownIndexError(ContractError, IndexError):
    """An index was never that of a step."""


class UnreadableStepError(IndexError):
    """Its arguments are the index, and why it cannot be read."""

    def __str__(self) -> str:
        return f"index: the step of {self.args[0]} {self.args[1]}"


def nothing_to_draw(fit: Fit = _ANY_STEP) -> NothingToDraw:
    if fit.length > 1:
        fix = "Add more steps before sampling, or lower the length."
        return NothingToDraw(f"length: no env holds {fit.length:,} steps. {fix}")
    if fit.before or fit.after or fit.from_start:
        return NothingToDraw(f"{no_step_fits(fit)} Or add more steps first.")
    return NothingToDraw("The buffer is empty: add a step before sampling.")


def no_step_fits(fit: Fit) -> str:
    sides = f"{fit.before:,} stored steps of its episode before it and {fit.after:,} after it"
    fix = "Read fewer offsets, or let them overhang with `pad`."
    if not fit.from_start:
        return f"read: no step has {sides}. {fix}"
    if fit.before or fit.after:
        return f"from_start: no first step of a whole episode has {sides}. {fix}"
    return "from_start: no episode is whole, from its first step to its end. Leave it out."


def bad_index(found: object) -> UnknownIndexError:
    fix = "Pass values of `batch.index` to the source or mixture that gave the batch."
    return UnknownIndexError("index", "that of a step added to this buffer", found, fix)
