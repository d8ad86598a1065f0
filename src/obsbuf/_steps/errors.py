"""The errors that every source of steps words alike."""


class NothingToDraw(ValueError):
    """The buffer has no step, or no run of steps of the length asked for."""


def empty(length: int) -> NothingToDraw:
    if length > 1:
        fix = "Add more steps before sampling, or lower the length."
        return NothingToDraw(f"length: no env holds {length:,} steps. {fix}")
    return NothingToDraw("The buffer is empty: add a step before sampling.")
