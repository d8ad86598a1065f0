"""The rules of annotations as plain data, for pickles: `(kind, inner rules, *details)`.

The annotations themselves will not do. cloudpickle brings along no name that only text uses, and
cannot store all that such a name may stand for, such as a script's `NewType`.
"""

from typing import Any

from obsbuf._checked.arguments import Argument, Arguments, Constructed
from obsbuf._checked.arrays import ArrayRule, NumpyRule, SchemaRule
from obsbuf._checked.containers import Entries, Fixed, Items, Keyed, Members, Record, Recursion
from obsbuf._checked.devices import On, OnDevice
from obsbuf._checked.finite import Finite
from obsbuf._checked.plain import AllOf, AnyOf, Bearable, Instance, Named, Number, OneOf
from obsbuf._checked.walk import Rule


def _array_data(rule: ArrayRule) -> tuple[Any, ...]:
    family = rule._family.removeprefix("a dtype in ")
    return [], rule.kinds, rule._pattern.text, rule._dtypes, family


# For each kind: its class, a rule's inner rules and details, and the rule that those make.
_KINDS: dict[str, tuple[type[Rule], Any, Any]] = {
    "anything": (Rule, lambda r: ([],), lambda _: Rule()),
    "finite": (Finite, lambda r: ([],), lambda _: Finite()),
    "instance": (Instance, lambda r: ([], r.kinds), lambda _, kinds: Instance(kinds)),
    "number": (Number, lambda r: ([], r._kind), lambda _, kind: Number(kind)),
    "hint": (Bearable, lambda r: ([], r._hint), lambda _, hint: Bearable(hint)),
    "literal": (OneOf, lambda r: ([], r._options), lambda _, options: OneOf(options)),
    "array": (ArrayRule, _array_data, lambda _, *details: ArrayRule(*details)),
    "ndarray": (NumpyRule, _array_data, lambda _, *details: NumpyRule(*details)),
    "schema": (
        SchemaRule,
        lambda r: ([], r._schema, r._batch.text),
        lambda _, *details: SchemaRule(*details),
    ),
    "device": (
        OnDevice,
        lambda r: ([], r._where, r._where.split(".")[:1] if r._expression else []),
        lambda _, where, parameters: OnDevice(On(where), parameters),
    ),
    "named": (Named, lambda r: ([r.rule], r._name), lambda rules, name: Named(name, *rules)),
    "all": (AllOf, lambda r: (r._rules,), lambda rules: AllOf(*rules)),
    "any": (AnyOf, lambda r: (r._options, r._name), AnyOf),
    "tuple": (Fixed, lambda r: (r.rules, r.kinds), Fixed),
    "items": (Items, lambda r: ([r._rule], r.kinds), lambda rules, kind: Items(kind, *rules)),
    "entries": (
        Entries,
        lambda r: ([r._keys, r._values], r.kinds),
        lambda rules, kind: Entries(kind, *rules),
    ),
    "keys": (
        Keyed,
        lambda r: (r._rules.values(), list(r._rules), r._optional, r._name),
        lambda rules, keys, *details: Keyed(dict(zip(keys, rules, strict=True)), *details),
    ),
    "record": (
        Record,
        lambda r: (r.rules.values(), list(r.rules), r.kinds, r.optional),
        lambda rules, names, kind, *more: Record(kind, dict(zip(names, rules, strict=True)), *more),
    ),
    "protocol": (
        Members,
        lambda r: (r._rules.values(), list(r._rules), r._name, r._properties),
        lambda rules, names, name, rest: Members(name, dict(zip(names, rules, strict=True)), rest),
    ),
    "constructed": (Constructed, lambda r: ([r.rule],), lambda rules: Constructed(*rules)),
    "arguments": (
        Arguments,
        lambda r: ([each.rule for each in r.arguments], *(each[:-1] for each in r.arguments)),
        lambda rules, *places: Arguments(
            [Argument._make((*place, rule)) for place, rule in zip(places, rules, strict=True)]
        ),
    ),
}
_NAMES = {kind: name for name, (kind, _, _) in _KINDS.items()}


def to_data(rule: Rule, outer: tuple[Rule, ...] = ()) -> tuple[Any, ...]:
    if isinstance(rule, Recursion):
        return "outer", [], (*outer, rule).index(rule.rule)
    name = _NAMES[type(rule)]
    inner, *details = _KINDS[name][1](rule)
    return name, [to_data(each, (*outer, rule)) for each in inner], *details


def from_data(data: tuple[Any, ...], outer: tuple[Recursion, ...] = ()) -> Any:
    name, inner, *details = data
    outer = (*outer, itself := Recursion())
    if name == "outer":
        itself.rule = outer[details[0]]
    else:
        itself.rule = _KINDS[name][2]([from_data(each, outer) for each in inner], *details)
    return itself.rule
