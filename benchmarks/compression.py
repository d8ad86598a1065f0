"""`compress=True` on real frames: its memory, and its speed beside other buffers."""

import dataclasses
import functools
import itertools

import gymnasium
import h5py
import numpy as np
import torch

from benchmarks.contenders import Contender, race_call, with_obsbuf, with_sb3
from benchmarks.results import ROOT, CannotRun, Figure, Row, aim, faster, within
from benchmarks.timing import bytes_per_step, race, sized
from benchmarks.workloads import ACTION, ATARI, Workload
from obsbuf import Field, ReplayBuffer
from obsbuf._replay.pieces import runs_to_export
from obsbuf._steps.frames import decompress

GAMES = "Pong Breakout SpaceInvaders MsPacman Seaquest Qbert BeamRider Enduro".split()  # noqa: SIM905
FRAME, UNCOMPRESSED = "one frame", "without `compress`"
CAMERAS = {
    "ManiSkill": ("maniskill3/pickcube_rgbd.h5", "traj_{}/obs/sensor_data/base_camera/rgb"),
    "robomimic": ("robomimic/lift_image.hdf5", "data/demo_{}/obs/agentview_image"),
}
_PLAYED_STEPS, _TIMED_STEPS = sized(4096, 40), sized(128, 20)


@functools.cache
def played(game, steps=_PLAYED_STEPS):
    """Random play, as DQN sees it: (obs, next_obs, whether the episode ended)."""
    import ale_py

    gymnasium.register_envs(ale_py)
    env = gymnasium.make(f"ALE/{game}-v5", frameskip=1, repeat_action_probability=0.0)
    env = gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(env), 4)
    env.action_space.seed(0)
    obs, rows = env.reset(seed=0)[0], []
    for _ in range(steps):
        next_obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        rows.append((obs, next_obs, terminated or truncated))
        obs = env.reset()[0] if rows[-1][2] else next_obs
    return rows


def filled(field, rows, steps, envs=1, **options):
    """Every env goes round the same rows."""
    buffer = ReplayBuffer(steps, obs=field, action=Field((), "int64"), num_envs=envs, **options)
    zeros, every = np.zeros(envs, np.int64), lambda value: np.array(value)[None].repeat(envs, 0)
    rows = [*rows[:-1], (*rows[-1][:2], True)]
    for obs, next_obs, ended in itertools.islice(itertools.cycle(rows), steps // envs):
        buffer.add(every(obs), zeros, zeros, every(next_obs), every(ended), zeros)
    return buffer


def _memory(field, rows, compress=True, steps=10 * _PLAYED_STEPS):
    return bytes_per_step(lambda: filled(field, rows, steps, 2, compress=compress), steps)


def compressed_memory():
    stack, frame = ATARI.schema, {FRAME: Figure(84 * 84)}
    sizes = {game: _memory(stack, played.__wrapped__(game)) for game in GAMES}
    for game, size in sizes.items():
        yield Row(f"memory per step, {game}", {"obsbuf": size} | frame, [], "B", [FRAME])
    mean = Figure(float(np.exp(np.log([size.median for size in sizes.values()]).mean())))
    goals = [faster(12, FRAME), aim(faster(20, FRAME))]
    yield Row("the geometric mean of those", {"obsbuf": mean} | frame, goals, "B", [FRAME])

    noise = np.random.default_rng(0).integers(0, 256, (1004, 84, 84), np.uint8)
    rows = [(noise[t : t + 4], noise[t + 1 : t + 5], False) for t in range(1000)]
    figures = {"obsbuf": _memory(stack, rows), UNCOMPRESSED: _memory(stack, rows, False)}
    yield Row("memory per step, noise", figures, [within(1.1, UNCOMPRESSED)], "B", [UNCOMPRESSED])


def compressed_cameras():
    for name, (path, dataset) in CAMERAS.items():
        if not (path := ROOT.parent / "shared/demos" / path).exists():
            raise CannotRun("the public demonstration files are not here")
        with h5py.File(path) as file:
            episodes = [file[dataset.format(number)][:] for number in range(3)]
        rows = [(e[t], e[t + 1], t + 2 == len(e)) for e in episodes for t in range(len(e) - 1)]
        height, width, _ = (frame := rows[0][0]).shape
        size = _memory(Field(f"C=3 H={height} W={width}", "uint8"), rows, steps=_PLAYED_STEPS * 2)
        figures = {"obsbuf": size, FRAME: Figure(frame.nbytes)}
        label = f"memory per step, a fixed camera of {name}"
        yield Row(label, figures, [faster(4, FRAME)], "B", [FRAME])


@dataclasses.dataclass(frozen=True)
class _Played(Workload):
    games: tuple = ()  # one for each env

    @functools.cache  # noqa: B019
    def episode(self, channels_last=False):
        """From well into each game."""
        rows = zip(*(played(g, 5 * _TIMED_STEPS)[-_TIMED_STEPS:] for g in self.games), strict=True)
        steps = [list(map(np.array, zip(*row, strict=True))) for row in rows]
        steps[-1][2][:] = True
        action, zeros = np.zeros((self.envs, *ACTION.shape), np.float32), np.zeros(self.envs, "f4")
        return [(obs, action, zeros, after, ended, zeros > 0) for obs, after, ended in steps]


def _with_extra_buffers(workload, method):
    from sb3_extra_buffers.compressed import CompressedReplayBuffer

    return with_sb3(workload, kind=CompressedReplayBuffer, compression_method=method)


def _with_torchrl(workload):
    """With zstd, which is its default only from Python 3.14, in place of the far slower zlib."""
    import zstandard
    from tensordict import TensorDict
    from torchrl.data import CompressedListStorage
    from torchrl.data import ReplayBuffer as TorchRLBuffer

    squeeze, expand = zstandard.ZstdCompressor(1), zstandard.ZstdDecompressor()
    storage = CompressedListStorage(
        workload.capacity,
        compression_fn=lambda tensor: squeeze.compress(tensor.numpy()),
        decompression_fn=lambda data, about: torch.frombuffer(
            bytearray(expand.decompress(data)), dtype=about["dtype"]
        ).view(about["shape"]),
    )
    buffer = TorchRLBuffer(storage=storage, batch_size=workload.batch)
    names = "obs", "action", "reward", "next_obs", "terminated"
    steps = [
        TensorDict(dict(zip(names, s[:5], strict=True)), workload.envs) for s in workload.episode()
    ]
    adds = [functools.partial(buffer.extend, step) for step in steps]
    return Contender(buffer, adds, buffer.sample).filled(workload)


def compressed_speed():
    own = {f.name: getattr(ATARI, f.name) for f in dataclasses.fields(ATARI)}
    for label, games in {"eight games": GAMES, "BeamRider": ["BeamRider"] * 8}.items():
        workload = _Played(**own, games=tuple(games))
        short = workload.holding(4_000)  # these two are slow to fill
        contenders = {
            "obsbuf": with_obsbuf(workload, compress=True),
            UNCOMPRESSED: with_obsbuf(workload),
            "SB3": with_sb3(workload),
            "compressed, sb3-extra-buffers zstd": _with_extra_buffers(short, "zstd1"),
            "compressed, sb3-extra-buffers LZ4": _with_extra_buffers(short, "lz4-block/0"),
            "compressed, TorchRL": _with_torchrl(short),
        }
        for call in ("add", "sample"):
            goals = [faster(1, "SB3")] + [faster(5, "compressed")] * (call == "sample")
            figures = race_call(call, contenders)
            yield Row(f"`{call}`, compressed, {label}", figures, goals, references=[UNCOMPRESSED])
        del contenders


def codecs():
    """Libraries on the same scheme: a key frame, then the XOR of each frame with the one before."""
    import lz4.block
    import zstandard

    frames = np.array([row[1][-1] for g in GAMES for row in played(g, 5 * _TIMED_STEPS)])
    frame, zeros = Field((84, 84), "uint8"), np.zeros(len(frames) - 1, np.int64)
    buffer = ReplayBuffer(len(frames), obs=frame, action=Field((), "int64"), compress=True)
    buffer.extend(frames[:-1], zeros, zeros, frames[1:], zeros, zeros)
    runs, layout = runs_to_export([1], [0], [len(zeros)]), buffer._settings.layout
    bases = dict.fromkeys(layout.tables, 0)
    (piece,) = buffer._open().export(runs, len(zeros), bases, at_once=True)
    ranges, encoded = piece["frames"].data.view(np.int64), piece["compressed"].data
    sizes = {"obsbuf": len(encoded)}
    decoders = {"obsbuf": functools.partial(decompress, frame, ranges, encoded, 0)}

    is_key = np.arange(len(frames)) % 16 == 0
    changes = frames ^ np.roll(frames, 1, 0) * ~is_key[:, None, None]

    def decode(expand, blocks, out=np.empty_like(frames)):  # noqa: B008
        for t, block in enumerate(blocks):
            change = np.ndarray((84, 84), np.uint8, expand(block))
            np.bitwise_xor(change, out[t - 1] if t % 16 else 0, out[t])

    for name, (squeeze, expand) in {
        "LZ4": (lz4.block.compress, lz4.block.decompress),
        "zstd 1": (zstandard.ZstdCompressor(1).compress, zstandard.ZstdDecompressor().decompress),
    }.items():
        blocks = list(map(squeeze, changes))
        sizes[name], decoders[name] = (
            sum(map(len, blocks)),
            functools.partial(decode, expand, blocks),
        )
    sizes = {name: Figure(size / len(frames)) for name, size in sizes.items()}
    yield Row("the codec alone: bytes per frame, eight games", sizes, unit="B")
    yield Row("the codec alone: decoding a frame", race(decoders, per=len(frames)))
