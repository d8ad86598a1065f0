"""For rsl_rl: a checked rollout storage, algorithms that use it, and a checking env wrapper."""

import functools
import importlib.metadata
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from obsbuf._contract.field import Field, is_ambiguous, with_remedies
from obsbuf._contract.remedies import FIXED, Remedies
from obsbuf._contract.schema import Schema, as_schema
from obsbuf._contract.tree import fields_of, offering
from obsbuf._contract.values import foreign_view
from obsbuf._device.faults import is_synchronous, watched
from obsbuf._device.names import describe_devices, device_of, resolve_device
from obsbuf._device.tensors import torch_dtype
from obsbuf._errors import DeviceError, StructureError, brief, together
from obsbuf._pickling import State, read_state, versioned
from obsbuf.integrations._rows import cached_field, field_like, gatherer, set_by_first


def _supported_version() -> tuple[int, ...] | None:
    """rsl_rl's version, or None for a source tree that was not installed."""
    for name in ("rsl-rl-lib", "rsl-rl"):  # the second is the name of early versions
        for found in importlib.metadata.distributions(name=name):
            version = tuple(map(int, re.findall(r"\d+", found.version)[:3]))
            if version < (5, 0, 1):
                raise ImportError(
                    f"This adapter needs rsl_rl 5.0.1 or later, found {found.version}. Isaac Lab "
                    "pins one from its version 3.0. Outside Isaac Lab: pip install -U rsl-rl-lib"
                )
            return version
    return None


_VERSION = _supported_version()

try:
    from rsl_rl import algorithms
    from rsl_rl.env import VecEnv
    from rsl_rl.storage import RolloutStorage as _Storage
    from tensordict import TensorDict
except ImportError as error:
    raise ImportError(f'{error}. This adapter needs: pip install "obsbuf[rsl-rl]"') from error

__all__ = ["PPO", "CheckedEnv", "Distillation", "RolloutStorage"]

_NUMBER, _FLAG = (with_remedies(Field((), kind, source="1"), FIXED) for kind in ("float32", "bool"))
_FIRST = set_by_first("observation", "obs=")
_SCALARS = {"rewards": _NUMBER, "values": _NUMBER, "actions_log_prob": _NUMBER, "dones": _FLAG}
_COLUMNS = {
    "rl": ("actions", "rewards", "dones", "values", "actions_log_prob"),
    "distillation": ("actions", "rewards", "dones", "privileged_actions"),
}
_STATES = {"saved_hidden_state_a": "actor_state", "saved_hidden_state_c": "critic_state"}
_IN_A_BATCH = {
    "actions": "actions",
    "values": "values",
    "advantages": "advantages",
    "returns": "returns",
    "old_actions_log_prob": "actions_log_prob",
}


class RolloutStorage(_Storage):
    """rsl_rl's storage, with its tensors and batches. A transition is checked, then written."""

    # The last transition's facts, the columns that they name by id, and `_places` for the two.
    _last: tuple[Any, Any, Any] = (None, None, None)

    def __init__(
        self,
        training_type: str,
        num_envs: int,
        num_transitions_per_env: int,
        obs: Any,
        actions_shape: tuple[int, ...] | list[int],
        device: Any = "cpu",
    ) -> None:
        if training_type not in _COLUMNS:
            found = brief(training_type)
            raise ValueError(f'training_type: expected "rl" or "distillation", found {found}.')
        device = resolve_device(device)
        _fields_like(_groups(obs))
        super().__init__(
            training_type, num_envs, num_transitions_per_env, obs, actions_shape, device
        )
        self._gather = gatherer("cpu")

    @classmethod
    def _adopt(cls, storage: Any) -> "RolloutStorage":
        """Take over the tensors of rsl_rl's own storage, so that none is allocated twice."""
        if isinstance(storage, cls):
            return storage
        if type(storage) is not _Storage:
            fix = "Derive it from obsbuf's RolloutStorage."
            raise TypeError(f"storage: expected rsl_rl's own, found {brief(type(storage))}. {fix}")
        _fields_like(_groups(storage.observations[0]))
        self = cls.__new__(cls)
        self.__dict__.update(vars(storage), device=resolve_device(storage.device))
        self._gather = gatherer("cpu")
        return self

    def __getstate__(self) -> State:
        return versioned({n: v for n, v in vars(self).items() if n not in ("_gather", "_last")})

    def __setstate__(self, state: State) -> None:
        self.__dict__.update(read_state("rsl_rl storage", state), _gather=gatherer("cpu"))

    def add_transition(self, transition: Any) -> None:
        if self.step >= self.num_transitions_per_env:
            raise OverflowError("The rollout is full. Call clear() before adding to it.")
        if is_synchronous() or not self._copy_as_it_is(transition):
            self._conform_and_write(transition)
        self.step += 1

    def _copy_as_it_is(self, transition: Any) -> bool:
        """The usual case, which needs no fields. If it does not apply, nothing is written."""
        names, is_rl = _COLUMNS[self.training_type], self.training_type == "rl"
        tuples = list(zip(_STATES, transition.hidden_states, strict=True))
        if is_rl:
            tuples.append(("distribution_params", transition.distribution_params))
        try:
            given, groups = dict(transition.observations.items()), dict(self.observations.items())
            values = [given[key] for key in groups] + [getattr(transition, n) for n in names]
            columns = [*groups.values(), *[getattr(self, name) for name in names]]
            for name, parts in tuples:
                if (held := getattr(self, name)) is None and parts is None and name in _STATES:
                    continue
                parts = parts if isinstance(parts, (tuple, list)) else (parts,)
                if held is None or len(parts) != len(held):
                    return False
                values += parts
                columns += held
            facts = [(type(v), v.shape, v.dtype, v.device, v.requires_grad) for v in values]
        except (AttributeError, KeyError):  # a part is missing, or is no tensor
            return False
        known = facts, [(id(column), column.data_ptr()) for column in columns]
        if known != self._last[0]:
            paths = [""] * len(groups) + list(names)
            self._last = known, columns, _places(paths, values, columns)
        if (places := self._last[2]) is None or len(given) != len(groups):
            return False
        for place, value in zip(places[self.step], values, strict=True):
            place.copy_(value)
        return True

    def _conform_and_write(self, transition: Any) -> None:
        values, columns = _groups(transition.observations), _groups(self.observations)
        for name in _COLUMNS[self.training_type]:
            values[name], columns[name] = getattr(transition, name), getattr(self, name)
        values["dones"] = _flags("dones", values["dones"])

        held = {}
        for name, parts in zip(_STATES, transition.hidden_states, strict=True):
            if parts is not None or getattr(self, name) is not None:
                held[name] = self._pair_up(name, parts, values, columns)
        if self.training_type == "rl":
            name = "distribution_params"
            held[name] = self._pair_up(name, transition.distribution_params, values, columns)

        fields = {
            path: _SCALARS.get(path) or cached_field(column.shape[2:], column.dtype, FIXED)
            for path, column in columns.items()
        }
        values = _fitted(values, fields, self.num_envs, self.device)
        step, is_watched = self.step, is_synchronous()
        for path, column in columns.items():
            place = (step, ..., 0) if path in _SCALARS else step
            if is_watched:
                with watched(path, self.device):
                    column[place] = values[path]
            else:
                column[place] = values[path]
        self.__dict__.update(held)

    def _pair_up(
        self, name: str, parts: Any, values: dict[str, Any], columns: dict[str, Any]
    ) -> Any:
        """Enter a tuple's parts and their columns, env axis first. The first parts size them."""
        held, is_state, label = getattr(self, name), name in _STATES, _STATES.get(name, name)
        if parts is None and not is_state:
            raise StructureError(name, "a tuple of tensors", "None", "Set it on the transition.")
        if parts is None:  # a state that was just reset
            parts = [torch.zeros_like(column[0]) for column in held]
        parts = parts if isinstance(parts, (tuple, list)) else (parts,)
        if held is None and parts:
            with torch.inference_mode(False):
                steps = self.num_transitions_per_env
                held = [torch.zeros(steps, *part.shape, device=self.device) for part in parts]
        for i, part in enumerate(parts):
            values[f"{label}/{i}"] = part.transpose(0, 1) if is_state else part
        for i, column in enumerate(held or ()):
            columns[f"{label}/{i}"] = column.transpose(1, 2) if is_state else column
        return held if is_state or held is None else tuple(held)

    def generator(self) -> Any:
        self._require_full()
        return super().generator()

    def recurrent_mini_batch_generator(self, num_mini_batches: int, num_epochs: int = 8) -> Any:
        self._require_full()
        return super().recurrent_mini_batch_generator(num_mini_batches, num_epochs)

    def mini_batch_generator(self, num_mini_batches: int, num_epochs: int = 8) -> Any:
        self._require_full()
        rows = self.num_envs * self.num_transitions_per_env
        if self.device == "cpu" and self.training_type == "rl" and 1 <= num_mini_batches <= rows:
            return self._gathered(rows, num_mini_batches, num_epochs)
        return super().mini_batch_generator(num_mini_batches, num_epochs)

    def _gathered(self, rows: int, batches: int, epochs: int) -> Iterator[Any]:
        """The same draw and the same cuts as rsl_rl's, so that a seed gives the same weights."""
        if _VERSION and _VERSION < (5, 5, 2):  # these leave out the rows that do not divide evenly
            rows -= rows % batches
        order = torch.randperm(rows, device="cpu").numpy()
        groups = list(self.observations.keys())
        tensors = _groups(self.observations) | {n: getattr(self, n) for n in _IN_A_BATCH.values()}
        tensors |= _groups(dict(enumerate(self.distribution_params)), "distribution_params")
        columns = {
            path: tensor.flatten(0, 1).contiguous().numpy(force=True)
            for path, tensor in tensors.items()
        }
        for i in list(range(batches)) * epochs:
            chosen = order[i * rows // batches : (i + 1) * rows // batches]
            parts = iter(self._gather(columns, chosen))
            obs = TensorDict({key: next(parts) for key in groups}, [len(chosen)], device="cpu")
            others = {name: next(parts) for name in _IN_A_BATCH}
            yield self.Batch(observations=obs, **others, old_distribution_params=tuple(parts))

    def _require_full(self) -> None:
        if self.step != self.num_transitions_per_env:
            raise ValueError(
                f"Expected a rollout of {self.num_transitions_per_env} steps, found {self.step}. "
                "Add the rest first: their rows still hold an earlier rollout."
            )


class _Checked:
    """What both algorithms change."""

    transition: Any

    def __init__(self, first: Any, second: Any, storage: Any, *args: Any, **options: Any) -> None:
        parent: Any = super()
        parent.__init__(first, second, RolloutStorage._adopt(storage), *args, **options)

    def act(self, obs: Any) -> Any:
        """Both tensors are stored only after the env's step, which may write into them."""
        parent: Any = super()
        return parent.act(obs.clone()).clone()


class Distillation(_Checked, algorithms.Distillation):
    """rsl_rl's distillation on the checked storage. Its arguments are rsl_rl's, in order."""


class PPO(_Checked, algorithms.PPO):
    """rsl_rl's PPO on the checked storage. Its arguments are rsl_rl's, in order.

    A timeout bootstraps from `extras["final_obs"]`.
    """

    def process_env_step(self, obs: Any, rewards: Any, dones: Any, extras: Any) -> Any:
        if extras.get("final_obs") is None or "time_outs" not in extras:
            return super().process_env_step(obs, rewards, dones, extras)
        bonus = self._bootstrap(obs, extras["final_obs"], extras["time_outs"])
        others = {key: value for key, value in extras.items() if key != "time_outs"}
        logged = super().process_env_step(obs, rewards, dones, others)
        self.storage.rewards[self.storage.step - 1] += bonus
        return logged

    def compute_returns(self, obs: Any) -> None:
        """rsl_rl 5.0.1 lets the last value's pass advance a recurrent critic by an extra step."""
        state = self.critic.get_hidden_state()
        super().compute_returns(obs)
        self.critic.reset(hidden_state=state)

    def _bootstrap(self, obs: Any, final_obs: Any, time_outs: Any) -> Any:
        envs = self.storage.num_envs
        timed_out = (time_outs.to(self.device) != 0).reshape(envs, 1)
        if timed_out.is_cpu and not timed_out.any():  # on a GPU, asking would mean waiting
            return 0.0
        values = {f"final_obs/{key}": part.to(self.device) for key, part in final_obs.items()}
        fields = _fields_like(_groups(obs.select(*final_obs.keys(), strict=False), "final_obs"))
        last = {}
        for path, part in _fitted(values, fields, envs, self.storage.device).items():
            key = path.removeprefix("final_obs/")  # its other rows may hold anything
            last[key] = torch.where(timed_out.view(envs, *[1] * (part.ndim - 1)), part, obs[key])
        state = self.critic.get_hidden_state()
        value = self.critic(TensorDict(last, [envs])).detach()
        self.critic.reset(hidden_state=state)
        return self.gamma * torch.where(timed_out, value, 0.0)


class CheckedEnv(VecEnv):
    """Checks and copies what an rsl_rl env returns. Other attributes are the env's own.

    Args:
        env: Any `rsl_rl.env.VecEnv`, such as Isaac Lab's `RslRlVecEnvWrapper`.
        obs: One env's observation groups, as a schema. By default, what the env gives now.
    """

    def __init__(self, env: Any, *, obs: Any = None) -> None:
        device = resolve_device(env.device, "env.device")
        example = _groups(env.get_observations(), "obs")
        fields = _fields_like(example, _FIRST) if obs is None else _declared(as_schema(obs), device)
        self.__dict__.update(_env=env, _device=device, _fields=fields)
        self._copied(example, fields)

    def get_observations(self) -> Any:
        return self._observed(self._env.get_observations())

    def reset(self, *args: Any, **options: Any) -> tuple[Any, Any]:
        obs, extras = self._env.reset(*args, **options)
        return self._observed(obs), extras

    def step(self, actions: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
        action = {"actions": cached_field((self._env.num_actions,), torch.float32, FIXED)}
        result = self._env.step(self._copied({"actions": actions}, action)["actions"])
        if len(result) != 4:
            fix = "Wrap the env for rsl_rl first, as Isaac Lab's RslRlVecEnvWrapper does."
            expected = "(obs, rewards, dones, extras)"
            raise StructureError("step", expected, f"{len(result)} values", fix)
        obs, rewards, dones, extras = result
        values = _groups(obs, "obs") | {"rewards": rewards, "dones": _flags("dones", dones)}
        fields = self._fields | {"rewards": _NUMBER, "dones": _FLAG}
        if "time_outs" in extras:
            values["time_outs"] = _flags("time_outs", extras["time_outs"])
            fields["time_outs"] = _FLAG
        if has_final := extras.get("final_obs") is not None:
            values |= (final := _groups(extras["final_obs"], "final_obs"))
            known = {f"final_{path}": field for path, field in self._fields.items()}
            fields |= {path: known[path] for path in final if path in known}

        values, extras = self._copied(values, fields), dict(extras)
        if "time_outs" in extras:
            extras["time_outs"] = values["time_outs"]
        if has_final:
            extras["final_obs"] = self._nested(values, "final_obs/")
        ended = values["dones"].to(dones.dtype) if torch.is_tensor(dones) else values["dones"]
        return self._nested(values, "obs/"), values["rewards"], ended, extras

    def _observed(self, obs: Any) -> Any:
        return self._nested(self._copied(_groups(obs, "obs"), self._fields), "obs/")

    def _copied(self, values: dict[str, Any], fields: dict[str, Field]) -> dict[str, Any]:
        return _fitted(values, fields, self._env.num_envs, self._device, copy=True)

    def _nested(self, values: dict[str, Any], prefix: str) -> Any:
        groups = {p.removeprefix(prefix): v for p, v in values.items() if p.startswith(prefix)}
        return TensorDict(groups, [self._env.num_envs])

    def __getattr__(self, name: str) -> Any:
        if name == "_env":  # while it is being copied or unpickled
            raise AttributeError(name)
        return getattr(self._env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._env, name, value)  # the runner assigns episode_length_buf


def _groups(obs: Any, name: str = "observations") -> dict[str, Any]:
    if not isinstance(obs, Mapping):
        fix = 'Return a TensorDict, such as TensorDict({"policy": obs}, [num_envs]).'
        raise StructureError(name, "observation groups", f"a {type(obs).__name__}", fix)
    return {f"{name}/{key}": value for key, value in obs.items()}


def _fields_like(example: dict[str, Any], remedies: Remedies = FIXED) -> dict[str, Field]:
    for path, value in example.items():
        if isinstance(value, Mapping):
            fix = "Join its terms into one tensor, or give each a group of its own."
            raise StructureError(path, "a tensor", "a nested group", fix)
    return {path: field_like(path, value, remedies) for path, value in example.items()}


def _declared(schema: Schema, device: str) -> dict[str, Field]:
    tree = schema._tree
    if isinstance(tree, Field) or tree.ignores_unknown or [*tree.children] != [*schema.fields]:
        fix = 'Declare every group, as in {"policy": Field(...)}.'
        raise StructureError("obs", "a field for each group", brief(schema), fix)
    for path, field in schema.fields.items():
        if field.device and resolve_device(field.device, path) != device:
            fix = "Leave the device out: the runner moves observations to its own."
            raise DeviceError(f"obs/{path}", f"the env's device, {device}", field.device, fix)
    return _groups(fields_of(offering(tree, batch="", ignore="")), "obs")


def _flags(path: str, value: Any) -> Any:
    """Anything but 0 is set. Checking for exactly 0 or 1 would mean waiting for the GPU."""
    if not torch.is_tensor(value) or value.dtype == torch.bool:
        return value
    if not value.is_cpu:
        resolve_device(device_of(value), path)
    return value.bool()


@torch.inference_mode(False)
def _places(names: list[str], values: list[Any], columns: list[Any]) -> list[Any] | None:
    """For each step, a view of each column that takes its value as it is. None if one does not."""
    views = []
    for name, value, column in itertools.zip_longest(names, values, columns):
        if not isinstance(value, torch.Tensor) or value.requires_grad:
            return None
        if name in _SCALARS and value.ndim == 1 and column.shape[2:] == (1,):
            column = column[..., 0]
        if name == "dones" and column.dtype is torch.uint8:
            column = column.view(torch.bool)  # a copy to it sets anything but 0
        elif value.dtype is not column.dtype:
            return None
        if (value.shape, value.device) != (column.shape[1:], column.device):
            return None
        views.append(column.unbind())
    return list(zip(*views, strict=True))


def _fitted(
    values: dict[str, Any], fields: dict[str, Field], envs: int, device: str, *, copy: bool = False
) -> dict[str, Any]:
    """Tensors as declared. One that fits already costs three comparisons; none is moved."""
    fitted, strays, place = {}, [], torch.device(device)
    for path, value in values.items():
        if (field := fields.get(path)) is None or value is None:
            continue
        if not isinstance(value, torch.Tensor) or value.device != place:
            if (found := resolve_device(device_of(foreign_view(value, path)), path)) != device:
                kind = (found if device == "cpu" else device).partition(":")[0]
                fix = f'Create it with device="{device}". {describe_devices(kind)}'
                strays.append(DeviceError(path, device, found, fix))
        elif value.dtype == torch_dtype(field.dtype) and not is_ambiguous(field):
            if value.shape == (envs, *field.shape):
                fitted[path] = value
            elif not field.shape and value.shape == (envs, 1) and field.source:
                fitted[path] = value.squeeze(1)
    if strays:
        raise together(strays)
    fitted = {path: v.detach() if v.requires_grad else v for path, v in fitted.items()}
    if copy:
        for path, value in fitted.items():
            with watched(path, device):
                fitted[path] = value.clone()
    if not len(fitted) == len(values) == len(fields):
        done = fitted if values.keys() == fields.keys() else {}  # an error lists every key
        rest = _schema(
            tuple((p, f, f._remedies) for p, f in fields.items() if p not in done), device
        )
        fitted |= rest.conform({p: v for p, v in values.items() if p not in done}, batch=envs)
    return {path: fitted[path] for path in fields}


@functools.lru_cache(32)
def _schema(fields: tuple[tuple[str, Field, Remedies], ...], device: str) -> Schema:
    """The remedies keep equal fields apart in the cache."""
    return Schema({path: field for path, field, _ in fields}, device=device)
