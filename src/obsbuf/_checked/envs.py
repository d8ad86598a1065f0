"""The contract that an env's own spaces put on its `reset` and `step`."""

import inspect
from typing import Any

import gymnasium

from obsbuf._checked.calls import Annotations
from obsbuf._checked.containers import OLD_STEP, Fixed, Keyed, Record
from obsbuf._checked.finite import Finite
from obsbuf._checked.plain import AllOf, AnyOf, Instance, Named, described
from obsbuf._checked.spaces import Numbers, space_rule
from obsbuf._checked.stand_in import Contract
from obsbuf._checked.verdicts import Check, Known, Passed
from obsbuf._checked.walk import Args, Kwargs, Rule, Scope
from obsbuf._errors import ContractError, StructureError, with_origin
from obsbuf._pickling import State, pickled_as, read_state, versioned

_OLD_RESET = "Return (obs, info); it was old Gym whose reset returned only the observation."
_PARTS = {"reset": ("obs", "info"), "step": ("obs", "reward", "terminated", "truncated", "info")}


class Outcome(Fixed):
    """What `reset` or `step` returns."""

    def _refusal(self, value: Any, path: str) -> ContractError:
        is_tuple = isinstance(value, tuple)
        found = f"{len(value)} values" if is_tuple else described(value)
        names = _PARTS["reset" if len(self.rules) == 2 else "step"]
        fix = OLD_STEP if is_tuple and len(value) == 4 else "Return those, as a tuple."
        fix = _OLD_RESET if len(names) == 2 else fix
        return StructureError("result", f"({', '.join(names)})", found, fix)


@pickled_as("space check")
class SpaceChecks:
    """The checks of one env. It holds the env's spaces, and notices when they are replaced.

    Parts named in `annotated`, such as "obs", are not compared with a space.
    """

    def __init__(
        self, name: str, conform: bool, finite: bool, annotated: frozenset[str] = frozenset()
    ) -> None:
        self._options = name, conform, finite, annotated
        self._built: dict[str, tuple[object, Check, Passed]] = {}

    def check(self, env: Any, what: str, value: Any) -> Any:
        """Check an "action", or the result of "reset" or "step". Returns it, maybe conformed."""
        __tracebackhide__ = True
        space = getattr(env, "action_space" if what == "action" else "observation_space", None)
        if (built := self._built.get(what)) and built[0] is space:
            _, check, known = built
            if check.tracer.find(known, (), {}, value) is not None:
                return value
            try:
                return check.run(known, (), {}, value)[1]
            except ContractError:
                pass  # the space may have been edited in place, so read it again
        if space is None and _is_being_made(env):
            return value
        check, known = self._build(env, what, space), Passed({})
        self._built[what] = space, check, known
        return check.run(known, (), {}, value)[1]

    def __getstate__(self) -> State:
        names = "name", "conform", "finite", "annotated"
        return versioned(dict(zip(names, self._options, strict=True)))

    def __setstate__(self, state: State) -> None:
        SpaceChecks.__init__(self, **read_state("space check", state))

    def _build(self, env: Any, what: str, space: Any) -> Check:
        name, conform, finite, annotated = self._options
        is_vector = isinstance(env, gymnasium.vector.VectorEnv)
        batch = getattr(env if is_vector else getattr(env, "unwrapped", env), "num_envs", None)

        def named(part: str, rule: Rule) -> Rule:
            rule = Rule() if part in annotated else rule
            return Named(part, AllOf(rule, Finite()) if finite else rule)

        def in_space(part: str, attribute: str) -> Rule:
            if part in annotated:
                return named(part, Rule())
            if not hasattr(space, "contains"):
                fix = "Set it before the call, or annotate `reset` and `step` with shapes."
                raise with_origin(StructureError(attribute, "a space", described(space), fix), name)
            return named(part, space_rule(space, attribute, batch))

        def per_env(dtype: str) -> Rule:
            one, many = Numbers((), dtype, ""), Numbers((batch or 0,), dtype, "")
            if is_vector or batch is None:
                return many if is_vector else one
            return AnyOf([many, one], "an array or a scalar")  # a batched Env, as Isaac Lab's

        if what == "action":
            rule = in_space("action", "action_space")
            return Check(rule, f"{name}.step got a bad argument", Scope())
        # Gymnasium's DictInfoToList gives a vector env a list of infos.
        info = Instance((*Keyed.kinds, list) if is_vector else Keyed.kinds)
        rules = [in_space("obs", "observation_space"), Named("info", info)]
        if what == "step":
            flags = [named(flag, per_env("bool")) for flag in ("terminated", "truncated")]
            rules[1:1] = [named("reward", per_env("float64")), *flags]
        return Check(Outcome(rules), f"{name}.{what} returned a bad value", Scope(conform=conform))


@pickled_as("checked method")
class EnvMethod(Contract):
    """`reset` or `step` of a decorated class. An annotation with shapes replaces a space."""

    def __init__(
        self, owner: type, method: str, annotations: Annotations, conform: bool, finite: bool
    ) -> None:
        super().__init__()
        self._owner, self._method, self._annotations = owner, method, annotations
        self._conform, self._finite = conform, finite
        self._attribute = f"_obsbuf_{owner.__qualname__}_{method}"

    def check_arguments(self, args: Args, kwargs: Kwargs) -> Known:
        __tracebackhide__ = True
        if self._method == "step" and (checks := self._checks(args)):
            if len(args) > 1:
                checks.check(args[0], "action", args[1])
            elif (action := self._action(args)) and action.name in kwargs:
                checks.check(args[0], "action", kwargs[action.name])
        return self.known

    def check_result(self, known: Known, args: Args, kwargs: Kwargs, result: Any) -> Any:
        __tracebackhide__ = True
        checks = self._checks(args)
        return checks.check(args[0], self._method, result) if checks else result

    def __getstate__(self) -> State:
        names = "owner", "method", "annotations", "conform", "finite"
        return versioned({name: getattr(self, f"_{name}") for name in names})

    def __setstate__(self, state: Any) -> None:
        EnvMethod.__init__(self, **read_state("checked method", state))

    def _checks(self, args: Args) -> SpaceChecks | None:
        """None under a subclass's own method: the spaces describe what that one returns."""
        env: Any = args[0]
        kind = type(env)
        if kind is not self._owner:
            owner = next(base for base in kind.__mro__ if self._method in vars(base))
            if owner is not self._owner:
                return None
        checks: SpaceChecks | None = vars(env).get(self._attribute)
        if checks is None:
            checks = SpaceChecks(kind.__name__, self._conform, self._finite, self._annotated(args))
            vars(env)[self._attribute] = checks
        return checks

    def _action(self, args: Args) -> Any:
        return next(iter(self._annotations.rules(args)[0].arguments[1:]), None)

    def _annotated(self, args: Args) -> frozenset[str]:
        result, names = self._annotations.rules(args)[1].rule, _PARTS[self._method]
        places = result.rules if isinstance(result, Fixed) else [result]
        if isinstance(result, Record):  # a NamedTuple
            places = list(result.rules.values())
        parts = dict(zip(names, places, strict=False))
        is_whole = isinstance(result, Fixed) and len(places) == len(names)
        if self._method == "step":
            parts["action"] = action.rule if (action := self._action(args)) else Rule()
        shaped = frozenset(part for part, rule in parts.items() if rule.gives_shapes)
        if is_whole and not self._finite and shaped >= parts.keys() & {"obs", "action"}:
            # The annotations say it all. Both tracers give the empty trace, so no call comes here.
            self.known[()] = self.known
        return shaped


def _is_being_made(env: object) -> bool:
    """Some envs call `reset` or `step` in `__init__`, to learn what their spaces are."""
    frame = inspect.currentframe()
    while frame and not (frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is env):
        frame = frame.f_back
    return frame is not None
