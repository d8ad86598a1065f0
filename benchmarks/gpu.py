"""The jobs that need a GPU, which `python -m benchmarks.on_gpu` runs."""

import contextlib
import dataclasses
import functools
import itertools
import os

import numpy as np
import torch

import obsbuf
from benchmarks.contenders import installed, with_obsbuf, with_sb3
from benchmarks.gpu_storage import LOCOMOTION, RING, calls
from benchmarks.jobs import SIMULATE_VARIABLE
from benchmarks.results import CannotRun, Row, faster, within
from benchmarks.timing import overlap, race, sized
from benchmarks.workloads import ACTION, RGBD, CameraEnv
from obsbuf._device.outgoing import BatchTransfer
from obsbuf._device.transfer import staging_for
from obsbuf._memory.packing import Spec

IS_SIMULATED = bool(os.environ.get(SIMULATE_VARIABLE))
DEVICE = "sim:0" if IS_SIMULATED else "cuda:0"
CAMERAS = sized(RGBD, dataclasses.replace(RGBD, envs=2, batch=2, capacity=8))


@functools.cache
def _backend():
    if IS_SIMULATED:
        from tests.gpu import simulator

        simulator.install()
        return torch.sim
    if not torch.cuda.device_count():
        raise CannotRun("torch sees no GPU")
    return torch.cuda


def _finished(job, repeats=1):
    """Queues the job so many times, and waits for the GPU."""

    def run():
        for _ in range(repeats):
            job()
        _backend().synchronize(0)

    return run


def gpu_setup():
    """No rows: only whether the GPU works, and which it is."""
    _backend()
    torch.ones(1, device=DEVICE).cpu()
    return []


class Learner:
    """A small CNN on the `rgb` field."""

    def __init__(self):
        self.device = "cpu" if IS_SIMULATED else DEVICE  # the simulator has no backward pass
        first = sized(64, 2)
        layers = [torch.nn.Conv2d(6, first, 3, padding=1)]
        for width in (first, 2 * first, 4 * first):
            layers += [torch.nn.ReLU(), torch.nn.Conv2d(width, 2 * width, 3, stride=2)]
        self.network = torch.nn.Sequential(*layers).to(self.device)
        self.optimizer = torch.optim.SGD(self.network.parameters(), 1e-6)

    def _features(self, obs):
        return self.network(obs["rgb"].to(self.device) / 255).mean((2, 3))

    @torch.no_grad()
    def act(self, obs):
        return self._features(obs)[:, : ACTION.shape[0]].tanh().cpu().numpy()

    def learn(self, obs):
        self.optimizer.zero_grad()
        loss = self._features(obs).mean()
        loss.backward()
        self.optimizer.step()
        return loss


def _bandwidth():
    size, copies = int(2 * CAMERAS.batch * CAMERAS.obs_bytes), 10
    transfer = BatchTransfer(
        {"bytes": Spec((size,), np.dtype("uint8"))}, DEVICE, staging_for(DEVICE)
    )
    pinned = torch.ones(size, dtype=torch.uint8, pin_memory=not IS_SIMULATED)
    target, limit = torch.empty(size, dtype=torch.uint8, device=DEVICE), "bare pinned copy"
    jobs = {
        "obsbuf": _finished(lambda: transfer.send(lambda arrays: None)(), copies),  # no gather
        limit: _finished(lambda: target.copy_(pinned, non_blocking=True), copies),
    }
    figures = race(jobs, per=copies * size / 1e9)
    return Row("transfer of an `rgbd` batch", figures, [faster(0.9, limit)], "GB/s", [limit])


def gpu_transfer():
    _backend()
    yield _bandwidth()
    ours = with_obsbuf(CAMERAS, DEVICE)
    peers, absent = installed({"SB3": lambda: with_sb3(CAMERAS, DEVICE)})
    figures = race({n: _finished(each.sample) for n, each in ({"obsbuf": ours} | peers).items()})
    yield Row("`sample` to the GPU, `rgbd`", figures, [faster(3)] if peers else [], absent=absent)
    learner = Learner()

    def step(batch):  # as a loop that logs its loss; otherwise `sample` overlaps by itself
        learner.learn(batch.obs).item()

    yield overlap("`prefetch`, `rgbd`, behind a CNN step", ours, step, 0.9, steps=50)


def gpu_storage():
    _backend()
    repeats = sized(50, 1)
    for name, pair in calls(LOCOMOTION, DEVICE):
        figures = race({who: _finished(call, repeats) for who, call in pair.items()}, per=repeats)
        yield Row(f"GPU storage: {name}", figures, [within(1.5, RING)])


def _obsbuf_loop(workload, stack):
    envs = obsbuf.VectorEnv([CameraEnv] * workload.envs, obs=workload.schema, device=DEVICE)
    obs, _ = stack.enter_context(contextlib.closing(envs)).reset()
    buffer = with_obsbuf(workload, DEVICE).buffer

    def run(learner, steps):
        nonlocal obs
        for batch in itertools.islice(buffer.prefetch(workload.batch), steps):
            action = learner.act(obs)
            following, reward, terminated, truncated, info = envs.step(action)
            next_obs = obsbuf.with_final_obs(following, info)
            buffer.add(obs, action, reward, next_obs, terminated, truncated)
            obs = following
            learner.learn(batch.obs)

    return run


def _sb3_loop(workload, stack, kind):
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.utils import obs_as_tensor

    options = {"start_method": "fork"} if kind == "SubprocVecEnv" else {}
    envs = vec_env.VecTransposeImage(getattr(vec_env, kind)([CameraEnv] * workload.envs, **options))
    obs = stack.enter_context(contextlib.closing(envs)).reset()
    buffer = with_sb3(workload, DEVICE).buffer

    def run(learner, steps):
        nonlocal obs
        for _ in range(steps):
            action = learner.act(obs_as_tensor(obs, DEVICE))
            following, reward, done, infos = envs.step(action)
            next_obs = {k: v.copy() for k, v in following.items()} if done.any() else following
            for env in np.flatnonzero(done):
                for key, value in infos[env]["terminal_observation"].items():
                    next_obs[key][env] = value
            buffer.add(obs, next_obs, action, reward, done, infos)
            obs = following
            learner.learn(buffer.sample(workload.batch).observations)

    return run


def gpu_loop():
    """Act, step the envs, add, sample and learn, with one learner for every side."""
    _backend()
    workload, steps = CAMERAS.holding(2_400), sized(25, 2)
    with contextlib.ExitStack() as stack:
        makers = {
            f"SB3, {kind}": functools.partial(_sb3_loop, workload, stack, kind)
            for kind in ("SubprocVecEnv", "DummyVecEnv")
        }
        loops, absent = installed(makers)  # first, so that its workers fork before CUDA starts
        loops["obsbuf"] = _obsbuf_loop(workload, stack)
        learner = Learner()
        jobs = {n: _finished(functools.partial(run, learner, steps)) for n, run in loops.items()}
        figures = race(jobs, 5, per=steps * workload.envs)
    yield Row("a whole loop: `rgbd` envs, buffer and CNN", figures, [], "steps/s", absent=absent)
