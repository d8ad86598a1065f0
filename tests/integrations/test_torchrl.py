import collections
import contextlib
import copy
import functools
import io
import itertools
import multiprocessing
import pickle
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import obsbuf
from obsbuf import ArrayDict, Field, Schema

# Unless the start method is settled, importing TorchRL makes it "spawn" for every other test too.
multiprocessing.get_start_method()
data = pytest.importorskip("torchrl.data")

from tensordict import TensorClass, TensorDict, lazy_stack  # noqa: E402
from tensordict.nn import TensorDictModule, TensorDictSequential  # noqa: E402

from obsbuf.integrations.torchrl import Storage, from_tensordict, to_tensordict  # noqa: E402


def steps(start, count, envs=()):
    """Every value follows from its step's number. An episode has five steps."""
    t = torch.arange(start, start + count).expand(*envs, count)
    t = t + 1000 * torch.arange(envs[0])[:, None] if envs else t
    agents = TensorDict({"pose": t[..., None, None] + torch.ones(3, 2)}, (*t.shape, 3))
    ended = (t % 5 == 4)[..., None]
    after = {"reward": t[..., None] / 2, "done": ended, "terminated": ended, "truncated": ended}
    values = {"t": t.clone(), "episode": t // 5, "agents": agents, "next": after}
    return TensorDict(values, t.shape, names=[*[None] * len(envs), "time"])


def assert_same(ours, theirs):
    if isinstance(theirs, torch.Tensor):
        return torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert type(ours) is type(theirs)
    if isinstance(theirs, dict | tuple | list):
        keys = theirs if isinstance(theirs, dict) else range(len(theirs))
        assert len(ours) == len(theirs)
        return [assert_same(ours[key], theirs[key]) for key in keys]
    if isinstance(theirs, TensorClass):
        return assert_same(
            ours.to_tensordict(retain_none=False), theirs.to_tensordict(retain_none=False)
        )
    assert (ours.batch_size, ours.device) == (theirs.batch_size, theirs.device)
    assert (ours.names, ours.is_locked) == (theirs.names, theirs.is_locked)
    assert set(ours.keys()) == set(theirs.keys())
    for key, part in theirs.items():
        assert_same(ours[key], part)


def filled(kind=Storage, size=12, count=8, **options):
    buffer = data.TensorDictReplayBuffer(storage=kind(size), **options)
    buffer.extend(steps(0, count))
    return buffer


class PlainTree:
    """The calls that TorchRL makes on its compiled segment trees."""

    def __init__(self, reduce, empty, size):
        self.reduce, self.values = reduce, torch.full((size,), empty)

    def __getitem__(self, index):
        found = self.values[index].clone()
        return found if torch.is_tensor(index) else found.numpy()

    def __setitem__(self, index, value):
        self.values[index] = torch.as_tensor(value, dtype=torch.float32)

    def query(self, start, stop):
        return self.reduce(self.values[start:stop]).item()

    def scan_lower_bound(self, mass):
        return np.searchsorted(self.values.cumsum(0).numpy(), mass)


@pytest.fixture
def _trees(monkeypatch):
    """TorchRL's extension loads only with the torch that it was built for."""
    module = sys.modules["torchrl.data.replay_buffers.samplers.prioritized"]
    if module.SumSegmentTreeFp32 is None:
        for name, rule in {"Sum": (torch.sum, 0.0), "Min": (torch.min, torch.inf)}.items():
            for bits in (32, 64):
                tree = functools.partial(PlainTree, *rule)
                monkeypatch.setattr(module, f"{name}SegmentTreeFp{bits}", tree)


SAMPLERS = {
    "uniform": lambda: data.RandomSampler(),
    "epochs": lambda: data.SamplerWithoutReplacement(),
    "prioritized": lambda: data.PrioritizedSampler(24, 0.6, 0.4),
    "slices": lambda: data.SliceSampler(slice_len=2, traj_key="episode"),
    "slices by ends": lambda: data.SliceSampler(slice_len=2, end_key=("next", "done")),
    "prioritized slices": lambda: data.PrioritizedSliceSampler(
        24, 0.6, 0.4, slice_len=2, traj_key="episode"
    ),
}


@pytest.mark.parametrize("envs", [(), (2,)])
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.usefixtures("_trees")
def test_samples_are_those_of_torchrls_own_storage(sampler, envs):
    def run(kind):
        torch.manual_seed(0)
        np.random.seed(0)
        storage = kind(24, ndim=1 + len(envs))
        buffer = data.TensorDictReplayBuffer(storage=storage, sampler=SAMPLERS[sampler]())
        for start in range(0, 49, 7):
            buffer.extend(steps(start, 7, envs))
            yield from (buffer.sample(6), buffer[:].clone(), buffer[[-1, 0]])

    for ours, theirs in zip(list(run(Storage)), list(run(data.LazyTensorStorage)), strict=True):
        assert_same(ours, theirs)


@pytest.mark.usefixtures("_trees")
def test_updated_priorities_steer_the_samples_as_on_torchrls_own_storage():
    def run(kind):
        np.random.seed(0)
        buffer = data.TensorDictPrioritizedReplayBuffer(alpha=1, beta=0.4, storage=kind(12))
        buffer.extend(steps(0, 8))
        buffer.extend(steps(8, 8))
        batch = buffer.sample(200)
        buffer.update_tensordict_priority(batch.set("td_error", 1 + 999.0 * (batch["t"] == 13)))
        return buffer.sample(200)

    ours = run(Storage)
    assert_same(ours, run(data.LazyTensorStorage))
    assert (ours["t"] == 13).sum() > 190


def test_every_way_to_write_agrees_with_torchrl():
    def run(kind):
        buffer = data.ReplayBuffer(storage=kind(6))
        buffer.add(steps(0, 1)[0])
        buffer.extend(list(steps(1, 2)))
        buffer.extend(lazy_stack(list(steps(3, 2))))
        yield buffer[1].clone()
        buffer[1] = steps(10, 1)[0]
        buffer[2:4] = steps(20, 2)
        buffer[torch.tensor([4, 0])] = steps(30, 2)
        yield buffer[:].clone()
        buffer.extend(steps(40, 4))
        buffer.set_at_("t", torch.tensor(-1), 3)
        yield buffer[torch.arange(6).view(2, 3)]
        buffer.empty()
        buffer.extend(steps(0, 6).reshape(2, 3)[0])
        yield buffer[:]

    for ours, theirs in zip(run(Storage), run(data.LazyTensorStorage), strict=True):
        assert_same(ours, theirs)


def test_whole_trajectories_are_items():
    ours, theirs = (data.ReplayBuffer(storage=k(4)) for k in (Storage, data.LazyTensorStorage))
    for buffer in (ours, theirs):
        buffer.extend(steps(0, 5, (3,)))
    assert_same(ours[torch.tensor([2, 0])], theirs[torch.tensor([2, 0])])


class Pose(TensorClass):
    place: torch.Tensor
    rest: TensorDict
    absent: torch.Tensor | None = None


Pair = collections.namedtuple("Pair", "left right")
KINDS = {
    "tensor": lambda t: t,
    "pytree": lambda t: {
        "a": (t, [t[..., None] * 2]),
        3: Pair(t, collections.OrderedDict(z=t > 2)),
    },
    "tensorclass": lambda t: Pose(t, TensorDict({"a": t * 2}, t.shape), batch_size=t.shape),
}


@pytest.mark.parametrize("kind", KINDS)
def test_tensors_pytrees_and_tensorclasses_come_back_as_from_torchrl(kind):
    def run(storage):
        torch.manual_seed(0)
        buffer, make = data.ReplayBuffer(storage=storage(5)), KINDS[kind]
        buffer.add(make(torch.tensor(0)))
        buffer.extend([make(torch.tensor(t)) for t in (1, 2)])
        buffer.extend(make(torch.arange(3, 7)))
        buffer[2] = make(torch.tensor(9))
        buffer = copy.deepcopy(buffer)
        return buffer.sample(4), buffer[1], buffer[:], buffer[1:3]

    assert_same(run(Storage), run(data.LazyTensorStorage))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_item_is_checked_and_widens(kind):
    buffer, make = data.ReplayBuffer(storage=Storage(4)), KINDS[kind]
    buffer.extend(make(torch.tensor([1, 2])))
    with pytest.raises(obsbuf.ShapeError):
        buffer.extend(make(torch.tensor([[3], [4]])))
    buffer.extend(make(torch.tensor([0.75])))
    assert_same(buffer[torch.arange(3)], data.ReplayBuffer(storage=_holding(make))[:])


def _holding(make):
    storage = data.LazyTensorStorage(3)
    storage.set(torch.arange(3), make(torch.tensor([1, 2, 0.75])))
    return storage


def test_a_bare_tensor_may_be_declared_and_its_checkpoint_loads():
    field, pixels = Field("C=3 H=4 W=5", "uint8"), torch.randint(255, (2, 4, 5, 3))
    buffer, other = data.ReplayBuffer(storage=Storage(4, schema=field)), Storage(4)
    buffer.extend(pixels)
    other.load_state_dict(buffer.storage.state_dict())
    assert_same(other[:], pixels.permute(0, 3, 1, 2).byte())


def test_text_is_kept_beside_the_tensors_and_may_not_go_missing():
    buffer = data.TensorDictReplayBuffer(storage=Storage(3))
    for t, text in enumerate(("lift", "push", "pull", "drop")):
        buffer.add(TensorDict({"t": t / 2 if t else 0, "task": {"text": text}}))
    with pytest.raises(obsbuf.StructureError, match="task/text"):
        buffer.add(TensorDict({"t": 9, "task": {}}))
    batch = buffer[torch.tensor([0, 2, 1])]
    assert batch["t"].tolist() == [1.5, 1, 0.5]
    assert list(batch["task", "text"]) == ["drop", "pull", "push"]


@pytest.mark.parametrize("envs", [(), (2,)])
@pytest.mark.parametrize("options", [{}, {"consolidated": True}], ids=str)
def test_a_key_widens_for_a_later_value_and_loses_nothing(envs, options):
    buffer = data.ReplayBuffer(storage=Storage(24, ndim=1 + len(envs), **options))
    first, later = steps(0, 4, envs), steps(4, 3, envs)
    later["t"], later["next", "done"] = later["t"] + 0.75, later["next", "done"] + 2
    buffer.extend(first)
    with pytest.raises(obsbuf.ContractError):
        buffer.extend(later.exclude("episode"))
    assert buffer["t"].dtype == torch.int64
    buffer.extend(later)
    for key in ("t", ("next", "done")):
        assert_same(buffer[key], torch.cat([first[key], later[key]], len(envs)))
    assert buffer.sample(2)["agents"].batch_size == (2, 3)
    assert buffer.storage._storage.is_consolidated() == bool(options)


@pytest.mark.parametrize(
    ("storage", "options"),
    [({"schema": {"t": Field((), "int64")}}, {}), ({}, {"shared": True})],
    ids=["declared", "shared"],
)
def test_a_key_that_is_declared_or_shared_does_not_widen(storage, options):
    buffer, later = filled(functools.partial(Storage, **storage), **options), steps(8, 1)
    with pytest.raises(obsbuf.DTypeError, match="t: expected int64"):
        buffer.extend(later.set("t", later["t"] + 0.75))
    assert buffer["t"].tolist() == list(range(8))


@pytest.mark.parametrize("count", [8, 12])
def test_the_whole_buffer_can_be_computed_onto_and_no_assignment_is_lost(count):
    buffer = filled(count=count)
    everything = buffer[:]
    everything["advantage"] = everything["next", "reward"] = everything["t"] * 2
    assert_same(buffer[:], filled(count=count)[:])
    for key in ("t", "advantage", ("next", "reward")):
        with pytest.raises(TypeError, match=r"buffer\.set_\("):
            buffer[key] = everything["advantage"]
    buffer.set_("t", everything["advantage"])
    assert buffer[torch.arange(count)]["t"].tolist() == list(range(0, 2 * count, 2))


@pytest.mark.parametrize(("envs", "count"), [((), 4), ((), 6), ((2,), 3)])
def test_a_write_that_replaces_every_stored_row_may_add_keys(envs, count):
    def run(kind):
        buffer = data.TensorDictReplayBuffer(storage=kind(6, ndim=1 + len(envs)))
        buffer.extend(steps(0, count, envs))
        everything = buffer[:].clone()
        everything["target"] = everything["agents", "gain"] = everything["agents", "pose"] / 2
        buffer.write_all(everything)
        yield buffer[:].clone()
        buffer.empty()
        buffer.extend(everything.set("late", everything["t"] * 2))
        yield buffer[:], buffer[torch.tensor([1, 0])]

    assert_same(list(run(Storage)), list(run(data.LazyTensorStorage)))


def test_a_write_that_adds_a_key_may_not_drop_or_spoil_another():
    buffer = filled()
    everything = buffer[:].set("target", torch.ones(8))
    for rows in (everything.exclude("t"), everything.copy().set("t", torch.ones(8, 2))):
        with pytest.raises(obsbuf.ContractError):
            buffer.write_all(rows)
    assert_same(buffer[:], filled()[:])


def _unlike_agents(t):
    """They differ in a shape and in a key."""
    one = TensorDict({"pose": t[..., None] + torch.ones(2)}, t.shape)
    other = TensorDict({"pose": t[..., None] + torch.ones(3), "grip": t * 2}, t.shape)
    return lazy_stack([one, other], t.ndim)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_lazy_stack_of_unlike_agents_keeps_every_key(is_nested):
    def make(t):
        agents = _unlike_agents(torch.tensor(t))
        return TensorDict({"agents": agents}, agents.shape[:-1]) if is_nested else agents

    buffer = data.ReplayBuffer(storage=Storage(6))
    buffer.extend(make([0, 1]))
    buffer.add(make(2))
    buffer.extend(lazy_stack([make(3), make(4.25)]))
    buffer = copy.deepcopy(buffer)
    for found in (buffer[:], buffer[torch.arange(5)]):
        agents = (found["agents"] if is_nested else found).unbind(1)
        expected = _unlike_agents(torch.tensor([0, 1, 2, 3, 4.25])).to("cpu").unbind(1)
        assert_same(agents, expected)


@pytest.mark.parametrize("join", [list, lazy_stack])
def test_rows_with_other_keys_are_refused_and_none_is_dropped(join):
    buffer, rows = data.ReplayBuffer(storage=Storage(4)), list(steps(0, 2))
    with pytest.raises(obsbuf.StructureError, match="rows with the same keys"):
        buffer.extend(join([rows[0], rows[1].set("extra", torch.tensor(1))]))


def test_bfloat16_is_refused_with_a_fix_and_a_size_may_be_a_whole_float():
    buffer, rows = data.ReplayBuffer(storage=Storage(1e1)), torch.ones(2, dtype=torch.bfloat16)
    with pytest.raises(obsbuf.DTypeError, match=r"Pass value\.float\(\)"):
        buffer.extend(rows)
    buffer.extend(rows.float())
    assert (buffer[:].tolist(), buffer.storage.max_size) == ([1, 1], 10)


@pytest.mark.usefixtures("_trees")
def test_torchrls_own_keys_may_come_and_go():
    buffer = data.TensorDictPrioritizedReplayBuffer(alpha=1, beta=0.4, storage=Storage(4))
    buffer.extend(steps(0, 2))
    buffer[1] = steps(7, 1)[0]  # without "index"
    buffer.extend(batch := buffer.sample(2))  # with "priority_weight"
    assert buffer["t"].tolist() == [0, 7, *batch["t"].tolist()]
    assert buffer["index"].tolist() == [0, 1, 2, 3]
    plain = data.ReplayBuffer(storage=Storage(4))
    plain.extend(steps(0, 2))
    with pytest.raises(obsbuf.StructureError, match="index"):  # there it is the user's own
        plain.extend(steps(0, 2).set("index", torch.arange(2)))


@pytest.mark.parametrize("value", [False, True])
@pytest.mark.parametrize("option", ["compilable", "consolidated", "shared_init", "cleanup_memmap"])
def test_torchrls_options_change_no_sample(option, value, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    buffer = filled(functools.partial(Storage, device="auto", **{option: value}))
    buffer.extend(steps(8, 6))
    assert buffer[torch.arange(12)]["t"].tolist() == [12, 13, *range(2, 12)]


def test_with_shared_init_a_forked_process_may_write_first(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    buffer = data.TensorDictReplayBuffer(storage=Storage(12, shared_init=True), shared=True)
    process = multiprocessing.get_context("fork").Process(target=_extend, args=(buffer,))
    process.start()
    process.join(60)
    assert buffer[torch.arange(2)]["t"].tolist() == [8, 9]
    buffer.extend(steps(10, 1))
    assert buffer[torch.arange(3)]["t"].tolist() == [8, 9, 10]


@pytest.mark.slow
def test_a_compilable_storage_works_inside_compiled_code():
    buffer = data.ReplayBuffer(storage=Storage(4, compilable=True), compilable=True)

    @torch.compile(backend="eager")
    def through(rows):
        buffer.extend(rows)
        return buffer.sample(8) * 2

    for t in range(3):
        assert through(torch.full((4,), t)).tolist() == [2 * t] * 8


FAULTS = {
    "t": (obsbuf.DTypeError, lambda rows: rows.set("t", rows["t"] * 1j)),
    "episode": (obsbuf.StructureError, lambda rows: rows.exclude("episode")),
    "new": (obsbuf.StructureError, lambda rows: rows.set("new", rows["t"])),
    "agents/pose": (
        obsbuf.ShapeError,
        lambda rows: rows.set(("agents", "pose"), rows["agents", "pose"][..., :1]),
    ),
    "text": (obsbuf.StructureError, lambda rows: rows.set_non_tensor("text", "a")),
}


@pytest.mark.parametrize("count", [1, 4, 6])
@pytest.mark.parametrize("path", FAULTS)
def test_a_refused_write_changes_nothing_and_skips_no_slot(path, count):
    error, spoil = FAULTS[path]
    buffer, untouched = filled(), filled()
    rows = spoil(steps(100, count))
    with pytest.raises(error) as caught:
        buffer.extend(rows) if count > 1 else buffer.add(rows[0])
    assert caught.value.path == path
    for each in (buffer, untouched):
        each.extend(steps(8, 2))
    assert buffer.write_count == untouched.write_count
    assert_same(buffer[:], untouched[:])


def test_a_schema_converts_its_keys_under_next_too():
    schema = {"pixels": Field("C=3 H=4 W=5", "uint8"), "reward": Field("1", "float32")}
    buffer = data.TensorDictReplayBuffer(storage=Storage(8, schema=schema))
    pixels = torch.randint(255, (1, 4, 5, 3), dtype=torch.uint8)
    with pytest.raises(obsbuf.StructureError, match="pixels"):
        buffer.extend(TensorDict({"reward": [[0]], "stray": [1]}, [1]))
    for reward in (0, 0.75):
        step = {"pixels": pixels, "reward": [[reward]], "next": {"pixels": pixels + 1}}
        buffer.extend(TensorDict(step, [1]))
    assert buffer["reward"].tolist() == [[0.0], [0.75]]
    assert torch.equal(buffer[1]["next", "pixels"], pixels[0].permute(2, 0, 1) + 1)


def test_a_schema_may_drop_the_other_keys():
    schema = Schema({"t": Field((), "int16")}, unknown="ignore")
    buffer = filled(lambda size: Storage(size, schema=schema))
    assert list(buffer[:].keys(True, True)) == ["t"]
    assert buffer["t"].tolist() == list(range(8))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"device": "cuda:0"}, obsbuf.DeviceError),
        ({"compilable": "no"}, TypeError),
        ({"ndim": 0}, ValueError),
        ({"schema": {"a": Field("T=2 H=3 W=4", "uint8", history="T")}}, obsbuf.StructureError),
    ],
)
def test_what_is_not_supported_is_refused_at_construction(options, error):
    with pytest.raises(error):
        Storage(4, **options)


def test_rows_that_were_handed_out_never_change():
    buffer = filled()
    held = [buffer[0], buffer.sample(4), buffer.sample(4)["t"]]
    before = [each.clone() for each in held]
    for start in range(100, 200, 10):
        buffer.extend(steps(start, 10))
        buffer.sample(4)
    for each, old in zip(held, before, strict=True):
        assert_same(each, old)


def test_writes_follow_the_tensors_when_sharing_moves_them():
    buffer = filled()
    pickle.loads(ForkingPickler.dumps(buffer.storage._storage))
    buffer.extend(steps(8, 2))
    assert buffer[:]["t"].is_shared()
    assert buffer[:]["t"].tolist() == buffer[torch.arange(10)]["t"].tolist() == [*range(10)]


def test_empty_slots_cannot_be_read_and_slices_are_views():
    buffer = filled()
    with pytest.raises(IndexError):
        buffer[torch.tensor([8])]
    assert buffer[:]["t"].data_ptr() == buffer[:]["t"].data_ptr() == buffer[:4]["t"].data_ptr()


def test_a_storage_too_large_for_memory_is_refused_by_field():
    buffer = data.ReplayBuffer(storage=Storage(10**9))
    with pytest.raises(MemoryError, match="pixels: 1,000"):
        buffer.add(TensorDict({"pixels": torch.zeros(10**6, dtype=torch.uint8)}))


def _through_state_dict(buffer, folder, into):
    torch.save(buffer.state_dict(), file := io.BytesIO())
    into.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    return into


def _through_files(buffer, folder, into):
    buffer.dumps(folder)
    into.loads(folder)
    return into


@pytest.mark.parametrize("in_use", [False, True])
@pytest.mark.parametrize("saver", [Storage, data.LazyTensorStorage])
@pytest.mark.parametrize("through", [_through_state_dict, _through_files])
def test_checkpoints_go_on_where_they_were(through, saver, in_use, tmp_path):
    into = filled(count=3) if in_use else data.TensorDictReplayBuffer(storage=Storage(12))
    loaded = through(filled(saver), tmp_path, into)
    loaded.extend(steps(8, 6))
    assert loaded[torch.arange(12)]["t"].tolist() == [12, 13, *range(2, 12)]
    assert loaded.sample(2)["agents"].batch_size == (2, 3)


@pytest.mark.parametrize(
    ("make", "through"),
    [
        *itertools.product(
            [KINDS["tensor"], KINDS["tensorclass"], lambda t: TensorDict({"t": t}, t.shape)],
            [_through_state_dict, _through_files],
        ),
        (lambda t: {"a": (t, t * 2)}, _through_files),  # TorchRL has no state for a pytree
    ],
)
def test_a_checkpoint_is_checked_and_widens_as_a_write_does(make, through, tmp_path):
    def holding(values, size=4):
        buffer = data.ReplayBuffer(storage=Storage(size))
        buffer.extend(make(torch.tensor(values)))
        return buffer

    saved = holding([0.75, 2])
    assert_same(through(saved, tmp_path / "a", holding([1]))[:], saved[:])
    with pytest.raises(obsbuf.ShapeError, match="max_size: expected 4, found 8"):
        through(saved, tmp_path / "b", holding([1], size=8))


@pytest.mark.parametrize("through", [_through_state_dict, _through_files])
def test_a_checkpoint_keeps_text(through, tmp_path):
    saved, loaded = (data.ReplayBuffer(storage=Storage(4)) for _ in range(2))
    for text in ("lift", "push"):
        saved.add(TensorDict({"t": 1, "task": text}))
    through(saved, tmp_path, loaded).add(TensorDict({"t": 1, "task": "pull"}))
    assert list(loaded["task"]) == ["lift", "push", "pull"]


@pytest.mark.parametrize("through", [_through_state_dict, _through_files])
def test_junk_in_a_checkpoints_empty_rows_is_not_read(through, tmp_path):
    saved = data.ReplayBuffer(storage=data.LazyTensorStorage(4))
    saved.extend(TensorDict({"t": [1.0, 2.0]}, [2]))
    saved.storage._storage["t"][2:] = torch.nan
    into = data.ReplayBuffer(storage=Storage(4, schema={"t": Field((), "int64")}))
    assert through(saved, tmp_path, into)["t"].tolist() == [1, 2]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_copies_are_by_value(clone):
    buffer = filled()
    other = clone(buffer)
    other.extend(steps(8, 6))
    assert other["t"].tolist() == other[torch.arange(12)]["t"].tolist() == [12, 13, *range(2, 12)]
    assert buffer["t"].tolist() == list(range(8))


def _extend(buffer):
    with contextlib.nullcontext() if buffer.shared else pytest.raises(RuntimeError, match="fork"):
        buffer.extend(steps(8, 2))


@pytest.mark.parametrize("shared", [False, True])
def test_a_forked_process_writes_to_a_shared_storage_and_no_other(shared):
    buffer = filled(shared=shared)
    process = multiprocessing.get_context("fork").Process(target=_extend, args=(buffer,))
    process.start()
    process.join(60)
    assert process.exitcode == 0
    buffer.extend(steps(8 + 2 * shared, 1))
    assert buffer[torch.arange(len(buffer))]["t"].tolist() == list(range(9 + 2 * shared))


@pytest.mark.parametrize("first", [steps(0, 1)[0], steps(0, 1)], ids=["add", "extend"])
def test_the_writer_that_keeps_the_best_rows_may_both_add_and_extend(first):
    writer = data.TensorDictMaxValueWriter(rank_key="t")
    buffer = data.TensorDictReplayBuffer(storage=Storage(3), writer=writer)
    for rows in (first.clone(), steps(10, 2), steps(50, 1)[0], steps(20, 1)):
        buffer.extend(rows) if rows.ndim else buffer.add(rows)
    assert sorted(buffer["t"].tolist()) == [11, 20, 50]


@pytest.mark.slow
def test_dqn_reaches_the_same_weights_with_either_storage():
    from torchrl.collectors import Collector
    from torchrl.envs import GymEnv, StepCounter, TransformedEnv
    from torchrl.modules import EGreedyModule, QValueModule
    from torchrl.objectives import DQNLoss, SoftUpdate

    def train(kind):
        torch.manual_seed(0)
        env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter())
        env.set_seed(0)
        net = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["action_value"])
        policy = TensorDictSequential(net, QValueModule(spec=env.action_spec))
        explorer = TensorDictSequential(policy, EGreedyModule(env.action_spec))
        loss = DQNLoss(policy, action_space=env.action_spec)
        target, optimizer = SoftUpdate(loss, eps=0.9), torch.optim.Adam(loss.parameters(), 0.01)
        buffer = data.TensorDictReplayBuffer(storage=kind(100))
        options = {"frames_per_batch": 30, "total_frames": 180, "init_random_frames": 60}
        for rows in Collector(env, explorer, **options):
            buffer.extend(rows)
            optimizer.zero_grad()
            loss(buffer.sample(16))["loss"].backward()
            optimizer.step()
            target.step()
        return net.module.weight

    assert torch.equal(train(Storage), train(data.LazyTensorStorage))


def test_conversions_share_memory_both_ways():
    schema = {"rgb": Field("C=3 H=2 W=4", "uint8"), "arm": (Field("2", "float32"),)}
    block = ArrayDict.zeros(schema, (5, 2), shared=True)
    tensors = to_tensordict(block[1:])
    tensors["arm", "0"][0] = 7
    assert tensors.batch_size == (4, 2)
    assert block["arm/0"][1].tolist() == [[7, 7], [7, 7]]

    back = from_tensordict(tensors, schema)
    rgb = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
    back[3, 1] = {"rgb": rgb, "arm": ([1, 2],)}
    assert np.array_equal(block["rgb"][4, 1], rgb.transpose(2, 0, 1))
    assert from_tensordict(tensors)["arm/0"] is tensors["arm", "0"]
    assert to_tensordict(back)["rgb"] is tensors["rgb"]


def test_a_conversion_that_needs_a_copy_is_refused():
    with pytest.raises(obsbuf.StructureError, match="lazy stack"):
        from_tensordict(lazy_stack(list(steps(0, 2))))
    with pytest.raises(obsbuf.DTypeError, match="t: expected int8"):
        from_tensordict(steps(0, 2).select("t"), {"t": Field((), "int8")})
    with pytest.raises(ValueError, match="negative"):
        to_tensordict(ArrayDict.zeros({"a": Field("2", "uint8")}, 3)[::-1])


def test_a_key_gives_a_view_of_its_column():
    storage = Storage(3)
    storage.set(torch.arange(2), TensorDict({"next": {"reward": torch.zeros(2)}}, [2]))
    storage["next", "reward"].add_(1)
    storage["next"]["reward"].add_(2)
    assert storage[:]["next", "reward"].tolist() == [3, 3]
