"""Fuzzes the parsers of shapes, of a schema's JSON, and of the mappings that describe demos.

Each text is read rightly or refused in a message of sane length, within limits of time and memory.
"""

import json
import math
import random
import re
import signal
import tomllib
from collections import Counter
from pathlib import Path
from tomllib import loads as read_toml

import h5py
import numpy as np
import pytest

from obsbuf import ContractError, DemoError, Demos, Field, Schema
from obsbuf._contract import axes, serial
from tests.support import ROOT, assert_same

pytestmark = pytest.mark.slow

CPU_SECONDS, BYTES = 20, 1 << 29
ODD = [
    *" \t\n\r\0\x1b\x85=,-+.*#_/\\\"'[]{}:?!09CHWTeé²٣\ufeff\u2028",
    "9" * 18,
    "9" * 5000,
    "1e999",
]
NUMBERS = [0, -1, 1, 2, 4, 1.0, 2**48, 2**64, 10**400, math.nan, math.inf, True]


def garbled(rng, text):
    for _ in range(rng.choice((1, 1, 2, 5))):
        start = rng.randint(0, len(text))
        stop = start + rng.choice((0, 0, 1, 1, 8))
        new = rng.choice(("", rng.choice(ODD), rng.choice(ODD), text[start:stop] * 2))
        text = text[:start] + new + text[stop:]
    return text


def plain_reading(text):
    """The name and size of each axis, by the manual's grammar."""
    found = []
    for word in text.split():
        name, _, size = word.rpartition("=")
        if "=" not in word and word[0] not in "0123456789":
            name, size = word, None
        assert size is None or (size and set(size) <= set("0123456789")), "read wrongly"
        assert word[0] != "=", "read wrongly"
        assert all(letter.isalnum() or letter == "_" for letter in name), "read wrongly"
        found.append((name, size and int(size)))
    return found


def shapes(rng):
    names = rng.choice(("CHW", "HWC", "TCHW", rng.sample("CHWTX", rng.randrange(5))))
    words = [f"{name}=" * (rng.random() < 0.9) + rng.choice("01233458") for name in names]
    arriving = [
        rng.choice((word, word.partition("=")[0], "C=4")[: 2 + (word == "C=3")]) for word in words
    ]
    arriving += ["1"] * (rng.random() < 0.2)
    texts = [" ".join(each) for each in (words, rng.sample(arriving, len(arriving)))]
    shape, source = (garbled(rng, text) if rng.random() < 0.3 else text for text in texts)
    source = source if rng.random() < 0.6 else None
    history = rng.choice((None, None, None, None, "T", ("C", rng.choice(NUMBERS))))
    field = Field(shape, "int32", source=source, history=history)

    declared = plain_reading(shape)
    assert field.shape == tuple(size for _, size in declared), "read wrongly"
    assert Schema.from_json(field.to_json()) == field
    sizes = dict(declared)
    order = [(name, size or sizes.get(name, 0)) for name, size in plain_reading(source or shape)]
    named = [name for name, size in order if size != 1 or (name and name in sizes)]
    if all(sizes) and sorted(named) == sorted(sizes) and math.prod(n or 1 for _, n in order) < 1e5:
        value = np.arange(math.prod(n for _, n in order)).reshape([n for _, n in order])
        moved = value.reshape([dict(order)[name] for name in named])
        moved = moved.transpose([named.index(name) for name in sizes])
        if source != "":
            expected = moved[(..., *map(slice, field.shape))].astype(np.int32)
            assert_same(field.conform(value), expected)


def any_json(rng, depth=0):
    words = [
        "dict",
        "tuple",
        "shape",
        "dtype",
        "unknown",
        "ignore",
        "",
        "a/b",
        "3",
        "bool",
        "\udc80",
    ]
    if depth > 2 or rng.random() < 0.6:
        return rng.choice([*NUMBERS, *words, None, False])
    items = [any_json(rng, depth + 1) for _ in range(rng.randrange(3))]
    return rng.choice((items, dict(zip(rng.sample(words, 3), items, strict=False))))


def changed(rng, part):
    if not (part and isinstance(part, dict | list)) or rng.random() < 0.1:
        return garbled(rng, part) if isinstance(part, str) and rng.random() < 0.5 else any_json(rng)
    part, key = part.copy(), rng.choice(list(part) if isinstance(part, dict) else range(len(part)))
    old = part.pop(key)
    if isinstance(part, list):
        part[key:key] = [changed(rng, old)] * rng.randrange(3)
    elif rng.random() < 0.2:
        part[rng.choice((garbled(rng, key), "history", "source", "device", "lossy"))] = old
    elif rng.random() < 0.9:
        part[key] = rng.choice((changed(rng, old),) * 30 + ("DEEP",))
    return part


def plain_fields(part, path=()):
    if "shape" in part:
        return {"/".join(path): Field(**part)}
    children = part["dict"].items() if "dict" in part else enumerate(part["tuple"])
    return {
        k: f for key, child in children for k, f in plain_fields(child, (*path, str(key))).items()
    }


SCHEMA = json.loads((ROOT / "tests/data/schema-1.json").read_text())


def schemas(rng):
    text = (
        json.dumps(changed(rng, SCHEMA)) if rng.random() < 0.7 else garbled(rng, json.dumps(SCHEMA))
    )
    depth = rng.choice((40, rng.randrange(900, 1000), 100_000))  # about as deep as Python can go
    text = text.replace('"DEEP"', "[" * depth + "]" * depth)
    if rng.random() < 0.002:  # each of the many paths repeats the long key
        many = {"tuple": [{"shape": "", "dtype": "bool"}] * 4000}
        text = json.dumps({"version": 1, "schema": {"dict": {"k" * 10**6: many}}})
    schema = Schema.from_json(
        text if rng.random() < 0.8 else text.encode(rng.choice(("utf-8", "utf-16")))
    )
    document = json.loads(text.removeprefix("\ufeff"))
    assert json.dumps(document["version"]) in ("1", "2"), "read wrongly"
    assert schema.fields == plain_fields(document["schema"]), "read wrongly"
    assert Schema.from_json(schema.to_json()) == schema


def write_demos():
    with h5py.File("lab.h5", "w") as file:
        for number, group in enumerate((file, *map(file.create_group, ("runs/1", "runs/2")))):
            steps = 100.0 * number + np.arange(5)
            group["u"], group["r"], group["done"] = steps[:4, None], steps[:4], steps[:4] % 4 == 3
            group["eye/q"], group["eye/v"] = np.stack([steps, -steps], 1), steps + 0.5
            group["text"], group["scalar"], group["none"] = [b"a"] * 4, 1, np.zeros((0, 2))
            group.create_group("empty")


PATHS = ("u", "r", "done", "eye", "eye/q", "eye/v", "/eye//q", "text", "scalar", "none", "empty")
PATHS += (
    "runs",
    "runs/*",
    "*/*",
    "runs/[1-",
    "runs/[2-1]",
    "*" * 99 + "a",
    "/",
    ".",
    "..",
    "u/u",
    "",
)
USUAL = {"episodes": "runs/*", "action": "u", "reward": "r", "terminated": "done", "obs.a": "eye/q"}
KEYS = (*USUAL, "obs", "obs.b.c", "next_obs", "extras", "extras.a", "truncated", "success", "ends")
KEYS += ("jpeg", "action.a", "reward.a", 'obs."a/b"', "obs" + ".a" * 30, "obs" + ".a" * 31)


def mappings(rng):
    table = {key: json.dumps(path) for key, path in USUAL.items() if rng.random() < 0.85}
    for key in rng.sample(KEYS, rng.randrange(3)):
        other = rng.choice(("1", "[]", "{}", '["u", "text"]', '{a = "r"}', "1979-05-27", "[" * 999))
        table[key] = json.dumps(rng.choice(PATHS)) if rng.random() < 0.9 else other
    text = "\n".join(f"{key} = {value}" for key, value in table.items())
    text = garbled(rng, text) if rng.random() < 0.25 else text
    Path("lab.toml").write_bytes(text.encode() + b"\xff" * (rng.random() < 0.01))

    with Demos.open("lab.h5", mapping="lab.toml") as demos, h5py.File("lab.h5") as file:
        table = read_toml(text.removeprefix("\ufeff"))
        episodes = list(demos)
        assert demos.steps == sum(len(first_leaf(each.action)) for each in episodes)
        for role in ("action", "reward", "obs") if episodes else ():
            expected = first_leaf(table.get(role))
            names = (each.name.partition("episode_")[0] for each in episodes)  # `ends` cuts groups
            names = dict.fromkeys(names) if "episodes" in table else [""]
            groups = [file[name.removesuffix("lab.h5") or "/"] for name in names]
            if expected and isinstance(groups[0].get(expected := f"./{expected}"), h5py.Dataset):
                found = np.concatenate([first_leaf(getattr(e, role)) for e in episodes], None)
                stored = np.concatenate([group[expected] for group in groups], None)
                assert found.tolist() == stored.tolist(), "read wrongly"


def first_leaf(value):
    return (
        first_leaf(next(iter(value.values())))
        if value is not None and type(value) is dict
        else value
    )


PARSERS = {"shapes": ContractError, "schemas": ContractError, "mappings": DemoError}


def limit_memory():
    import resource

    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + BYTES, resource.RLIM_INFINITY))


def fuzz(name, seed, rounds):
    def give_up(*_):
        pytest.fail(f"no answer in {CPU_SECONDS} s")

    outcomes = Counter()
    write_demos()
    limit_memory()
    signal.signal(signal.SIGPROF, give_up)
    for number in range(rounds):
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
        try:
            try:
                globals()[name](random.Random(f"{seed} {number}"))
                outcomes["read"] += 1
            except PARSERS[name] as error:
                if not re.fullmatch(r"[^\0\x1b]{20,20000}", str(error)):
                    raise
                outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"In round {number} of {name}, with seed {seed}.")
            raise
    return outcomes


@pytest.mark.parametrize(
    ("name", "short", "full"),
    [("shapes", 3000, 200_000), ("schemas", 2000, 50_000), ("mappings", 200, 4000)],
)
def test_each_text_is_read_rightly_or_refused(campaign, name, short, full):
    rounds = campaign.size(short, full)
    outcomes = campaign.run(fuzz, name, campaign.seed, rounds)
    assert min(outcomes["read"], outcomes["refused"]) > rounds // 25
    campaign.counts.update({f"{name} {outcome}": n for outcome, n in outcomes.items()})


def fuzz_a_careless_parser(name):
    axes._AXIS = re.compile(f"(?:{axes._AXIS.pattern}).*")  # ignores the rest of a word
    serial.VERSION = math.inf
    tomllib.loads = lambda text: read_toml(text.replace("/q", "/v"))
    with pytest.raises(AssertionError, match="read wrongly") as caught:
        fuzz(name, 0, 5000)
    return caught.value.__notes__[0]


@pytest.mark.parametrize("name", PARSERS)
def test_a_careless_parser_is_caught(campaign, name):
    assert campaign.run(fuzz_a_careless_parser, name).endswith(f"of {name}, with seed 0.")
