"""The C core against plain NumPy and Python arithmetic. nox runs these once for each kernel."""

import itertools
import math
import os
import platform
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from obsbuf import ArrayDict, DTypeError, Field, ReplayBuffer
from obsbuf._core import native
from obsbuf._steps.reads import TRANSITIONS
from tests.support import DTYPES, assert_same, linux_only, random_values, run_script

pytestmark = pytest.mark.core

EDGES = [0, 1, 2, 3, 2049, 65504, 65519, 65520, 2**53 + 2**29 + 1]
EDGES += [2**bits + d for bits in (7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64) for d in (-1, 0, 1)]
FRACTIONS = [0.4, 0.5, 0.7, 1.5, 2.5, 254.5, 255.4, 255.5, 65519.99, 1 + 2**-11 + 2**-30, 1e300]
FRACTIONS += [2**-25, 2**-25 + 2**-70, 6e-5, 1e-45, 1e-310, math.inf, math.nan, 0.0]
FRACTIONS += [float.fromhex("0x1.fffffefffffffp127"), float.fromhex("0x1.ffffffp127")]


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype.startswith("float"):
        with np.errstate(over="ignore"):
            return np.array([s * float(v) for v in EDGES + FRACTIONS for s in (1, -1)]).astype(
                dtype
            )
    span = np.iinfo(dtype)
    return np.array([s * v for v in EDGES for s in (1, -1) if span.min <= s * v <= span.max], dtype)


def model_cast(value, dtype, lossy):
    """The documented rules for one NumPy scalar. None if it is refused."""
    source, target, number = value.dtype, np.dtype(dtype), value.item()
    rounds = source.kind == "f" and (target.kind != "f" or target.itemsize < source.itemsize)
    if rounds and not lossy and dtype in ("uint8", "float16"):
        return None
    if target.kind == "f":
        with np.errstate(over="ignore", invalid="ignore"):
            result = value.astype(target)
        overflows = math.isinf(result) and not math.isinf(number)
        inexact = source.kind != "f" and result.item() != number and not lossy
        return None if overflows or inexact else result
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(target).min, np.iinfo(target).max)
    fits = math.isfinite(number) and low <= round(number) <= high
    fits = fits and (lossy or round(number) == number)
    return target.type(round(number)) if fits else None


@pytest.mark.parametrize("lossy", [False, True])
@pytest.mark.parametrize("source", DTYPES)
def test_every_cast_follows_the_rules(source, lossy):
    rng = np.random.default_rng(0)
    values = np.concatenate([edge_values(source), random_values(rng, (100,), source)])
    for target in DTYPES:
        results = [model_cast(value, target, lossy) for value in values]
        fits = np.array([result is not None for result in results])
        if fits.any():
            good = np.resize(values[fits], 700)  # several blocks and a tail
            expected = np.resize(np.array([r for r in results if r is not None], target), 700)
            field = Field("700", target, lossy=lossy)
            assert_same(field.conform(good), expected)
            assert_same(field.conform(good.astype(good.dtype.newbyteorder())), expected)
        for bad in values[~fits]:
            row = np.zeros(301, source)
            row[rng.integers(301)] = bad
            assert not native.copy(np.empty(301, target), row, lossy), (bad, target)


@pytest.mark.parametrize("target", DTYPES[-3:])
@pytest.mark.parametrize("source", DTYPES[-3:])
def test_finite_refuses_just_nan_infinity_and_overflow_at_every_place(source, target):
    edges = edge_values(source)
    results = [model_cast(value, target, lossy=True) for value in edges]
    fits = np.array([result is not None and bool(np.isfinite(result)) for result in results])
    for size in (*range(1, 20), 63, 256, 257, 700):
        good, out = np.resize(np.roll(edges[fits], size), size), np.empty(size, target)
        assert native.copy(out, good, True, True)
        assert out.tobytes() == good.astype(target).tobytes()
        for place, bad in zip(range(size), itertools.cycle(edges[~fits])):
            row = good.copy()
            row[place] = bad
            for view in (row, row[::-1], row.astype(row.dtype.newbyteorder())):
                assert not native.copy(out, view, True, True), (size, place, bad)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("history", [None, "C"])
@pytest.mark.parametrize("dtype", DTYPES[-3:])
def test_a_buffer_stores_no_nan_by_any_path_of_the_core(dtype, history, compress):
    field = Field("C=3 H=8 W=17", dtype, finite=True, history=history)
    buffer = ReplayBuffer(9, obs=field, action=field, compress=compress, device=None)
    good, no = np.ones((1, 3, 8, 17), dtype), [False]
    step = {"obs": good, "action": good, "next_obs": good}
    buffer.add(**step, reward=[0], terminated=no, truncated=no)
    bad = good.copy()
    bad[0, 2, 7, 16] = np.nan
    forms = bad, np.ascontiguousarray(bad.transpose(0, 2, 3, 1)), bad.astype("float16")
    for name, form, keep in itertools.product(step, forms, (None, no)):
        with pytest.raises(DTypeError, match=rf"^{name}: .* finite .* nan at \[0, 2, 7, 16\]"):
            buffer.add(**step | {name: form}, reward=[0], terminated=no, truncated=no, keep=keep)
    buffer.add(**step, reward=[0], terminated=no, truncated=no)
    batch = buffer.sample(16)
    assert len(buffer) == 2
    assert all((getattr(batch, name) == 1).all() for name in step)


def test_every_float16_widens_and_narrows_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    for wide in ("float32", "float64"):
        with np.errstate(invalid="ignore"):
            widened = halves.astype(wide)
        assert_same(Field("65536", wide).conform(halves), widened)
        finite = np.sort(widened[np.isfinite(widened)])
        ties = (finite[1:] + finite[:-1]) / 2
        values = np.concatenate([finite, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9)])
        found = Field(values.shape, "float16", lossy=True).conform(values)
        assert found.tobytes() == values.astype(np.float16).tobytes()


@pytest.mark.parametrize("dtype", ["uint8", "float16", "int32", "float64"])
@pytest.mark.parametrize("channels", range(1, 19))
def test_images_transpose_both_ways(channels, dtype):
    rng = np.random.default_rng(channels)
    for height, width in [(1, 31), (4, 8), (3, 11), (8, 32), (37, 53)]:
        last = random_values(rng, (2, height, width, channels), dtype)
        first = np.ascontiguousarray(last.transpose(0, 3, 1, 2))
        to_first = Field(f"C={channels} H={height} W={width}", dtype, source="H W C")
        to_last = Field(f"H={height} W={width} C={channels}", dtype, source="C H W")
        assert to_first.conform(last, batch=2).tobytes() == first.tobytes()
        assert to_last.conform(first, batch=2).tobytes() == last.tobytes()


def test_dropped_channels_are_neither_checked_nor_read_past_the_end():
    rgba = np.random.default_rng(0).integers(0, 256, (16, 64, 4))
    rgba[..., 3] = 1000
    field = Field("C=3 H=16 W=64", "uint8", source="H W C=4")
    assert_same(field.conform(rgba), rgba[..., :3].transpose(2, 0, 1).astype("uint8"))
    argb = rgba.astype("uint8")[..., 1:]  # a whole pixel read from its last one overruns, for ASan
    assert_same(field.stored.conform(argb), argb.transpose(2, 0, 1))


@st.composite
def strided(draw, dtype, shape):
    """An array of small values, with its axes permuted, reversed and stepped in memory."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, -1, 2, -3])) for _ in shape]
    dtype = np.dtype(dtype).newbyteorder(draw(st.sampled_from("==S")))
    full = [shape[axis] * abs(steps[axis]) for axis in order]
    offset = draw(st.integers(0, 1))  # misaligns it
    base = np.empty(math.prod(full) * dtype.itemsize + offset, np.uint8)[offset:].view(dtype)
    base[:] = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 100, base.size)
    array = base.reshape(full).transpose(np.argsort(order).astype(int))
    array = array[(*(slice(None, None, step) for step in steps), ...)]
    if shape and shape[0] and draw(st.integers(0, 9)) == 0:
        array = np.broadcast_to(array[:1], shape)
    array.flags.writeable = False
    return array


shapes = st.lists(st.sampled_from([0, 1, 2, 3, 3, 4, 6, 33, 70]), max_size=4).filter(
    lambda shape: math.prod(shape) < 20_000
)


@settings(max_examples=600)
@given(st.data(), shapes, st.sampled_from(DTYPES), st.sampled_from(DTYPES[1:]), st.integers(0, 2))
def test_any_strides_and_byte_order_give_numpys_values(data, shape, source, target, batch_axes):
    target = data.draw(st.sampled_from([source, target]))
    value = data.draw(strided(source, shape))
    field = Field(shape[batch_axes:], target, lossy=True)
    batch = tuple(shape[:batch_axes])
    assert_same(field.conform(value, batch=batch), value.astype(target))
    block = ArrayDict.zeros({"x": field}, batch)
    block[...] = {"x": value}
    assert_same(block["x"], value.astype(target))


@settings(max_examples=300)
@given(st.data(), shapes.filter(all), st.sampled_from(["uint8", "int16", "float32"]))
def test_an_obs_that_differs_in_any_one_element_is_not_shared(data, shape, dtype):
    source = data.draw(st.sampled_from([dtype, "uint8"]))
    obs = data.draw(strided(source, (1, *shape)))
    previous = obs.astype(dtype, order="C")
    differs = data.draw(st.booleans())
    previous.flat[data.draw(st.integers(0, obs.size - 1))] += differs
    buffer = ReplayBuffer(1, obs=Field(shape, dtype), action=Field((), "int8"), device=None)
    buffer.add(obs, [0], [0], previous, [False], [False])
    size = buffer.nbytes
    buffer.add(obs, [0], [0], obs, [False], [False])
    assert_same(buffer.sample(1).obs, obs.astype(dtype))
    assert (buffer.nbytes > size) == differs


@pytest.mark.parametrize("channels", [2, 3, 4, 5, 6, 8, 12])
def test_a_transposed_obs_is_compared_in_every_byte(channels):
    image = random_values(np.random.default_rng(0), (1, 7, 11, channels), "uint8")
    field = Field(f"C={channels} H=7 W=11", "uint8")
    buffer = ReplayBuffer(1, obs=field, action=Field((), "int8"), device=None)
    for place in range(image.size):
        changed = image.copy()
        changed.flat[place] ^= 1
        buffer.add(changed, [0], [1], image, [True], [False])
        assert_same(buffer.sample(1).obs, changed.transpose(0, 3, 1, 2))


def test_returns_have_the_same_bits_on_a_cpu_that_can_fuse_a_multiply_and_an_add():
    rewards, gamma = np.random.default_rng(0).normal(size=102), 0.99
    fields = {"obs": Field((), "int8"), "action": Field((), "int8"), "reward": Field((), "float64")}
    buffer = ReplayBuffer(102, **fields, n_step=3, gamma=gamma, device=None, seed=0)
    for step, reward in enumerate(rewards):
        buffer.add([step], [0], [reward], [step + 1], [False], [False])
    batch, later = buffer.sample(300), np.append(rewards, [0, 0])
    expected = rewards + gamma * later[1:-1] + gamma * gamma * later[2:]
    assert_same(batch.reward, expected[batch.obs])


def test_the_error_names_the_first_value_that_does_not_fit():
    values = np.zeros((50, 40, 3), np.int64)
    values[49, 39, 2] = 300
    with pytest.raises(DTypeError, match=r"expected uint8 \(0..255\), found 300 \(int64\)"):
        Field("C=3 H=50 W=40", "uint8").conform(values)


def test_native_entry_points_refuse_what_would_leave_their_buffers():
    def plan(shape=(2,), layout=((2,), (0,)), dtype=1, nodes=(None,)):
        return native.Plan(nodes, ((dtype, False, shape, (layout,)),), np.ndarray, lambda _: None)

    for bad in [
        {"layout": ((1,), (0,))},
        {"layout": ((2,), (1,))},
        {"layout": ((2,), (-1,))},
        {"layout": ((2,), ())},
        {"shape": (1 << 62, 8)},
        {"shape": (-2,)},
        {"dtype": 12},
        {"nodes": (None, None)},
        {"nodes": ((("a", "b"), False, False), None)},
    ]:
        with pytest.raises(ValueError, match=r"bad|layout|tree"):
            plan(**bad)

    value = np.ones(2, np.uint8)
    for target in [np.zeros(1, "uint8"), np.zeros(2, "int8"), np.zeros(4, "uint8")[::2]]:
        assert not plan().write(value, [target], -1, False)
        assert not target.any()
    with pytest.raises(ValueError, match="no such row"):
        plan().write(value, [np.zeros((3, 2), "uint8")], 3, False)
    for target in [np.zeros(3, "uint8"), value]:
        with pytest.raises(ValueError, match="separate numeric arrays of one shape"):
            native.copy(target, value, False)
    with pytest.raises(ValueError, match="8 aligned bytes"):
        native.post(bytearray(4), 1)

    storage = ReplayBuffer(4, obs=Field("3", "uint8"), action=Field((), "int8"))._storage
    read = storage.plan(TRANSITIONS)
    for short in range(len(specs := list(read.specs(5).values()))):
        targets = [np.empty(*spec)[i == short :] for i, spec in enumerate(specs)]
        with pytest.raises(ValueError, match="do not hold one batch"):
            storage.sample_into(targets, read, 5)


@linux_only
def test_the_kernel_is_the_forced_one_or_the_best_that_the_cpu_has():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    best = "avx2" if platform.machine() == "x86_64" and {"avx2", "f16c"} <= flags else "portable"
    assert (os.environ.get("OBSBUF_KERNEL") or best) == native.KERNEL


def test_forcing_an_unknown_kernel_fails_at_import(tmp_path):
    _, error = run_script(tmp_path, "import obsbuf", env={"OBSBUF_KERNEL": "sse9"}, status=1)
    assert "OBSBUF_KERNEL=sse9 cannot run here" in error


def test_any_permutation_can_be_named_as_the_source():
    sizes = {"A": 2, "B": 3, "D": 40, "E": 5}
    expected = random_values(np.random.default_rng(0), tuple(sizes.values()), "int16")
    for order in itertools.permutations(range(4)):
        field = Field("A=2 B=3 D=40 E=5", "int32", source=" ".join("ABDE"[i] for i in order))
        value = np.ascontiguousarray(expected.transpose(order))
        assert_same(field.conform(value), expected.astype("int32"))
        assert_same(field.conform([value], batch=1), expected[None].astype("int32"))
