"""With the env on a GPU and the steps in host memory, what comes down, and in how many copies."""

import contextlib
import gc
import threading
import weakref

import gymnasium
import numpy as np
import pytest
import torch

from obsbuf import (
    DTypeError,
    Field,
    Prioritized,
    ReplayBuffer,
    RolloutBuffer,
    Schema,
    ShapeError,
    VectorEnv,
    with_final_obs,
)
from obsbuf._contract.nests import map_leaves
from obsbuf._device import cuda, download, origins
from obsbuf._distributed.chunks import Outbox
from tests.gpu.simulator import machine
from tests.support import DTYPES, assert_same, random_values

ENVS = 4
OBS = {"rgb": Field("C=3 H=8 W=6", "uint8", source="H W C=4"), "state": Field("3", "float32")}
ACTION = Field((), "int64")
OUTCOME_BYTES = ENVS * (8 + 8 + 1 + 1)  # action, reward and flags
OBS_BYTES = ENVS * (8 * 6 * 3 + 3 * 4 + 8)  # of `Noise`


class Noise(gymnasium.Env):
    """Every observation differs, and has a NaN, which equals nothing."""

    action_space = gymnasium.spaces.Discrete(3)
    observation_space = gymnasium.spaces.Dict(
        rgb=gymnasium.spaces.Box(0, 255, (8, 6, 3), np.uint8),
        state=gymnasium.spaces.Box(-np.inf, np.inf, (3,)),
        time=gymnasium.spaces.Discrete(99),
    )

    def __init__(self, number):
        self.length, self.rng = number + 2, np.random.default_rng(number)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.time += 1
        return self.observe(), 1.0, self.time == self.length, False, {}

    def observe(self):
        state = np.float32([np.nan, *self.rng.random(2)])
        rgb = random_values(self.rng, (8, 6, 3), "uint8")
        return {"rgb": rgb, "state": state, "time": self.time}


def noise(gpu, **options):
    return VectorEnv([lambda n=n: Noise(n) for n in range(ENVS)], device=gpu.name, **options)


@pytest.fixture
def downloads(gpu, monkeypatch):
    """A context that lists the bytes of each download. On the simulator, nothing else may wait."""
    sizes, start = [], cuda.Gpu.download

    def counted(self, host, tensor):
        sizes.append(host.nbytes)
        return start(self, host, tensor)

    @contextlib.contextmanager
    def listing():
        found = []
        sizes.clear()
        if is_simulated := gpu.device.type == "sim":
            machine.syncs.clear()
        yield found
        found += sizes
        if is_simulated:
            assert "copy" not in machine.syncs  # which is one to pageable memory
            assert len(machine.syncs) <= len(found)

    monkeypatch.setattr(cuda.Gpu, "download", counted)
    return listing


def moved(value, device):
    def move(_, leaf):
        if isinstance(leaf, list):
            return [moved(item, device) for item in leaf]
        return torch.as_tensor(leaf).to(device)

    return map_leaves(move, value)


def on_host(value):
    return map_leaves(lambda _, leaf: leaf.cpu().numpy(), value)


def random_step(seed=0):
    """With a list of cameras in `obs`, and a list of dicts as `next_obs`."""
    rng = np.random.default_rng(seed)
    rgba, state = random_values(rng, (2, ENVS, 8, 6, 4), "uint8"), rng.random((2, ENVS, 3))
    obs = {"rgb": list(rgba[0]), "state": state[0]}
    next_obs = [{"rgb": a, "state": b} for a, b in zip(rgba[1], state[1], strict=True)]
    flags = np.arange(ENVS) % 2, np.zeros(ENVS, bool)
    return obs, np.arange(ENVS, dtype=np.int16), rng.random(ENVS), next_obs, *flags


def replay(obs=OBS, **options):
    return ReplayBuffer(99, obs=obs, action=ACTION, num_envs=ENVS, seed=0, **options)


def assert_same_steps(buffer, twin):
    assert len(buffer) == len(twin) > 0
    found, expected = buffer.sample(400), twin.sample(400)
    for name in ("obs", "action", "reward", "next_obs", "terminated", "index", "weight"):
        assert_same(getattr(found, name), getattr(expected, name))


KEEP, PRIORITY = np.arange(ENVS) != 1, np.arange(1, ENVS + 1, dtype=np.float32)
MARKS = {
    "no marks": {},
    "keep": {"keep": KEEP},
    "priority": {"priority": PRIORITY[:, None]},
    "both": {"keep": KEEP, "priority": PRIORITY},
    "lists": {"keep": list(KEEP), "priority": list(PRIORITY)},
}


@pytest.mark.every_schedule
@pytest.mark.parametrize("marks", MARKS)
@pytest.mark.parametrize("through_writer", [False, True])
def test_an_add_makes_one_download(through_writer, marks, gpu, downloads):
    buffer, twin = (replay(sampler=Prioritized(), shared=through_writer) for _ in range(2))
    adder = buffer.writer(envs=range(ENVS)) if through_writer else buffer
    for seed in range(2):
        step, given = moved((random_step(seed), MARKS[marks]), gpu.name)
        gpu.stall()
        step = *step[:2], step[2] * 1, *step[3:]  # a reward that is still being computed
        with downloads() as sizes:
            adder.add(*step, **given)
        assert len(sizes) == 1
        twin.add(*random_step(seed), **MARKS[marks])
    assert_same_steps(buffer, twin)


def test_the_outbox_of_a_shard_writer_makes_one_download(gpu, downloads):
    outbox = Outbox(replay(sampler=Prioritized())._storage.settings, ENVS, 4)
    (obs, action, reward, next_obs, *flags), marks = moved((random_step(), MARKS["both"]), gpu.name)
    with downloads() as sizes:
        outbox.add((obs, next_obs, *flags, reward, action, {}), None, **marks)
    assert len(sizes) == 1
    assert_same(outbox.spans()[:ENVS, 1] == 1, KEEP)


@pytest.mark.parametrize("keep", [None, KEEP])
def test_a_rollout_makes_one_download(keep, gpu, downloads):
    rollout, twin = (RolloutBuffer(2, obs=OBS, action=ACTION, num_envs=ENVS) for _ in range(2))
    obs, action, reward, _, *flags = random_step()
    step, more = (obs, action, reward, *flags), {"value": -reward, "log_prob": reward, "keep": keep}
    twin.add(*step, **more)
    step, more = moved((step, more), gpu.name)
    with downloads() as sizes:
        rollout.add(*step, **more)
    assert len(sizes) == 1
    read = ["obs", "action", "value", "log_prob", "mask"]
    for name in read:
        assert_same(getattr(rollout.get(read=read), name), getattr(twin.get(read=read), name))


def test_any_dtype_and_stride_comes_down_in_one_copy(gpu, downloads):
    rng = np.random.default_rng(0)
    expected = {dtype: random_values(rng, (3, 1), dtype) for dtype in DTYPES}
    value = moved(expected, gpu.name)
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    views = {
        "transposed": lambda x: x.T,
        "lone": lambda x: x[1:2, 2],
        "scalar": lambda x: x[2, 3],
        "inner": lambda x: x[1],
        "empty": lambda x: x[:0],
    }
    expected |= {name: np.asarray(view(grid)) for name, view in views.items()}
    value |= {name: view(moved(grid, gpu.name)) for name, view in views.items()}
    expected["bfloat16"], value["bfloat16"] = grid, moved(grid, gpu.name).bfloat16()
    schema = Schema({name: Field(each.shape, each.dtype) for name, each in expected.items()})
    with downloads() as sizes:
        found = schema.conform(value)
    assert sizes == [sum(each.nbytes for each in expected.values())]
    Field("999", "int8").conform(moved(np.zeros(999, np.int8), gpu.name))  # reuses the memory
    assert_same(found, expected)


def test_a_refused_add_changes_nothing_and_a_wrong_shape_downloads_nothing(gpu, downloads):
    buffer, step = replay(sampler=Prioritized()), moved(random_step(), gpu.name)
    keep, priority = moved((KEEP, PRIORITY), gpu.name)
    with downloads() as sizes:
        with pytest.raises(ShapeError, match="keep"):
            buffer.add(*step, keep=keep[:2], priority=priority)
        with pytest.raises(ShapeError, match="priority"):
            buffer.add(*step, keep=keep, priority=priority[:2])
        with pytest.raises(ValueError, match="samples uniformly"):
            replay().add(*step, priority=list(priority))
    assert sizes == []
    with pytest.raises(DTypeError, match=r"terminated.*found 2"):
        buffer.add(*step[:4], step[4] * 2, step[5], keep=keep)
    with pytest.raises(ValueError, match=r"priority.*-1"):
        buffer.add(*step, priority=-priority)
    assert len(buffer) == 0


def test_pinned_memory_is_reused_unless_it_is_held(gpu, monkeypatch):
    monkeypatch.setattr(download, "_blocks", {})
    ones, twos = moved((np.ones(5), np.full(5, 2.0)), gpu.name)
    address = download.download(["x"], [ones])[0].ctypes.data
    (held,) = download.download(["x"], [ones])
    assert held.ctypes.data == address
    assert_same(download.download(["x"], [twos])[0], np.full(5, 2.0))
    assert_same(held, np.ones(5))


@pytest.mark.usefixtures("machine")
def test_a_download_is_refused_while_a_graph_is_captured(gpu, monkeypatch):
    buffer, step = replay(), moved(random_step(), gpu.name)
    monkeypatch.setattr(torch.sim, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="obs/rgb to the host cannot be captured"):
        buffer.add(*step)


def run_loop(envs, gpu, downloads, *, meddle=None, sends_first=False, obs_schema=None):
    """Returns each add's downloads, once the buffer is seen to hold what the tensors did."""
    buffer, twin = (replay(obs_schema or envs.schema) for _ in range(2))
    actions, listed = torch.ones(ENVS, dtype=torch.int64, device=gpu.name), []
    obs, _ = envs.reset()
    if sends_first:
        envs.send(actions)
    for _ in range(6):
        new_obs, reward, *flags, info = envs.recv() if sends_first else envs.step(actions)
        if sends_first:
            envs.send(actions)
        if meddle:
            meddle(new_obs, info)
        step = obs, actions, reward, with_final_obs(new_obs, info), *flags
        with downloads() as sizes:
            buffer.add(*step)
        twin.add(*on_host(step))
        listed.append(sizes)
        obs = new_obs
    assert_same_steps(buffer, twin)
    return listed


@pytest.mark.every_schedule
@pytest.mark.parametrize("case", ["plain", "groups", "sends first", "inference", "channels last"])
def test_observations_that_were_just_uploaded_stay_up(case, gpu, downloads):
    schema = Noise.observation_space if case == "channels last" else None
    options = {"sends_first": case == "sends first", "obs_schema": schema}
    groups = 2 if case == "groups" else 1
    with noise(gpu, groups=groups) as envs, torch.inference_mode(case == "inference"):
        assert run_loop(envs, gpu, downloads, **options) == [[OUTCOME_BYTES + 1]] * 6


def change_finals(change):
    def meddle(_, info):
        for final in filter(None, info.get("final_obs", ())):
            change(final["rgb"])

    return meddle


SEEN = {
    "in place": lambda obs, _: obs["rgb"].add_(1),
    "through a view": lambda obs, _: obs["rgb"][3, 2].zero_(),
    "in a final observation": change_finals(lambda rgb: rgb.add_(1)),
}
UNSEEN = {
    "through data": lambda obs, _: obs["rgb"].data[3, 2, 7, 5].add_(1),
    "in a final observation's data": change_finals(lambda rgb: rgb.data.add_(1)),
}


@pytest.mark.parametrize("in_inference", [False, True])
@pytest.mark.parametrize("change", [*SEEN, *UNSEEN])
def test_a_changed_observation_is_stored_as_it_is_now(change, in_inference, gpu, downloads):
    with noise(gpu) as envs, torch.inference_mode(in_inference):
        listed = run_loop(envs, gpu, downloads, meddle=(SEEN | UNSEEN)[change])
    assert max(map(len, listed)) == (1 if change in SEEN else 2)
    assert max(map(sum, listed)) > OUTCOME_BYTES + 1


def test_an_observation_comes_down_once_its_slot_is_reused_or_the_env_closed(gpu, downloads):
    with noise(gpu) as envs:
        held = [envs.reset()[0]] + [envs.step([0] * ENVS)[0] for _ in range(4)]
        schema = Schema.of(Noise.observation_space)
        for obs, size in zip(held, [OBS_BYTES] * 2 + [1] * 3, strict=True):
            with downloads() as sizes:
                found = schema.conform(obs, batch=ENVS)
            assert sizes == [size]
            assert_same(found, schema.conform(on_host(obs), batch=ENVS))
    with downloads() as sizes:
        assert_same(schema.conform(held[-1], batch=ENVS), found)
    assert sizes == [OBS_BYTES]


def test_a_slot_that_another_thread_reuses_while_it_is_read_is_not_believed(gpu, monkeypatch):
    with noise(gpu) as envs:
        state = envs.reset()[0]["state"]

        def step_on_meanwhile(tensor):
            thread = threading.Thread(target=lambda: [envs.step([0] * ENVS) for _ in range(3)])
            thread.start()
            thread.join()
            return "float32"

        monkeypatch.setattr(origins, "dtype_name", step_on_meanwhile)
        assert_same(Field("3", "float32").conform(state, batch=ENVS), state.cpu().numpy())


def test_one_observation_given_twice_gives_two_arrays(gpu):
    with noise(gpu) as envs:
        state = envs.reset()[0]["state"]
        schema = Schema({"a": Field("3", "float32"), "b": Field("3", "float32")})
        found = schema.conform({"a": state, "b": state}, batch=ENVS)
        found["a"][:] = 0
        assert_same(found["b"], state.cpu().numpy())
        assert_same(schema.conform({"a": state, "b": state}, batch=ENVS)["a"], found["b"])


def test_held_observations_hold_no_uploads_and_dropped_ones_leave_nothing(gpu, monkeypatch):
    monkeypatch.setattr(origins, "_origins", {})
    uploads, note_sent = weakref.WeakSet(), origins.Upload.note_sent
    monkeypatch.setattr(
        origins.Upload, "note_sent", lambda self, flat: (uploads.add(self), note_sent(self, flat))
    )
    with noise(gpu) as envs:
        envs.reset()
        steps = [envs.step([0] * ENVS) for _ in range(30)]
        held = [with_final_obs(step[0], step[-1]) for step in steps]
        assert len(uploads) == 3 + sum(int(step[2].sum()) for step in steps[-3:])
        assert len(origins._origins) > 3 * len(held)
        del steps, held
        gc.collect()
        assert not origins._origins
    assert not uploads
