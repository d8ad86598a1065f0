"""The adapters for rsl_rl, Isaac cameras, garage and ManiSkill2-Learn.

Only rsl_rl installs, so the others stand beside the NumPy or torch calls that they replace.
"""

import collections
import contextlib
import functools
import io

import numpy as np
import torch

from benchmarks.results import Row, faster
from benchmarks.timing import bytes_per_step, race, sized
from obsbuf.integrations.garage import PathBuffer
from obsbuf.integrations.isaac import batch_cameras
from obsbuf.integrations.maniskill_learn import ReplayMemory

ROUNDS = 7


def rsl_rl():
    from rsl_rl.storage import RolloutStorage as Theirs
    from tensordict import TensorDict

    from obsbuf.integrations.rsl_rl import CheckedEnv, RolloutStorage
    from tests.integrations.robots import OURS, Reach, runner

    def fill(storage, step):
        storage.clear()
        with torch.inference_mode():
            for _ in range(24):
                storage.add_transition(step)

    def read(storage):
        collections.deque(storage.mini_batch_generator(4, 5), 0)

    for name, envs, shape in (("state", 4096, (48,)), ("images", 32, (3, 64, 64))):
        step = Theirs.Transition()
        step.observations = TensorDict({"policy": torch.rand(envs, *shape)}, [envs])
        step.actions, step.values = torch.rand(envs, 12), torch.rand(envs, 1)
        step.rewards = step.actions_log_prob = torch.rand(envs)
        step.dones, step.distribution_params = torch.zeros(envs).long(), (step.actions,) * 2
        kinds = {"obsbuf": RolloutStorage, "rsl_rl": Theirs}
        pair = {key: kind("rl", envs, 24, step.observations, [12]) for key, kind in kinds.items()}
        for job, work in (("filling", functools.partial(fill, step=step)), ("5 epochs", read)):
            figures = race({key: functools.partial(work, s) for key, s in pair.items()}, ROUNDS)
            goals = [faster(1)] if job == "filling" else []
            yield Row(f"rsl_rl: {job}, {name}, 24×{envs:,}", figures, goals)

    made = functools.partial(runner, steps=24, hidden=(128, 128))
    runners = {
        "obsbuf": made(Reach(512, width=48), OURS + "PPO"),
        "with CheckedEnv too": made(CheckedEnv(Reach(512, width=48)), OURS + "PPO"),
        "rsl_rl": made(Reach(512, width=48), "PPO"),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        figures = race({key: functools.partial(r.learn, 1) for key, r in runners.items()}, ROUNDS)
    yield Row(
        "rsl_rl: a PPO iteration, 24×512", figures, [faster(1)], references=["with CheckedEnv"]
    )


def isaac():
    rgba = [torch.randint(256, (128, 128, 4), dtype=torch.uint8) for _ in range(16)]
    depth = [torch.rand(128, 128) for _ in range(16)]

    def by_hand():
        rgb = torch.stack(rgba)[..., :3].permute(0, 3, 1, 2).contiguous()
        return {"rgb": rgb, "depth": torch.stack(depth)[:, None]}

    ours = functools.partial(batch_cameras, rgb=rgba, depth=depth, device="cpu")
    torch.testing.assert_close(ours(), by_hand())
    figures = race({"obsbuf": ours, "torch": by_hand}, ROUNDS)
    yield Row("Isaac: 16 RGBA and depth images", figures)


def _sampled(columns, size, take):
    rows = np.random.randint(len(next(iter(columns.values()))), size=size)
    return {key: take(column, rows) for key, column in columns.items()}


def _race_sampling(job, sample, columns, size):
    takes = {"indexing": lambda column, rows: column[rows], "take": lambda c, r: c.take(r, 0)}
    peers = {name: functools.partial(_sampled, columns, size, take) for name, take in takes.items()}
    figures = race({"obsbuf": functools.partial(sample, size), **peers}, ROUNDS)
    return Row(job, figures)


def garage():
    rng = np.random.default_rng(0)
    for name, steps, width, dtype in (
        ("state", sized(200_000, 10_000), 17, "f8"),
        ("pixels", sized(10_000, 500), 28224, "u1"),
    ):
        obs = rng.integers(0, 255, (501, width)).astype(dtype)
        path = {"observations": obs[:-1], "next_observations": obs[1:]}
        path |= {"actions": rng.random((500, 6)), "rewards": rng.random((500, 1))}
        path["terminals"] = np.zeros((500, 1), bool)
        makers = {
            "obsbuf": functools.partial(_path_buffer, path, steps),
            "an array for each key": functools.partial(_path_columns, path, steps),
        }
        figures = {side: bytes_per_step(make, steps) for side, make in makers.items()}
        yield Row(f"garage: memory per step, {name}", figures, unit="B")
        buffer, columns = (make() for make in makers.values())
        job = f"garage: sampling 256, {name}"
        yield _race_sampling(job, buffer.sample_transitions, columns, 256)


def _path_buffer(path, steps):
    buffer = PathBuffer(steps)
    for _ in range(steps // 500):
        buffer.add_path(path)
    return buffer


def _path_columns(path, steps):
    return {key: np.tile(part, (steps // 500, 1)) for key, part in path.items()}


def maniskill_learn():
    shapes = {"rgb": ((6, 128, 128), "u1"), "depth": ((2, 128, 128), "f2"), "state": ((38,), "f4")}
    obs = {key: np.ones((100, *shape), dtype) for key, (shape, dtype) in shapes.items()}
    memory = ReplayMemory(sized(2000, 300))
    for _ in range(sized(20, 3)):
        memory.push_batch({"obs": obs, "next_obs": obs, "actions": np.ones((100, 7), "f4")})
    paths = ["actions", *(f"{name}/{key}" for name in ("obs", "next_obs") for key in obs)]
    columns = {path: memory[path] for path in paths}
    yield _race_sampling("ManiSkill2-Learn: sampling 256, RGB-D", memory.sample, columns, 256)
