"""The global generators of `random`, NumPy and torch, as the envs find them."""

import hashlib
import pickle
import random
import sys
from typing import Any

import numpy as np

from obsbuf._imports import when_imported

SHARED_WARNING = (
    "obsbuf: an env uses the global generator of {}, which it shares with whatever else runs in "
    "its process, so its results depend on num_workers. Draw from the env's own `np_random`, or "
    "give each env a worker."
)
# Reading the states costs as much as several cheap steps. So it is done for each of the first
# steps, and then for one in so many: a prime, which no episode length stays in step with.
_FIRST_STEPS, _PERIOD = 8, 997


def states() -> dict[str, bytes]:
    """Of those that are imported. No generator is advanced."""
    found = {
        "`random`": pickle.dumps(random.getstate()),
        "NumPy": pickle.dumps(np.random.get_state(legacy=False)),
    }
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.get_rng_state().numpy().tobytes()
    return found


def entropy() -> list[bytes]:
    """For `WorkersGenerators`. Each follows from the one here, and so from the script's seed."""
    python, numpy, *torch = (hashlib.sha256(state).digest() for state in states().values())
    return [python, numpy, *(torch or [numpy])]


class Generators:
    """Finds out, once, that envs use a generator which they share."""

    def __init__(self) -> None:
        self.steps_to_skip = 0  # counted down by the runner
        self._steps, self._before, self._is_settled = 0, dict[str, bytes](), False

    def before_making(self, env: int) -> None:
        pass

    def before_call(self) -> None:
        pass

    def after_making(self) -> None:
        pass

    def used(self) -> str:
        """After a call: the names of those that have changed, or nothing."""
        self._steps += 1
        if self._steps >= _FIRST_STEPS and not self.steps_to_skip:  # a reset puts off no look
            self.steps_to_skip = _PERIOD - 1
        return self._changed()

    def _changed(self) -> str:
        if self._is_settled:
            return ""
        before, self._before = self._before, states()
        names = [name for name, state in before.items() if state != self._before.get(name)]
        self._is_settled = bool(names)
        return " and ".join(names)


class CallersGenerators(Generators):
    """Without workers they are the caller's, who seeds them and draws from them between calls."""

    def __init__(self) -> None:
        super().__init__()
        self._in_making = ""

    def before_making(self, env: int) -> None:
        self._before = self._before or states()

    def after_making(self) -> None:
        self._in_making = self._in_making or self._changed()

    def before_call(self) -> None:
        self._before = {} if self._is_settled else states()

    def used(self) -> str:
        names, self._in_making = super().used() or self._in_making, ""
        self._before = {}
        return names


class WorkersGenerators(Generators):
    """Seeded anew for each env that is made, so that making it does not depend on the others."""

    def __init__(self, seeds: list[bytes], identity: tuple[int, ...], envs: range) -> None:
        super().__init__()
        self._seeds, self._identity, self._made = seeds, identity, dict.fromkeys(envs, 0)
        self._is_settled, self._torch_seed = len(envs) == 1, 0
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        else:
            when_imported("torch", self._seed_torch)

    def before_making(self, env: int) -> None:
        self._made[env] += 1
        key = *self._identity, env, self._made[env]
        python, numpy, self._torch_seed = (
            int(np.random.SeedSequence([*seed, number, *key]).generate_state(1, np.uint64)[0])
            for number, seed in enumerate(self._seeds)
        )
        random.seed(python)
        np.random.seed(divmod(numpy, 2**32))
        if torch := sys.modules.get("torch"):
            self._seed_torch(torch)

    def after_making(self) -> None:
        self._before = states()

    def _seed_torch(self, torch: Any) -> None:
        torch.default_generator.manual_seed(self._torch_seed)
