"""Fuzzes every entry point of the C core.

A sound call must give NumPy's result. One with a spoiled argument may raise or return, but must
stay inside its arrays, and let go of them.
"""

import contextlib
import gc
import math
import os
import random
import signal
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from obsbuf import Field
from obsbuf._checked.tracing import Kind
from obsbuf._contract.values import quick_array
from obsbuf._core import native
from obsbuf._steps.frames import frame_spec, pixel_bytes, stack_of
from tests import mutants
from tests.stress.arguments import MAPPINGS, fenced, fenced_bytes, spoiled, strided
from tests.support import DTYPES, assert_same, in_fork, random_values

pytestmark = pytest.mark.core
REFUSALS = (ValueError, TypeError, OverflowError, BufferError, MemoryError, SystemError)
SIZES = (0, 1, 1, 2, 3, 3, 4, 5, 16, 17, 31, 32, 33, 65, 257, 4097)


class Fuzzer(random.Random):
    """One round."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numpy = np.random.default_rng(self.getrandbits(64))
        self.calls = Counter()
        self.risk = self.choice((0, 0.1, 0.5, 0.5))  # a spoiled store is compared no further

    def call(self, function, *arguments, keep=(), **keywords):
        """Afterwards `sound` says whether the arguments went in as given. None if it raised."""
        self.sound = self.random() >= self.risk or len(arguments) + len(keywords) == len(keep)
        self.calls[function.__qualname__.replace("Trusting", "Caller")] += 1
        if self.sound:
            return function(*arguments, **keywords)
        self.calls["spoiled"] += 1
        given = dict(enumerate(arguments)) | keywords
        key = self.choice([key for key in given if key not in keep])
        given[key] = spoiled(self, given[key])
        arguments = [given.pop(i) for i in range(len(arguments))]
        try:
            return function(*arguments, **given)
        except REFUSALS as error:
            if isinstance(error, SystemError) and "bad argument" not in str(error):
                raise  # not Python's complaint about a wrong container, but a stray exception
            return None

    def shape(self, most=20_000):
        while math.prod(shape := self.choices(SIZES, k=self.randrange(5))) > most:
            pass
        return tuple(shape)

    def values(self, shape, *dtypes):
        """In the first of these types, and fit for all."""
        return self.numpy.integers(0, 2 if "bool" in dtypes else 128, shape).astype(dtypes[0])

    def field(self, most=20_000, *, stacks=False):
        shape, dtype = self.shape(most), self.choice(DTYPES)
        names = self.sample("CHWT", len(shape))
        source = self.sample(names, len(names))
        if "C" in names and shape[names.index("C")] == 3 and self.random() < 0.5:
            source[source.index("C")] = "C=4"
        history = None
        if stacks and shape and (size := shape[axis := self.randrange(len(shape))]) < 40:
            history = names[axis], self.choice([n for n in range(1, 40) if size % n == 0])
        text = " ".join(f"{name}={size}" for name, size in zip(names, shape, strict=True))
        return Field(
            text,
            dtype,
            source=" ".join(source),
            lossy=True,
            history=history,
            finite=self.random() < 0.3,
        )

    def arriving(self, field, values):
        """Conformed `values` as they might have arrived."""
        layout, batch = self.choice(field._layouts), values.shape[: values.ndim - len(field.shape)]
        dtype = self.choice(DTYPES[1:]) if self.random() < 0.4 else field.dtype
        array, lead = np.zeros((*batch, *layout.shape), dtype), len(batch)
        declared = array.transpose(*range(lead), *(lead + axis for axis in layout.order))
        declared[(..., *map(slice, field.shape))] = values
        return strided(self, array)


def plan_arguments(fields):
    nodes = ((tuple(map(str, range(len(fields)))), True, False), *[None] * len(fields))
    leaves = tuple(
        (DTYPES.index(f.dtype.name), f.lossy, f.shape, f._layouts, f.finite) for f in fields
    )
    return nodes, leaves, np.ndarray, quick_array


def copies(rng):
    shape, source, target = rng.shape(), rng.choice(DTYPES), rng.choice(DTYPES)
    out = strided(rng, np.zeros(shape, target), may_swap=False)
    values = rng.values(shape, source, target)
    done = rng.call(native.copy, out, strided(rng, values), True)
    if rng.sound:
        assert done
        assert_same(out, values.astype(target))
    rng.call(native.copy, out, strided(rng, random_values(rng.numpy, shape, source)), False)
    values = random_values(rng.numpy, shape, source)
    if rng.call(native.copy, out, strided(rng, values), True, True) and rng.sound:
        assert np.isfinite(out).all()
    rng.call(native.cast_rule, DTYPES.index(source), DTYPES.index(target), False)


def plans(rng):
    fields = [rng.field(5000) for _ in range(rng.choice((1, 1, 1, 2, 3, 14)))]
    if (plan := rng.call(native.Plan, *plan_arguments(fields))) is None:
        return
    is_sound, batch = rng.sound, tuple(rng.choices(range(4), k=rng.randrange(3)))
    row = rng.randrange(-1, batch[0]) if batch else -1
    values = [rng.values((*batch[row >= 0 :], *f.shape), f.dtype) for f in fields]
    targets = [fenced(rng, np.zeros((*batch, *f.shape), f.dtype)) for f in fields]
    value = tuple(map(rng.arriving, fields, values))
    done = rng.call(plan.write, value, targets, row, rng.random() < 0.5)
    if is_sound and rng.sound:
        assert done
        for target, expected in zip(targets, values, strict=True):
            assert_same(target[row, ...] if row >= 0 else target, expected)


def converted_nodes(rng):
    """A node's `as_dict` may return anything, or raise."""
    batch = tuple(rng.choices(range(4), k=rng.randrange(3)))
    values, target = rng.values(batch, "int64"), fenced(rng, np.zeros(batch, np.int64))
    result = rng.choice([{"x": values}, {"y": values}, {}, None, values, ValueError("refused")])

    def as_dict(value, shape):
        assert (value, shape) == ("raw", batch) or not rng.sound
        if isinstance(result, ValueError):
            # A new one: its traceback would close a circle through the plan, which gc cannot see.
            raise ValueError(*result.args)
        return result

    nodes = ((("x",), False, False, as_dict), None)
    plan = native.Plan(nodes, plan_arguments([Field((), "int64")])[1], np.ndarray, quick_array)
    with contextlib.suppress(ValueError):
        done = rng.call(plan.write, "raw", [target], -1, rng.random() < 0.5)
        if rng.sound and not isinstance(result, ValueError):
            assert done == (isinstance(result, dict) and "x" in result)
            assert_same(target, values if done else np.zeros(batch, np.int64))


def layouts(rng):
    """Plans are built from any numbers, and then get a value of just the shape that they ask."""
    shape, arriving = (tuple(rng.choices(range(4), k=rng.randrange(4))) for _ in range(2))
    order = tuple(rng.choices(range(-1, len(arriving) + 1), k=len(shape)))
    with contextlib.suppress(ValueError):
        leaf = (DTYPES.index("int64"), False, shape, ((arriving, order),))
        plan = native.Plan((None,), (leaf,), np.ndarray, quick_array)
        value, target = (fenced(rng, np.zeros(each, np.int64)) for each in (arriving, shape))
        assert rng.call(plan.write, value, [target], -1, False) or not rng.sound


class Stores:
    """Random calls on a store of random geometry, beside a dict of its steps by index."""

    def __init__(self, rng):
        self.rng, self.envs, self.capacity = rng, rng.randint(1, 3), rng.randint(1, 5)
        self.obs = [rng.field(rng.choice((99, 9000)), stacks=True) for _ in range(rng.randrange(3))]
        flag, reward = (
            Field((), "bool", lossy=True),
            Field((rng.randrange(3),), "float32", lossy=True),
        )
        self.fields = [*self.obs, *self.obs, flag, flag, reward, rng.field(99)]
        self.n_step, self.prioritized = rng.choice((1, 1, 2, 99)), rng.random() < 0.5
        self.pixels = [
            pixel_bytes(f) if f.shape and all(f.shape) and rng.random() < 0.5 else 0
            for f in self.obs
        ]
        self.store = store = rng.call(
            native.Store,
            plan=native.Plan(*plan_arguments(self.fields)),
            stacks=tuple((*stack_of(f), p) for f, p in zip(self.obs, self.pixels, strict=True)),
            reward_leaves=1,
            envs=self.envs,
            capacity=self.capacity,
            spare_slots=1 + max((stack_of(field)[1] for field in self.obs), default=1),
            drops_reset_rows=rng.random() < 0.3,
            prioritized=self.prioritized,
            threads=2,
            allocate=self.allocate,
        )
        if store is None or len(store.spans()) != 16 * (self.envs + 1):
            return
        self.is_sound, self.steps, self.last = rng.sound, {}, {}
        refusals = () if rng.sound else (ValueError,)  # its frames or rewards may be others
        store.allowance, store.random = rng.choice((0, 9999, 2**40, 2**40)), rng.getrandbits(64)
        if rng.random() < 0.9:
            rng.call(setattr, store, "max_mass", 1.0, keep=(0, 1))
        for lane in rng.sample(range(self.envs + 1), 2):
            rng.call(store.set_lane, lane, rng.choice((0, 2**31 - 2, 2**32 - 2)), False, True)
        calls = [self.add] * 4 + [self.extend, self.sample, self.gather, self.find, self.others]
        calls += [self.update, self.move]
        for _ in range(rng.randrange(30)):
            with contextlib.suppress(*refusals):
                rng.choice(calls)()
        with contextlib.suppress(*refusals):
            self.follow_any_links()

    def allocate(self, record, last_ring, overflow, size):
        if size > 1 << 26:
            raise MemoryError
        block = fenced_bytes(self.rng, -(-size // 64) * 64)
        self.records = block[last_ring - self.envs * (self.capacity + 2) * record :]
        self.segments = block[overflow:]
        return block, -1

    def row(self, lane):
        """Its obs mostly goes on from the last, and its stacks mostly move on by a frame."""
        rng, n = self.rng, len(self.obs)
        row = [rng.values(field.shape, field.dtype.name) for field in self.fields]
        if rng.random() < 0.7:  # which compresses
            row[: 2 * n] = (
                np.asarray(v * (rng.numpy.random(v.shape) < 0.02)) for v in row[: 2 * n]
            )
        for i, field in enumerate(self.obs):
            if lane in self.last and rng.random() < 0.8:
                row[i] = self.last[lane][n + i] * np.array(rng.random() < 0.9)
            if (depth := stack_of(field)[1]) > 1 and rng.random() < 0.8:
                axis = stack_of(field)[0]
                frames = [*np.split(row[i], depth, axis)[1:], np.split(row[n + i], depth, axis)[0]]
                row[n + i] = np.concatenate(frames, axis)
        row[2 * n : 2 * n + 2] = (np.array(rng.random() < 0.1) for _ in range(2))
        self.last[lane] = row
        return row

    def write(self, function, lanes, *arguments):
        rows, before = list(map(self.row, lanes)), self.counts()
        step = tuple(map(self.rng.arriving, self.fields, map(np.stack, zip(*rows, strict=True))))
        self.rng.call(function, step, *arguments)
        was_sound, after = self.rng.sound, self.counts()
        self.is_sound &= was_sound or before == after
        for lane, row in zip(lanes, rows, strict=True):
            if before[lane] < after[lane]:
                self.steps[before[lane] * (self.envs + 1) + lane] = row
                before[lane] += 1

    def counts(self):
        return np.frombuffer(self.rng.call(self.store.spans), np.int64)[1::2].tolist()

    def add(self):
        lanes = self.rng.sample(range(self.envs), self.rng.randint(1, self.envs))
        keeps = fenced(self.rng, self.rng.numpy.random(len(lanes)) < 0.8)
        masses = fenced(self.rng, self.rng.values(len(lanes), "float32"))
        marks = self.rng.choice((None, (keeps, masses)))
        self.write(self.store.add, lanes, None if lanes == [*range(self.envs)] else lanes, marks)

    def extend(self):
        lane, rows = self.rng.randint(0, self.envs), self.rng.randint(1, 7)
        firsts = fenced(self.rng, self.rng.values(rows, "bool"))
        self.write(self.store.extend, [lane] * rows, firsts, lane, 0)

    def reading(self):
        """Some windows of some columns. The second result has each target's (leaf, index, spec)."""
        rng, windows, targets = self.rng, [], []
        length = rng.choice((1, 1, 1, 2, 3))
        notes = {"first": "?", "discount": "f4", "weight": "f4", "mass": "f4", "mask": "?"}
        for _ in range(rng.randint(1, 3)):
            offsets = rng.choices((0, 0, 1, -1, 2, -3, 99, -(2**63)), k=rng.choice((1, 1, 2, 70)))
            index, is_return = len(targets), len(offsets) == 1
            columns = [("index", 0, (), "i8")]
            columns += [(kind, 0, (), dtype) for kind, dtype in notes.items()]
            columns += [("field", n, f.shape, f.dtype) for n, f in enumerate(self.fields)]
            columns[1:] = rng.sample(columns[1:], rng.randrange(len(columns)))
            described = tuple((kind, n, index + i) for i, (kind, n, *_) in enumerate(columns))
            windows.append((np.array(offsets, np.int64).tobytes(), is_return, described))
            for kind, n, shape, dtype in columns:
                is_plain = not is_return or self.n_step == 1
                is_plain |= n < len(self.obs) or n == len(self.fields) - 1
                leaf = n if kind == "field" and is_plain else None
                targets.append((leaf, index, ((len(offsets), *shape), dtype)))
        is_bound = length == 1 and rng.random() < 0.7
        fit = {"before": rng.choice((0, 0, 1)), "after": rng.choice((0, 0, 2))}
        fit["from_start"] = rng.random() < 0.2
        fit = {name: value * is_bound for name, value in fit.items()}
        fit |= {"in_episode": is_bound, "length": length}
        if reading := rng.call(native.Reading, self.store, tuple(windows), **fit):
            with contextlib.suppress(ValueError):  # a spoiled one may want other targets
                self.store.sample(self.arrays(targets, 2), reading, 2, self.n_step, 0.5, 0.0)
        return native.Reading(self.store, tuple(windows), **fit), targets

    def arrays(self, targets, rows):
        return [fenced(self.rng, np.zeros((rows, *s), dtype)) for *_, (s, dtype) in targets]

    def fill(self, function, targets, rows, *arguments, is_sound=True):
        done = self.rng.call(function, arrays := self.arrays(targets, rows), *arguments)
        if done and is_sound and self.is_sound and self.rng.sound:
            for (leaf, index, _), array in zip(targets, arrays, strict=True):
                steps = [self.steps[each] for each in arrays[index].ravel().tolist()]
                if leaf is not None:
                    assert array.tobytes() == np.stack([step[leaf] for step in steps]).tobytes()
            self.rng.calls["rows compared"] += rows

    def sample(self):
        (reading, targets), rows = self.reading(), self.rng.choice((1, 2, 5, 33))
        self.fill(self.store.sample, targets, rows, reading, rows, self.n_step, 0.5, 0.5)

    def gather(self):
        (reading, targets), rows = self.reading(), self.rng.choice((1, 2, 5, 33))
        self.rng.call(self.store.draw, reading, self.rng.choice((0, 6)), keep=(1,))
        if drawn := self.store.draw(reading, rows):
            arguments = reading, drawn[0], self.n_step, 0.5, 0.0, True, False
            self.fill(self.store.gather, targets, rows, *arguments)

    def indices(self):
        return fenced(self.rng, np.array(self.rng.choices(list(self.steps), k=3), np.int64))

    def find(self):
        rng = self.rng
        if self.steps:
            indices, (reading, targets) = self.indices(), self.reading()
            if picks := rng.call(self.store.find, reading, indices, rng.random() < 0.5):
                is_stored = rng.sound and self.store.find(reading, indices, False) is not None
                arguments = reading, picks, self.n_step, 0.5
                with contextlib.suppress(() if rng.sound else ValueError):  # for other indices
                    self.fill(self.store.gather, targets, 3, *arguments, is_sound=is_stored)
            before, after = (fenced(rng, np.zeros(3, np.int64)) for _ in range(2))
            if rng.call(self.store.extent, indices, before, after) and rng.sound:
                assert ((before >= 0) & (after >= 0) & (before + after < 3 * self.capacity)).all()
            if self.prioritized and self.is_sound:
                priorities = fenced(rng, 10 ** rng.numpy.uniform(-50, 38, 3))
                assert (
                    rng.call(self.store.prioritize, indices, priorities, 0.6, 0.0) or not rng.sound
                )

    def update(self):
        rng, leaf = self.rng, len(self.fields) - 1
        if self.steps:
            indices, mask = self.indices(), fenced(rng, rng.values(3, "bool"))
            field = self.fields[leaf]
            values = fenced(rng, rng.values((3, *field.shape), field.dtype.name))
            done = rng.call(self.store.update, indices, mask, ((leaf, values),))
            self.is_sound &= rng.sound or not done
            for index, value in zip(indices[mask], values[mask], strict=True) if done else ():
                self.steps[index] = [*self.steps[index][:leaf], value]

    def move(self):
        """The steps of one lane, through tables, to the end of another."""
        rng, n, room = self.rng, len(self.obs), self.rng.choice((1, 3, 20))
        columns = [(room, 8)] * 2 * n + [
            (room, f.dtype.itemsize * math.prod(f.shape)) for f in self.fields[2 * n :]
        ]
        columns += [(room, 1), (room, 4)]
        for field, pixel in zip(self.obs, self.pixels, strict=True):
            columns.append(
                (room * stack_of(field)[1] + 1, 16 if pixel else frame_spec(field).nbytes)
            )
        columns += [(rng.choice((700, 99_999)), 1)] * n
        places = np.array([(number, 0) for number in range(len(columns))])
        places[len(self.fields) + 1, 0] *= 1 if self.prioritized else -1
        places, base = fenced(rng, places), rng.choice((0, 77))
        tables = tuple((fenced(rng, np.zeros(shape, np.uint8)), base) for shape in columns)
        source, lane = (rng.randint(0, self.envs) for _ in range(2))
        oldest, count = np.frombuffer(self.store.spans(), np.int64).reshape(-1, 2)[source].tolist()
        run = fenced(rng, np.array([source, oldest, count - oldest, 0, 0]))
        rooms = tuple(
            (t[: -native.SLACK_BYTES] if i >= len(tables) - n else t, base)
            for i, (t, _) in enumerate(tables)
        )
        rng.call(self.store.export, places, rooms, run)
        is_sound, rows, before = rng.sound, int(run[3]), self.counts()
        if is_sound and self.is_sound and rng.random() < 0.3:
            is_sound, table = False, rng.choice(tables)[0]
            table[rng.numpy.random(table.shape) < 0.1] = rng.choice((0, 1, 255))
        result = rng.call(
            self.store.import_, places, tables, fenced(rng, np.array([lane, 0, rows, 1]))
        )
        is_sound &= rng.sound
        self.is_sound &= is_sound or before == self.counts()
        for row in range(self.counts()[lane] - before[lane]) if self.is_sound else ():
            step = self.steps[(oldest + row) * (self.envs + 1) + source]
            self.steps[(before[lane] + row) * (self.envs + 1) + lane] = step
        if self.is_sound and is_sound:
            assert result in (0, -1)  # which asks for memory

    def others(self):
        rng, store = self.rng, self.store
        rng.call(store.lane, rng.randint(0, self.envs))
        rng.call(store.lend, False)
        rng.call(store.enlist)
        rng.call(store.grown_bytes)
        rng.call(store.mass, self.reading()[0])
        if rng.random() < 0.3:
            rng.call(store.clear)
            assert len(store) == 0

    def follow_any_links(self):
        """As a reader may find them in the middle of an overwrite."""
        rng, (reading, targets) = self.rng, self.reading()
        if drawn := self.store.draw(reading, 5):
            links = np.array(rng.choices((0, 1, 2, 3, 4, 9, 40, 2**31, 2**32 - 1), k=61), np.uint32)
            garbage = self.segments if rng.random() < 0.3 else self.records
            garbage[:] = np.resize(links.view(np.uint8), len(garbage))
            rng.call(
                self.store.gather, self.arrays(targets, 5), reading, drawn[0], self.n_step, 0.5
            )


def frames(rng):
    """Any bytes decode to something, within their slack."""
    size, pixel, count = (
        rng.choice((1, 7, 511, 512, 513, 5000)),
        rng.randint(1, 8),
        rng.randrange(9999),
    )
    kinds = np.array(rng.choice(([0, 1, 255], [255], [0, 0, 0, 1, 128], range(256))), np.uint8)
    encoded = fenced(rng, rng.numpy.choice(kinds, count + native.SLACK_BYTES))
    ends = np.sort(rng.numpy.integers(0, count + 1, (5, 2)))
    ends[1:, 0] *= rng.random() < 0.5
    ends[-1, 1] = count
    out = fenced(rng, np.zeros((5, size), np.uint8))
    arguments = encoded, 3, size, pixel
    assert rng.call(native.decode_frames, out, fenced(rng, ends + 3), *arguments) or not rng.sound
    assert not native.decode_frames(out, ends + 4, *arguments)


def rollouts(rng):
    shape = steps, lanes = rng.randint(1, 5), rng.randint(1, 9)
    axes = rng.choice([(), (), (1,), (3,)])  # of a reward
    reward, value, final = (rng.values((*shape, *axes), "float32") for _ in range(3))
    ended, cut, mask = (rng.values(shape, "bool") for _ in range(3))
    last = rng.values((lanes, *axes), "float32")
    outputs = [fenced(rng, 0 * reward) for _ in range(2)]
    inputs = [fenced(rng, each) for each in (reward, value, final, ended, cut, mask, last)]
    rng.call(native.gae, outputs, inputs, 0.5, 0.25)
    ended, cut, mask = (flags.reshape(*shape, *[1] * len(axes)) for flags in (ended, cut, mask))
    later = 0
    for t in reversed(range(steps)) if rng.sound else ():
        following = np.where(cut[t], final[t], value[t + 1] if t + 1 < steps else last) * ~ended[t]
        later = mask[t] * (reward[t] + following / 2 - value[t] + later / 4 * ~(ended | cut)[t])
        assert (outputs[0][t] == later).all()
        assert (outputs[1][t] == later + value[t]).all()

    height, count = rng.randint(1, 9), rng.choice((1, 2, 7, 7, 7, 7, 7, 300))
    widths = rng.choices((*SIZES, 30_000), k=rng.randint(1, 3))
    columns = [fenced(rng, rng.values((height, width), "uint8")) for width in widths]
    targets = [fenced(rng, np.zeros((count, width), np.uint8)) for width in widths]
    rows = fenced(rng, rng.numpy.integers(0, height, count))
    rng.call(native.take_rows, targets, columns, rows, 2)
    for target, column in zip(targets, columns, strict=True) if rng.sound else ():
        assert target.tobytes() == column[rows].tobytes()


def system(rng):
    counter, value = fenced_bytes(rng, 8), rng.getrandbits(32)
    rng.call(native.post, counter, value)
    expected = value if rng.sound else native.load(counter)
    assert rng.call(native.load, counter) == expected or not rng.sound
    seen = rng.call(native.wait, counter, value, 0.0, rng.choice((0.0, -1.0)), keep=(2, 3))
    assert seen == expected or not rng.sound
    untouched = rng.call(native.untouched_bytes, fenced_bytes(rng, size := rng.randrange(4) << 16))
    assert untouched == size or not rng.sound
    assert rng.call(native.current_core) in os.sched_getaffinity(0) or not rng.sound

    shelves = tuple([[at] for at in range(rng.randrange(4))] for _ in range(3))
    held = [shelf[:1] for shelf in shelves]
    restock = rng.choice(((), (str,)))
    free = [[1] if shelf[1:] else str(i) if restock else None for i, shelf in enumerate(shelves)]
    assert rng.call(native.take_unused, shelves, *restock) == free or not rng.sound, held

    for function, argument in (native.memory_file, "a"), (native.process_handle, os.getpid()):
        try:
            fd = rng.call(function, argument)
        except OSError:  # no such process, or too long a name
            assert not rng.sound
            continue
        if fd is not None:
            assert not os.get_inheritable(fd)
            os.close(fd)

    assert rng.call(native.swap_handler, max, signal.SIGUSR1, 99) == 99 or not rng.sound

    def watch(reader):
        rng.call(native.shield_from, signal.SIGUSR1, 1)
        with pytest.raises(TypeError):
            native.exit_when_ready(None)
        native.exit_when_ready(reader)
        signal.pause()

    if rng.random() < 0.02:
        reader, writer = os.pipe()
        os.close(writer)
        assert in_fork(watch, reader) == 1
        os.close(reader)
        rng.calls.update(["exit_when_ready", "shield_from"])


def tracers(rng):
    array = fenced(rng, np.zeros(2))
    operands = (None, 0, 1, "a", "shape", list, dict, (tuple, str), len, lambda *_, **__: array)

    def step(depth):
        kind = rng.choice(list(Kind))
        count = 2 if kind == Kind.IF else rng.randrange(3) if depth < 4 else 0
        position = rng.randrange(-1, count if kind == Kind.AXES else 3)
        return int(kind), rng.choice(operands), position, tuple(map(step, [depth + 1] * count))

    def value(depth):
        if depth > 2 or rng.random() < 0.3:
            return rng.choice((0, 2**70, "a", None, array, range(200), (1, 2)))
        items = [value(depth + 1) for _ in range(rng.randrange(4))]
        return rng.choice((items, tuple(items), dict(zip(("a", 0, 1), items, strict=False))))

    if tracer := rng.call(native.Tracer, step(0)):
        call = (value(1), value(1)), {"a": value(1)}, value(0)
        named = [part for _ in range(rng.choice((0, 1, 32))) for part in (rng.choice(operands), 2)]
        place = (known := {}, *named) if named else (known := {})
        if (trace := rng.call(tracer.trace, place, *call)) and rng.sound:
            known[trace[0]] = "found"
        for _ in range(2):
            found = rng.call(tracer.find, place, *call)
            assert not rng.sound or (found[0] if type(found) is tuple else found) in (None, "found")
        through_a_caller(rng, tracer, *call[:2])


class Trusting(native.Caller):
    """Passes every call that the C core asks about."""

    def check_arguments(self, args, kwargs):
        return {}

    def check_result(self, passed, args, kwargs, result):
        return result

    def memos(self, passed, args, kwargs):
        return {}, {}, {}, {}

    def with_memos(self, passed, memos):
        return passed


def through_a_caller(rng, tracer, args, kwargs):
    """The function may ask for its axes, keep their placeholder, or disturb jaxtyping's stack."""
    storage, kept, result = SimpleNamespace(), [], object()

    def function(*_, **__):
        stack = storage.memo_stack
        kept.append(stack[-1])
        rng.choice((stack.copy, stack.clear, lambda: stack.append(()), lambda: [*stack[-1]]))()
        return result

    with pytest.raises(ValueError, match="expected a storage"):
        rng.call(native.Caller).call(function, args, kwargs)
    caller = Trusting()
    caller.known, caller.storage = {}, storage
    caller.arguments_tracer = caller.result_tracer = tracer
    returned = rng.call(caller.call, function, args, kwargs)
    assert not rng.sound or (returned is result and storage.memo_stack == [])
    for placeholder in kept:
        with pytest.raises(ValueError, match="the call has ended"):
            iter(placeholder)


FUZZERS = {
    each.__name__: each
    for each in (copies, plans, converted_nodes, layouts, Stores, frames, rollouts, system, tracers)
}


def fuzz(name, seed, rounds):
    calls = Counter()
    for number in range(rounds):
        try:
            FUZZERS[name](rng := Fuzzer(f"{seed} {number}"))
        except BaseException as error:
            error.add_note(f"In round {number} of {name}, with seed {seed}.")
            raise
        calls += rng.calls
    gc.collect()
    assert not MAPPINGS, "an array was never let go"
    return calls


def fuzz_all(seed, rounds):
    calls = Counter()
    for name in FUZZERS:
        calls += fuzz(name, seed, rounds // 4 if name == "Stores" else rounds)
    return calls


def entry_points():
    for name, value in vars(native).items():
        if callable(value) and not name.startswith("_"):
            yield name
            members = vars(value).items() if isinstance(value, type) else ()
            yield from (f"{name}.{m}" for m, each in members if callable(each) and m[0] != "_")


def test_no_call_leaves_its_arrays(campaign):
    calls = campaign.run(fuzz_all, campaign.seed, campaign.size(600, 12_000))
    assert {*entry_points(), "rows compared"} <= calls.keys()
    campaign.counts["calls of the C core"] += sum(calls[name] for name in entry_points())
    campaign.counts["... with a spoiled argument"] += calls["spoiled"]


CONTROLS = {
    "expected two separate numeric arrays of one shape": "copies",
    "no such row": "plans",
    "a layout reads outside the arriving item": "layouts",
    "no such lane": "Stores",
    "the picks are not those of this batch": "Stores",
    "the targets do not hold one batch": "Stores",
    "no clamp": "Stores",
    "no clamp of handles": "Stores",
    "a column does not fit its table": "Stores",
    "expected room for each frame": "frames",
    "the arrays do not hold one rollout": "rollouts",
    "a row lies outside its column": "rollouts",
    "a counter takes 8 aligned bytes": "system",
}


def fuzz_without_each_check():
    import resource

    def fuzz_without(check):
        os.environ[mutants.SWITCH] = check
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # in place of a sanitizer's report
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for seed in range(2000):
            with contextlib.suppress(Exception):  # the check may have left one set
                FUZZERS[CONTROLS[check]](Fuzzer(seed))

    for check in CONTROLS:
        # malloc aborts if the overrun reaches its records before a forbidden page.
        assert -in_fork(fuzz_without, check) in (signal.SIGSEGV, signal.SIGABRT), check


def test_without_each_bounds_check_the_fuzzer_crashes(campaign, mutant):
    mutants.run(mutant, f"{__name__}.fuzz_without_each_check()")
