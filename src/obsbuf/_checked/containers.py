"""The rules for containers. Conforming makes a new container and leaves the given one alone."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from obsbuf._checked import tracing
from obsbuf._checked.leaves import with_parts
from obsbuf._checked.plain import described, kind_fault
from obsbuf._checked.tracing import Kind, Step
from obsbuf._checked.walk import Rule, Scope, Walk
from obsbuf._contract.tree import join, keys_of
from obsbuf._errors import StructureError, brief

OLD_STEP = (
    "That is old Gym's (obs, reward, done, info): return (obs, reward, terminated, truncated, "
    "info), or adapt the env with the shimmy package."
)
MAX_FAULTS = 16  # among the items of one container, past which the rest is not looked at

Parts = Iterable[tuple[Any, Any, Rule]]  # each with its key and its rule


class Container(Rule):
    expected: str

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        if not isinstance(value, self.kinds):
            walk.faults.append(self._refusal(value, path))
            return value
        changes = {}
        for key, part, rule in self._parts(value, path, walk):
            if (new := rule.check(part, self._path(path, key), walk)) is not part:
                changes[key] = new
        if not isinstance(result := with_parts(value, changes), self.kinds):
            fix = "Convert them where it is made, or annotate with Sequence or Mapping."
            found = f"{self.expected} that cannot be rebuilt around converted ones"
            walk.faults.append(StructureError(path, "items that fit as they are", found, fix))
        return result

    def _parts(self, value: Any, path: str, walk: Walk) -> Parts:
        raise NotImplementedError

    def _path(self, path: str, key: object) -> str:
        return join(path, str(key))

    def _refusal(self, value: Any, path: str) -> Any:
        return kind_fault(path, self.expected, value)


class Fixed(Container):
    """A tuple with a rule for each place."""

    def __init__(self, rules: Sequence[Rule], kinds: Any = tuple) -> None:
        self.rules, self.kinds, self.expected = rules, kinds, f"a tuple of {len(rules)}"
        self.gives_shapes = any(rule.gives_shapes for rule in rules)

    def _parts(self, value: Any, path: str, walk: Walk) -> Parts:
        if len(value) == len(self.rules):
            return zip(range(len(value)), value, self.rules, strict=True)
        walk.faults.append(self._refusal(value, path))
        return ()

    def _refusal(self, value: Any, path: str) -> Any:
        if not isinstance(value, self.kinds):
            return super()._refusal(value, path)
        is_old = (path, len(self.rules), len(value)) == ("result", 5, 4)
        fix = OLD_STEP if is_old else "Send that many items, or change the declaration."
        return StructureError(path, self.expected, f"{len(value)} values", fix)

    def trace_steps(self, scope: Scope) -> Step:
        items = (tracing.item(i, rule.trace_steps(scope), i) for i, rule in enumerate(self.rules))
        return tracing.if_instance(self.kinds, tracing.LENGTH, *items)


class Items(Container):
    """A collection whose items share a rule. An iterator is not consumed, so not looked into."""

    def __init__(self, kinds: type, rule: Rule) -> None:
        self.kinds, self._rule, self.expected = kinds, rule, f"a {kinds.__name__}"
        self.gives_shapes = rule.gives_shapes

    def _parts(self, value: Any, path: str, walk: Walk) -> Parts:
        count = len(walk.faults)
        for index, part in enumerate(value if isinstance(value, Collection) else ()):
            yield index, part, self._rule
            if len(walk.faults) > count:
                return

    def trace_steps(self, scope: Scope) -> Step:
        items = tracing.each(self._rule.trace_steps(scope))
        if not issubclass(self.kinds, Collection):
            items = tracing.if_instance(Collection, items)
        return tracing.if_instance(self.kinds, items)


class Entries(Container):
    """A mapping with one rule for its keys and one for its values."""

    def __init__(self, kinds: type, keys: Rule, values: Rule) -> None:
        self.kinds, self._keys, self._values = kinds, keys, values
        self.expected, self.gives_shapes = f"a {kinds.__name__}", values.gives_shapes

    def _parts(self, value: Any, path: str, walk: Walk) -> Parts:
        most = len(walk.faults) + MAX_FAULTS
        for key, part in value.items():
            trial = walk.trial(conform=False)
            self._keys.check(key, f"{path} (a key)", trial)
            walk.faults += trial.faults
            yield key, part, self._values
            if len(walk.faults) >= most:
                return

    def trace_steps(self, scope: Scope) -> Step:
        keys, values = self._keys.trace_steps(scope), self._values.trace_steps(scope)
        return tracing.if_instance(
            self.kinds, tracing.each(keys), tracing.each(values, Kind.VALUES)
        )


class Keyed(Container):
    """A TypedDict or a Dict space."""

    kinds = (dict, Mapping)  # in that order, since asking an abstract class is slow

    def __init__(self, rules: Mapping[Any, Rule], optional: Collection[Any], name: str) -> None:
        self._rules, self._optional, self._name = rules, optional, name
        self.expected = f"a dict with the keys {brief(list(rules))}"
        self.gives_shapes = any(rule.gives_shapes for rule in rules.values())

    def _parts(self, value: Any, path: str, walk: Walk) -> Parts:
        for key, rule in self._rules.items():
            if key in value:
                yield key, value[key], rule
            elif key not in self._optional:
                fix = f"Add it, or remove it from {self._name}."
                walk.faults.append(
                    StructureError(self._path(path, key), "a value", "no such key", fix)
                )
        for key in [key for key in keys_of(value) if key not in self._rules][:MAX_FAULTS]:
            expected, found = f"only {brief(list(self._rules))}", f"the key {brief(key)}"
            fix = f"Remove it, or add it to {self._name}."
            walk.faults.append(StructureError(self._path(path, key), expected, found, fix))

    def trace_steps(self, scope: Scope) -> Step:
        items = [tracing.item(key, rule.trace_steps(scope)) for key, rule in self._rules.items()]
        return tracing.if_instance(self.kinds, tracing.KEY_COUNT, *items)


class Record(Container):
    """A dataclass or a NamedTuple. Its `optional` fields need not be set."""

    optional: Collection[str] = ()

    def __init__(
        self, kinds: type, rules: Mapping[str, Rule], optional: Collection[str] = ()
    ) -> None:
        self.optional = optional
        self.kinds, self.rules, self.expected = kinds, rules, f"a {kinds.__name__}"
        self.gives_shapes = any(rule.gives_shapes for rule in rules.values())

    def _parts(self, value: Any, path: str, walk: Walk) -> Parts:
        for name, rule in self.rules.items():
            if hasattr(value, name):
                yield name, getattr(value, name), rule
            elif name not in self.optional:
                fault = StructureError(join(path, name), "a value", "no such attribute", "Set it.")
                walk.faults.append(fault)

    def trace_steps(self, scope: Scope) -> Step:
        parts = (
            tracing.attribute(name, rule.trace_steps(scope)) for name, rule in self.rules.items()
        )
        return tracing.if_instance(self.kinds, *parts)


class Members(Rule):
    """A Protocol. Its `properties` must be there, but reading one could run any code."""

    def __init__(self, name: str, rules: Mapping[str, Rule], properties: Sequence[str]) -> None:
        self._name, self._rules, self._properties = name, rules, properties

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        lacking = [name for name in self._rules if not hasattr(value, name)]
        if lacking := [*lacking, *self._lacking(value)]:
            found = f"{described(value)} without {brief(lacking)}"
            fix = "Add what it lacks, or change the annotation."
            walk.faults.append(StructureError(path, f"a {self._name}", found, fix))
            return value
        trial = walk.trial(conform=False)  # there is no telling how to copy it
        for name, rule in self._rules.items():
            rule.check(getattr(value, name), join(path, name), trial)
        walk.bound = trial.bound
        walk.faults += trial.faults
        return value

    def trace_steps(self, scope: Scope) -> Step:
        steps = [
            tracing.attribute(name, rule.trace_steps(scope)) for name, rule in self._rules.items()
        ]
        return tracing.every(*steps, *([tracing.call(self._lacking)] if self._properties else []))

    def _lacking(self, value: Any) -> tuple[str, ...]:
        return tuple(
            name
            for name in self._properties
            if not isinstance(getattr(type(value), name, None), property | cached_property)
            and not hasattr(value, name)
        )


class Recursion(Rule):
    """Where a type refers to itself. `rule` is set once that type is read."""

    rule: Rule

    def check(self, value: Any, path: str, walk: Walk) -> Any:
        # A value may lead back to itself, as a node does by its parent.
        if (key := (id(self.rule), id(value), walk.conform)) in walk.call.visited:
            return value
        walk.call.visited[key] = value  # which keeps its id from being reused
        if (result := self.rule.check(value, path, walk)) is not value:
            del walk.call.visited[key]  # it needs converting wherever it is met
        return result

    def trace_steps(self, scope: Scope) -> Step:
        return tracing.call(tracing.untraceable)
