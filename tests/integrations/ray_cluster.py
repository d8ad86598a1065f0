"""Tests on a Ray cluster of three nodes. test_ray.py runs them inside a network namespace."""

import contextlib
import functools
import itertools
import json
import os
import pickle
import re
import shutil
import signal
import sys
import threading
import time
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from examples import loopback
from obsbuf import ContractError, DeviceError, Field, Mixture, Prioritized, ReplayBuffer, ShapeError
from tests.gpu import simulator
from tests.support import ROOT, assert_same, wait_until

if not loopback.is_inside():
    pytest.skip("run it through examples/loopback.py", allow_module_level=True)
ray = pytest.importorskip("ray")

from ray.cluster_utils import Cluster  # noqa: E402

from obsbuf._distributed import saving  # noqa: E402
from obsbuf._steps.reads import TRANSITIONS  # noqa: E402
from obsbuf.integrations.ray import ShardedReplayBuffer  # noqa: E402
from tests import reads_model, test_padded  # noqa: E402

COUNT = Field((), "int64")
NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20, "memory": 1 << 30}
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with pytest.raises(RuntimeError, match=r"ray\.init"):
        make()
    cluster = Cluster()
    cluster.add_node(**NODE | {"num_cpus": 0, "memory": 0}, include_dashboard=False)
    cluster.add_node(**NODE, resources={"steady": 1})
    cluster.add_node(**NODE, resources={"frail": 1})
    ray.init(address=cluster.address, log_to_driver=False)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def make(capacity=4000, **options):
    usual = {"obs": COUNT, "action": COUNT, "shards": 2, "num_envs": 2, "device": None, "seed": 0}
    return ShardedReplayBuffer(capacity, **usual | options)


def count_up(writer, numbers):
    """Steps of one env, whose obs and action are their number."""
    for t in numbers:
        writer.add([t], [t], [1.0], [t + 1], [False], [False])


def fill(buffer, env, numbers):
    with buffer.writer([env]) as writer:
        count_up(writer, numbers)


def in_actor(actor, function):
    return ray.get(actor.__ray_call__.remote(function))


def stored(buffer, shard):
    """The action of every step in a shard, in order."""

    def read(self):
        return [t for piece in self._buffer._transitions() for t in piece["action"].tolist()]

    return in_actor(buffer._connection.shards[shard], read)


def kill(buffer, shard):
    os.kill(in_actor(buffer._connection.shards[shard], lambda _: os.getpid()), signal.SIGKILL)


def misfit(found, masses):
    """The chi-square statistic in standard deviations (Wilson and Hilferty)."""
    expected, n = masses / masses.sum() * len(found), len(masses) - 1
    statistic = ((np.bincount(found, minlength=n + 1) - expected) ** 2 / expected).sum()
    return ((statistic / n) ** (1 / 3) - 1 + 2 / (9 * n)) / (2 / (9 * n)) ** 0.5


def test_shards_take_padded_values_and_refuse_nan():
    buffer = make(obs=test_padded.SCENE, num_envs=2)
    with buffer.writer([0, 1]) as writer:
        test_padded.add_scenes(writer)
    wait_until(lambda: len(buffer) == 8, "the steps")
    test_padded.check_scenes(buffer.sample(32))
    buffer.close()


def test_ray_listens_on_loopback_only():
    tables = "".join(Path(f"/proc/net/{name}").read_text() for name in ("tcp", "tcp6"))
    hosts = set(re.findall(r"(\w+):\w{4} 0+:0000 0A", tables))
    assert hosts
    assert all(host.endswith("0100007F") for host in hosts), hosts


@pytest.mark.parametrize(("compress", "shards"), [(False, 3), (True, 3), (False, 1)])
def test_it_holds_what_one_buffer_would(compress, shards):
    obs = {"stack": Field("T=3 4200", "uint8", history="T"), "state": Field("2", "float32")}
    options = {"obs": obs, "action": COUNT, "extras": {"x": COUNT}, "num_envs": 5, "n_step": 3}
    options |= {"gamma": 0.5, "autoreset_mode": "NextStep", "device": None}
    one, rng = ReplayBuffer(100, **options, seed=0), np.random.default_rng(0)
    now = {"stack": np.zeros((5, 3, 4200), np.uint8), "state": np.zeros((5, 2), np.float32)}
    options["compress"] = compress
    with make(100, **options, shards=shards) as buffer, warnings.catch_warnings(action="ignore"):
        for t in range(150):
            envs = rng.permutation(5)[: rng.integers(1, 9)]
            frames = rng.integers(256, size=(5, 1, 4200), dtype=np.uint8)
            after = {"stack": np.hstack([now["stack"][:, 1:], frames]), "state": now["state"] + 1}
            old, new = ({key: value[envs] for key, value in o.items()} for o in (now, after))
            action, ends = 5 * t + envs, rng.random((2, len(envs))) < 0.08
            for each in (one, buffer):
                each.add(old, action, action / 4, new, *ends, extras={"x": -action}, envs=envs)
            for key in now:
                now[key][envs] = new[key]
                now[key][envs[rng.random(len(envs)) < 0.05]] = 0
        assert len(buffer) == len(one) == 100
        tables = []
        for each in (one, buffer):
            batch = each.sample(2000)
            rows = np.unique(batch.action, return_index=True)[1]
            assert len(rows) == len(set(batch.index)) == 100
            parts = batch.obs, batch.next_obs, batch.extras
            leaves = [leaf for part in parts for leaf in part.values()]
            leaves += [
                batch.reward,
                batch.terminated,
                batch.truncated,
                batch.discount,
                batch.weight,
            ]
            tables.append(tuple(leaf[rows] for leaf in leaves))
        assert_same(*tables)


def test_large_steps_go_in_longer_chunks_and_come_back_past_the_object_store():
    obs, own = np.zeros((1, 1000), np.uint8), {"runtime_env": {"env_vars": {"OWN": "kept"}}}
    with make(obs=Field("1000", "uint8"), shards=1, num_envs=1, actor_options=own) as buffer:
        with buffer.writer() as writer:
            for t in range(1500):
                writer.add(obs, [t], [1.0], obs, [False], [False])
            assert writer._routes[0].chunk.spans == [(0, 0, 1024)]
        assert stored(buffer, 0) == [*range(1500)]
        assert in_actor(buffer._connection.shards[0], lambda _: os.environ["OWN"]) == "kept"
        for size, is_in_store in [(400, False), (600, True)]:  # 0.8 and 1.2 MB
            ray.get(call := buffer._connection.send(0, "sample", size, 0, TRANSITIONS))
            nodes = ray.experimental.get_local_object_locations([call])[call]["node_ids"]
            assert bool(nodes) == is_in_store


def test_compressed_shards_stay_small_and_so_does_their_save(tmp_path):
    frames = np.zeros((2, 904, 84, 84), np.uint8)
    frames[:, np.arange(904), np.arange(904) % 84, 5] = 7
    stack, no = Field("T=4 H=84 W=84", "uint8", history="T"), [False] * 2
    with make(1800, obs=stack, compress=True) as buffer:
        for t in range(900):
            buffer.add(frames[:, t : t + 4], [t, t], [0, 0], frames[:, t + 1 : t + 5], no, no)
        buffer.save(tmp_path)
    with ShardedReplayBuffer.load(tmp_path) as loaded:
        batch = loaded.sample(50)
        assert_same(batch.next_obs[:, 3], frames[0, batch.action + 4])
        nbytes = in_actor(loaded._connection.shards[0], lambda self: self._buffer.nbytes)
    assert (
        max(nbytes, *(path.stat().st_size for path in tmp_path.iterdir())) < frames[0].nbytes / 30
    )


def test_a_new_writer_drops_the_row_that_only_resets_the_env():
    with make(shards=1, autoreset_mode="NextStep", sampler=Prioritized()) as buffer:
        for obs, ends in [(0, True), (1, False), (2, True), (7, False)]:
            with buffer.writer([0]) as writer:
                writer.add([obs], [obs], [0.0], [obs + 1], [ends], [False])
        assert stored(buffer, 0) == [0, 2, 7]


def test_draws_and_weights_are_those_of_one_buffer():
    with make(120, sampler=Prioritized(0.5, 0.7, eps=0)) as buffer:
        with pytest.raises(ValueError, match="empty"):
            buffer.sample(1)
        fill(buffer, 0, range(-500, 60))  # evicts all below 0
        fill(buffer, 1, range(60, 66))
        nodes = [
            in_actor(shard, lambda _: ray.get_runtime_context().get_node_id())
            for shard in buffer._connection.shards
        ]
        assert len(set(nodes)) == 2
        batch = buffer.sample(40_000)
        assert misfit(batch.obs, np.ones(66)) < 4
        assert misfit(batch.obs[:1000], np.ones(66)) < 4  # rows are in no order
        assert misfit(batch.obs, np.repeat([1 / 60, 1 / 6], [60, 6])) > 4

        buffer.update_priorities(batch.index, (1.0 + batch.obs) ** 2)
        masses = np.arange(1.0, 67)
        batches = list(itertools.islice(buffer.prefetch(50), 200))
        assert misfit(np.concatenate([each.obs for each in batches]), masses) < 4
        for each in batches:
            weights = masses[each.obs] ** -0.7
            np.testing.assert_allclose(each.weight, weights / weights.max(), 1e-5)

        for bad in (-1.0, np.nan, np.inf):
            with pytest.raises(ContractError, match="priorities"):
                buffer.update_priorities(batch.index, np.where(batch.obs == 65, bad, 1))
        for bad in (-1, 1 << 40, 1 << 60):
            with pytest.raises(ContractError, match="index"):
                buffer.update_priorities([bad], [1.0])

        # The largest priority is on the other shard, and step 0 is evicted before its update.
        with buffer.writer([0]) as writer:
            writer.add([0], [0], [1.0], [1], [False], [False])
        buffer.update_priorities(batch.index[batch.obs == 0][:1], [1e6])
        masses[0] = 66
        assert misfit(buffer.sample(40_000).obs, masses) < 4


def test_collectors_in_other_processes_and_their_mistakes():
    @ray.remote(max_retries=0)
    def collect(writer, dies):
        first = 1000 * writer.envs[0]
        with pytest.raises(ShapeError, match="next_obs"):
            writer.add([0], [0], [1.0], [[1, 2]], [False], [False])
        count_up(writer, range(first, first + 600))
        writer.flush()
        count_up(writer, range(first + 600, first + 610))
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        writer.close()

    with make(device="cpu", n_step=3) as buffer:
        calls = [collect.remote(buffer.writer([env]), env) for env in (0, 1)]
        ray.get(calls[0])
        with pytest.raises(ray.exceptions.WorkerCrashedError):
            ray.get(calls[1])
        fill(buffer, 1, range(1600, 1605))
        assert stored(buffer, 0) == [*range(610)]
        assert stored(buffer, 1) == [*range(1000, 1605)]
        batch = buffer.sample(30_000)
        assert batch.extras is None
        assert set(batch.next_obs[batch.obs == 1599].tolist()) == {1600}  # a new writer
        assert set(batch.next_obs[batch.obs == 511].tolist()) == {514}  # only a new chunk

        kept = buffer.sample(8)
        before, copies = kept.obs.clone(), [pickle.loads(pickle.dumps(buffer)) for _ in "ab"]
        assert not torch.equal(*(copy.sample(8).index for copy in copies))
        assert all(buffer.sample(8).obs is not None for _ in range(8))
        assert torch.equal(kept.obs, before)
        copies[0].close()
        assert len(buffer) == 1215

        first, second = buffer.writer([0]), buffer.writer([0])
        for writer in (first, second):
            count_up(writer, [0])
            writer.flush()
        count_up(first, [1])
        with pytest.warns(UserWarning, match="another writer"):
            first.close()
        with pytest.raises(ValueError, match="closed"):
            count_up(first, [2])
        with pytest.raises(ValueError, match="expected some of"):
            second.add([0], [0], [1.0], [1], [False], [False], envs=[1])
        count_up(second, [1, 2])
        with pytest.warns(UserWarning, match="2 steps are lost"):
            del second, writer
    with pytest.raises(ValueError, match="closed"):
        buffer.sample(1)
    with pytest.raises(RuntimeError, match="gone"):
        wait_until(lambda: len(copies[1]) < 0, "the actors to end")


def test_a_shard_restarts_from_its_last_save_and_stores_no_step_twice(tmp_path):
    with make(sampler=Prioritized(), n_step=2) as buffer:
        fill(buffer, 1, range(1000, 1010))
        writer = buffer.writer([0])
        count_up(writer, range(513))  # a chunk has gone, and its reply is not yet read
        route = writer._routes[0]
        ray.get(route.call)
        buffer.save(tmp_path)
        fill(buffer, 0, range(2000, 2020))
        old = buffer.sample(5000)
        kill(buffer, 0)
        route.call = buffer._connection.send(0, "measure", 0.0)  # the reply is lost in the kill
        with pytest.warns(UserWarning, match="shard 0 has died") as caught:  # noqa: PT031
            count_up(writer, range(513, 530))
            writer.flush()
            assert len(buffer) == 540
        assert len(caught) == 1
        assert stored(buffer, 0) == [*range(530)]

        buffer.update_priorities(old.index[old.obs >= 2000], old.obs[old.obs >= 2000])
        batch = buffer.sample(5000)
        assert (batch.weight == 1).all()
        assert not set(batch.index[batch.obs < 1000]) & set(old.index)

        buffer.save(tmp_path)
        count_up(writer, [530, 529])  # lost, and it ends on the obs that the save ends on
        writer.flush()
        kill(buffer, 0)
        count_up(writer, [530])
        with pytest.warns(UserWarning, match="shard 0 has died"):
            writer.flush()
        assert stored(buffer, 0) == [*range(531)]
        batch = buffer.sample(20_000)
        assert set(batch.next_obs[batch.obs == 529]) == {530}  # no return crosses the gap

        shutil.rmtree(tmp_path)
        kill(buffer, 1)
        with pytest.warns(UserWarning, match="shard 1 has") as caught:
            wait_until(lambda: len(buffer) and buffer._connection._generations[1], "the restart")
        assert "restarted empty: FileNotFoundError" in str(caught[-1].message)


@pytest.mark.filterwarnings("ignore:obsbuf. shard 0 has died")
def test_a_shard_that_dies_late_in_a_save_restarts_from_that_save(tmp_path, monkeypatch):
    def write_after_a_restart(*arguments, write=saving._write):
        kill(buffer, 0)
        wait_until(
            lambda: len(buffer) == 0 and buffer._connection._generations[0], "the restart", 90
        )
        write(*arguments)

    monkeypatch.setattr(saving, "_write", write_after_a_restart)
    with make(shards=1) as buffer:
        fill(buffer, 0, range(10))
        buffer.save(tmp_path)
        wait_until(lambda: len(buffer), "the saved steps", 90)
        assert stored(buffer, 0) == [*range(10)]


def test_sampling_goes_on_while_a_node_is_gone(cluster, tmp_path):
    with make(actor_options={"memory": 900 << 20}, timeout=1) as buffer:
        frail = [in_actor(shard, lambda _: _is_frail()) for shard in buffer._connection.shards]
        lost, kept = frail.index(True), frail.index(False)
        for env in (0, 1):
            fill(buffer, env, range(100 * env, 100 * env + 10))
        buffer.save(tmp_path)
        files = sorted(tmp_path.iterdir())
        (node,) = [n for n in cluster.worker_nodes if "frail" in n._ray_params.resources]
        cluster.remove_node(node, allow_graceful=True)
        with pytest.warns(UserWarning, match=f"shard {lost} has died") as caught:  # noqa: PT031
            wait_until(lambda: len(buffer) == 10, "the shard to die")
            for _ in range(20):
                assert set(buffer.sample(50).obs // 100) == {kept}
        assert len(caught) == 1
        with pytest.warns(UserWarning, match="has died"):  # a client that comes late
            assert set(pickle.loads(pickle.dumps(buffer)).sample(50).obs // 100) == {kept}
        with pytest.raises(RuntimeError, match="Nothing was saved"):
            buffer.save(tmp_path)
        assert sorted(tmp_path.iterdir()) == files

        count_up(writer := buffer.writer([lost]), range(3))
        with pytest.raises(TimeoutError, match="has been down"):
            writer.flush()
        with pytest.warns(UserWarning, match="3 steps are lost"):
            del writer

        writer, accepted = buffer.writer([lost]), []
        with pytest.raises(TimeoutError, match="has been down"):  # noqa: PT012
            for t in range(1000, 9000):
                count_up(writer, [t])
                accepted.append(t)
        assert len(accepted) == 1024  # two chunks
        for t in range(3):  # a learner's own steps for that shard do not hold up its sampling
            buffer.add([t], [t], [1.0], [t + 1], [False], [False], envs=[lost])
            assert set(buffer.sample(50).obs // 100) == {kept}
        buffer._connection.timeout = 60
        cluster.add_node(**NODE)
        wait_until(lambda: len(buffer) == 23, "the restart", 90)
        writer.close()
        assert stored(buffer, lost) == [*range(100 * lost, 100 * lost + 10), 0, 1, 2, *accepted]


def _is_frail():
    here = ray.get_runtime_context().get_node_id()
    return any(node["NodeID"] == here and "frail" in node["Resources"] for node in ray.nodes())


def test_the_limit_holds_back_each_side():
    with make(40_000, samples_per_insert=2, max_lead=600, timeout=0.5) as buffer:
        with pytest.raises(TimeoutError, match="samples_per_insert"):
            buffer.sample(1)
        writer = buffer.writer([0])
        with pytest.raises(TimeoutError, match="max_lead"):
            count_up(writer, range(5000))
        writer.flush()
        assert len(buffer) == 1024
        for _ in range(8):
            buffer.sample(256)
        with pytest.raises(TimeoutError, match="samples_per_insert"):
            buffer.sample(256)

        buffer._connection.timeout = 60
        own = types.SimpleNamespace(add=functools.partial(buffer.add, envs=[1]))
        collector = threading.Thread(target=count_up, args=(own, range(8192)))
        collector.start()
        for drawn in range(256, 2 * 8192 - 768, 256):  # enough to admit any last chunk
            buffer.sample(256)
            assert len(buffer) - 1024 - drawn / 2 <= 600 + 512
        collector.join()
        buffer.flush()
        assert stored(buffer, 1) == [*range(8192)]


def test_a_handler_that_interrupts_an_add_can_save(tmp_path):
    class Interrupting(dict):
        def __getitem__(self, key):
            signal.raise_signal(signal.SIGUSR1)
            return super().__getitem__(key)

    def save(*_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        buffer.save(tmp_path / "saved")
        sizes.append(len(buffer))

    sizes, earlier = [], signal.signal(signal.SIGUSR1, save)
    with make(num_envs=1, shards=1, action={"a": COUNT}) as buffer:
        buffer.add([0], {"a": [0]}, [1.0], [1], [False], [False])
        buffer.flush()
        with pytest.warns(UserWarning, match="signal handler has interrupted"):
            buffer.add([1], Interrupting(a=[1]), [1.0], [2], [False], [False])
        assert (sizes, len(buffer)) == ([1], 2)
    signal.signal(signal.SIGUSR1, earlier)
    with ShardedReplayBuffer.load(tmp_path / "saved") as loaded:
        assert len(loaded) == 1


def test_a_loaded_buffer_carries_on(tmp_path):
    with make(sampler=Prioritized(), samples_per_insert=100, device="cpu") as buffer:
        for t in range(30):
            buffer.add([t, -t], [0, 1], [1.0, 2.0], [t + 1, -t - 1], [False] * 2, [False] * 2)
        buffer.save(tmp_path)
        batch = buffer.sample(64)
        buffer.update_priorities(batch.index, batch.obs.abs())
        buffer.sampler.beta = 0.9
        buffer.save(tmp_path)
        assert len(list(tmp_path.iterdir())) == 3
        with ShardedReplayBuffer.load(tmp_path) as loaded:
            assert loaded._connection.consult("lead") == 60 * 100 - 64
            for each in (buffer, loaded):
                fill(each, 1, [77])
            for name in ("obs", "index", "weight"):
                assert torch.equal(*(getattr(each.sample(99), name) for each in (buffer, loaded)))

    with ShardedReplayBuffer.load(ROOT / "tests/data/shards-1", device="cuda:7") as kept:
        assert (len(kept), stored(kept, 1)) == (5, [10, 11])
        with pytest.raises(DeviceError, match="cuda:7"):
            kept.sample(1)

    last = max(tmp_path.glob("shard-*"))
    shutil.copy(max((ROOT / "tests/data/shards-1").glob("shard-*")), last)
    with pytest.raises(ValueError, match="another buffer"):
        ShardedReplayBuffer.load(tmp_path)
    text = (tmp_path / "shards.json").read_text()
    later = json.dumps(json.loads(text) | {"version": 2})
    for damaged in (text[:-5], text.replace("4000", "4001"), "[]", later):
        (tmp_path / "shards.json").write_text(damaged)
        with pytest.raises(ValueError, match="upgrade" if damaged is later else "damaged"):
            ShardedReplayBuffer.load(tmp_path)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"shards": 3}, ValueError, "at most num_envs"),
        ({"capacity": 10**12}, MemoryError, "room for 0 of 2"),
        ({"samples_per_insert": 0}, ValueError, "samples_per_insert"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"device": "gpu zero"}, DeviceError, "device"),
        ({"gamma": 2}, ValueError, "gamma"),
        ({"actor_options": {"max_concurrency": 2}}, ValueError, "max_concurrency"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error, words):
    start = time.monotonic()
    with pytest.raises(error, match=words):
        make(**options)
    assert time.monotonic() - start < 30


def test_the_manual(tmp_path, capsys):
    page, names = (ROOT / "docs/ray.md").read_text("utf-8"), {"__name__": "__main__"}
    blocks = re.findall(r"```py\n(.*?)```(?:\n\n```text\n(.*?)```)?", page, re.DOTALL)
    assert blocks
    with contextlib.chdir(tmp_path):
        for code, shown in blocks:
            exec(code, names)
            assert capsys.readouterr().out.split() == shown.split()


def test_batches_reach_a_device_through_pinned_memory():
    """Last, as the simulator changes the whole process."""
    simulator.install()
    simulator.machine.reset(simulator.SCHEDULES[0])
    with make(device="sim:1", samples_per_insert=100, timeout=float("inf")) as buffer:
        for env in (0, 1):
            fill(buffer, env, range(10 * env, 10 * env + 10))
        assert not simulator.machine.touched
        batches = [buffer.sample(300), *itertools.islice(buffer.prefetch(300), 3)]
        assert len(simulator.machine.uploads) >= 4
        for batch in batches:
            assert batch.obs.device == torch.device("sim:1")
            assert batch.obs.cpu().unique().tolist() == [*range(20)]
            assert torch.equal(batch.obs.cpu() + 1, batch.next_obs.cpu())
        assert simulator.machine.touched == {1}


@pytest.mark.filterwarnings("ignore:obsbuf")
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_reads_are_the_model(seed):
    rng, n_step, sampler = np.random.default_rng(seed), 1 + seed, Prioritized(1.0, 1.0, eps=0)
    options = {"num_envs": 3, "n_step": n_step, "sampler": sampler if seed else None}
    with make(39, **reads_model.DECLARED, **options) as shards:
        episodes = reads_model.fill(shards, rng, 3, 13, 50, prioritized=bool(seed))
        reads_model.Checker(shards, [(episodes, 1)], n_step, rng).run(12, by_index=False)

        near = ReplayBuffer(14, **reads_model.DECLARED, n_step=n_step)
        others = reads_model.fill(near, rng, 1, 14, 20, first_serial=10**6)
        mixture, shares = Mixture({shards: 1, near: 1}), [(episodes, 0.5), (others, 0.5)]
        reads_model.Checker(mixture, shares, n_step, rng).run(4, by_index=False)
        batch = mixture.sample(8)
        if seed:
            mixture.update_priorities(batch.index, batch.reward.abs())
        for call in (mixture.get, mixture.extent, lambda index: mixture.shift(index, 1)):
            with pytest.raises(ValueError, match=r"ShardedReplayBuffer.*cannot be read by index"):
                call(batch.index)
        with pytest.raises(ValueError, match="has no sequences"):
            mixture.sample_sequences(2, 2)


def test_a_row_that_is_not_kept_reaches_its_shard_as_a_cut():
    with make() as buffer:
        count_up(writer := buffer.writer([0]), range(3))
        writer.flush()
        with pytest.raises(ValueError, match="from_start"):
            buffer.sample(1, from_start=True)
        writer.add([3], [3], [1.0], [4], [False], [False], keep=[False])
        writer.flush()
        assert (
            buffer.sample(2, read={"obs": range(3)}, from_start=True).obs.tolist()
            == [[0, 1, 2]] * 2
        )


def test_a_new_writers_first_row_that_is_not_kept_counts_as_the_reset_row():
    with make(autoreset_mode="NextStep") as buffer:
        with buffer.writer([0]) as writer:
            writer.add([0], [0], [1.0], [1], [True], [False])
        with buffer.writer([0]) as writer:
            writer.add([1], [9], [0.0], [1], [False], [False], keep=[False])
            count_up(writer, [1])
        assert stored(buffer, 0) == [0, 1]
