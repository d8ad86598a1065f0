"""Keeps the pickles of earlier releases loading: the private names in them, and their state.

Whoever moves or renames something that tests/data names adds a line here. Nothing is imported
until a pickle asks for it.
"""

import functools
import operator
import pkgutil
import sys
from types import ModuleType
from typing import Any

from obsbuf._checked.rule_data import to_data
from obsbuf._checked.stand_in import Contract
from obsbuf._contract.field import Field, with_remedies
from obsbuf._contract.remedies import DECLARED, Remedies
from obsbuf._contract.schema import Schema
from obsbuf._imports import when_imported
from obsbuf._pickling import UPGRADES, State, blank
from obsbuf._steps.reads import Read

_DISCARDED = "obsbuf._compat:_Discarded"

# For each module, the names that it has lost and where they are now.
_REMOVED_MODULES: dict[str, dict[str, str]] = {
    "obsbuf._buffers": {},
    "obsbuf._buffers.batch": {"Batch": "obsbuf:Batch"},
    "obsbuf._buffers.mixture": {"Mixture": "obsbuf:Mixture"},
    "obsbuf._buffers.replay": {"ReplayBuffer": "obsbuf:ReplayBuffer"},
    "obsbuf._buffers.rollout": {
        "RolloutBatch": "obsbuf:RolloutBatch",
        "RolloutBuffer": "obsbuf:RolloutBuffer",
    },
    "obsbuf._buffers.sampler": {"Prioritized": "obsbuf:Prioritized"},
    "obsbuf._demos": {},
    "obsbuf._demos.convert": {"Conversion": "obsbuf:Conversion", "convert": "obsbuf:convert"},
    "obsbuf._demos.dataset": {"Steps": "obsbuf._datasets.dataset:Steps"},
    "obsbuf._demos.sampling": {"Reading": "obsbuf._compat:_DemoRead"},
    "obsbuf._demos.demos": {"Demos": "obsbuf:Demos", "_reopen": "obsbuf._datasets.demos:_reopen"},
    "obsbuf._demos.episodes": {"Episode": "obsbuf:Episode"},
    "obsbuf.integrations._sb3_layout": {"Couriers": _DISCARDED},
}
_REMOVED_NAMES: dict[str, dict[str, str]] = {
    "obsbuf._checked.calls": {"_blank": "obsbuf._compat:_blank_annotations"},
    "obsbuf._checked.containers": {"Again": "obsbuf._checked.containers:Recursion"},
    "obsbuf._checked.devices": {"Placed": "obsbuf._checked.devices:OnDevice"},
    "obsbuf._checked.plain": {"InTurn": "obsbuf._checked.plain:AllOf"},
    "obsbuf._contract.field": {"_rebuild": "obsbuf._compat:_field"},
    "obsbuf.integrations._rows": {"Gatherer": _DISCARDED},
    "obsbuf.integrations._sb3.layout": {"Couriers": _DISCARDED},
}


class _Discarded:
    """In place of a cache, which its owner makes anew."""

    def __init__(self, *arguments: object) -> None:
        pass


class _DemoRead:
    """In a dataset of demonstrations."""

    def __new__(cls, length: int | None, next_obs: bool, pad: bool, obs_length: int | None) -> Any:
        return Read(None, pad, False, length, next_obs, obs_length)


def _field(arguments: State, remedies: dict[str, str] | None = None) -> Field:
    return with_remedies(Field(**arguments), Remedies(**remedies) if remedies else DECLARED)


def _blank_annotations() -> Any:
    return blank("checked function")


def _checked_function(state: tuple[Any, ...]) -> State:
    function, _, conform, finite, rules = state
    rules = rules and [to_data(rule) for rule in rules]
    return {"function": function, "conform": conform, "finite": finite, "rules": rules}


def _prioritized(state: tuple[State | None, State]) -> State:
    attributes, slots = state
    return {"attributes": attributes} | {name[1:]: value for name, value in slots.items()}


def _attributes(state: State) -> State:
    return {name: value for name, value in state.items() if name not in ("_couriers", "_gatherer")}


def _tianshou(state: State) -> State:
    plan, observations = state["_plan"], state["_observations"]
    return state | {
        "_declared": [tree and Schema(tree) for tree in state["_declared"]],
        "_plan": plan and Schema(plan.tree),
        "_observations": observations and observations.__getstate__(),
    }


_UPGRADES: dict[str, Any] = {
    "Prioritized": _prioritized,
    "checked function": _checked_function,
    "checked method": lambda state: dict(
        zip(("owner", "method", "annotations", "conform", "finite"), state, strict=True)
    ),
    "checked vector env": _attributes,
    "SB3 rollout buffer": _attributes,
    "rsl_rl storage": _attributes,
    "ManiSkill2-Learn memory": lambda old: _attributes(old) | {"_sampler": vars(old["_sampler"])},
    "TorchRL storage": lambda old: (
        old | {"_declared": old["_declared"] and Schema(old["_declared"])}
    ),
    "Tianshou buffer": _tianshou,
}


def _redirect(names: dict[str, str], module: ModuleType) -> None:
    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(names[name])

    vars(module)["__getattr__"] = find


def install() -> None:
    UPGRADES.update(_UPGRADES)
    for module, names in _REMOVED_MODULES.items():
        _redirect(names, sys.modules.setdefault(module, ModuleType(module)))
    for module, names in _REMOVED_NAMES.items():
        when_imported(module, functools.partial(_redirect, names))
    for part in ("arguments", "result"):  # as the stored bytecode of a checked function has them
        setattr(Contract, f"{part}_guide", property(operator.attrgetter(f"{part}_tracer")))
