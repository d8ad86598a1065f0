import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import FrameStackObservation

from obsbuf import DTypeError, Field, ReplayBuffer, Schema, VectorEnv, with_final_obs
from tests.support import random_values

SERIAL = Field((), "int64")
NO = [False]


def stacked(capacity, field, **options):
    return ReplayBuffer(capacity, obs=field, action=SERIAL, device=None, seed=0, **options)


@pytest.mark.core
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "int64"])
@pytest.mark.parametrize(
    ("shape", "history", "axis", "order"),
    [
        ("T=4 H=70 W=83", "T", 0, None),
        ("C=12 H=9 W=40", ("C", 4), 0, (1, 2, 0)),
        ("T=4 C=3 H=9 W=40", "T", 0, (0, 2, 3, 1)),
        ("H=70 W=83 C=4", "C", 2, None),
        ("H=70 W=83 C=4", "C", 2, (2, 0, 1)),
        ("H=9 W=40 C=12", ("C", 4), 2, None),
        ("2 T=20 3", "T", 1, None),
        ("5 T=20", "T", 1, None),
        ("X=68", ("X", 4), 0, None),
    ],
)
def test_frames_are_shared_wherever_their_axis_is(shape, history, axis, order, dtype, tmp_path):
    field = Field(shape, dtype, history=history)
    depth = field.shape[axis] if isinstance(history, str) else history[1]
    frame = tuple(size // depth if i == axis else size for i, size in enumerate(field.shape))
    frames = random_values(np.random.default_rng(0), (30 + depth, *frame), dtype)
    stacks = np.stack([np.concatenate(frames[t : t + depth], axis) for t in range(31)])
    given = np.ascontiguousarray(stacks.transpose(0, *np.add(order, 1))) if order else stacks
    buffer = stacked(12, field)
    empty = buffer.nbytes
    for t in range(30):
        buffer.add(given[t : t + 1], [t], [0], given[t + 1 : t + 2], NO, NO)
    assert buffer.nbytes - empty <= depth * (frames[0].nbytes + 72)  # only the very first stack

    buffer.save(tmp_path / "saved.h5")
    for batch in (buffer.sample(200), ReplayBuffer.load(tmp_path / "saved.h5").sample(200)):
        assert set(batch.action) == set(range(18, 30))
        assert batch.obs.tobytes() == stacks[batch.action].tobytes()
        assert batch.next_obs.tobytes() == stacks[batch.action + 1].tobytes()


@pytest.mark.parametrize("padding", ["zero", "reset"])
def test_real_atari_stacks_come_back_exactly_at_one_frame_a_step(padding):
    def make():
        env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1, max_episode_steps=400)
        env = gymnasium.wrappers.MaxAndSkipObservation(env, 4)
        env = gymnasium.wrappers.GrayscaleObservation(env)
        return FrameStackObservation(env, 4, padding_type=padding)

    with VectorEnv([make], num_workers=1) as envs:
        buffer = stacked(600, Schema.of(envs.single_observation_space, history=True))
        (obs, _), kept = envs.reset(seed=0), []
        for t in range(700):
            new_obs, reward, terminated, truncated, info = envs.step(envs.action_space.sample())
            next_obs = with_final_obs(new_obs, info)
            buffer.add(obs, [t], reward, next_obs, terminated, truncated)
            kept.append((hash(obs.tobytes()), hash(next_obs.tobytes())))
            obs = new_obs
    batch = buffer.sample_sequences(1, 600)
    rows = zip(batch.obs[0], batch.next_obs[0], strict=True)
    assert [(hash(old.tobytes()), hash(new.tobytes())) for old, new in rows] == kept[100:]
    assert batch.first.sum() == 6
    assert buffer.nbytes < 1.03 * 600 * 210 * 160


@pytest.mark.filterwarnings("ignore:obsbuf")
def test_data_that_never_repeats_fills_the_capacity_and_then_takes_no_more():
    buffer, rng, sizes = (
        stacked(50, Field("T=4 100", "uint8", history="T")),
        np.random.default_rng(0),
        [],
    )
    steps = random_values(rng, (300, 2, 1, 4, 100), "uint8")
    for t, (obs, next_obs) in enumerate(steps):
        buffer.add(obs, [t], [0], next_obs, NO, NO)
        sizes.append(buffer.nbytes)
    batch = buffer.sample(2000)
    assert set(batch.action) == set(range(250, 300))
    assert np.array_equal(np.stack([batch.obs, batch.next_obs], 1), steps[batch.action, :, 0])
    assert sizes[60] == sizes[-1]


def test_a_field_that_jumps_does_not_cost_the_others_their_sharing():
    buffer = stacked(100, {"image": Field("10000", "uint8"), "noise": SERIAL})
    image = np.ones((1, 10_000), np.uint8)
    with pytest.warns(UserWarning, match="keeps differing"):  # noqa: PT031
        for t in range(100):
            buffer.add(
                {"image": image, "noise": [t]}, [t], [0], {"image": image, "noise": [-t]}, NO, NO
            )
    assert buffer.nbytes < 1.05 * 100 * 10_000


def test_a_value_out_of_range_in_any_frame_is_refused():
    buffer, good = stacked(4, Field("T=3 2", "uint8", history="T")), np.ones((1, 3, 2), int)
    for place in np.ndindex(2, 1, 3, 2):
        pair = np.stack([good, good])
        pair[place] = 256
        with pytest.raises(DTypeError):
            buffer.add(pair[0], [0], [0], pair[1], NO, NO)
    assert len(buffer) == 0


@pytest.mark.parametrize(
    ("shape", "axis", "advice"),
    [
        ("4 5 6", 0, "Field('T=4 5 6', 'uint8', history='T')"),
        ("C=12 H=5 W=6", 0, "Field('C=12 H=5 W=6', 'uint8', history=('C', 4))"),
        ("H=5 W=6 C=4", 2, "Field('H=5 W=6 C=4', 'uint8', history='C')"),
    ],
)
def test_an_undeclared_stack_gets_one_warning_with_its_declaration(shape, axis, advice):
    field = Field(shape, "uint8")
    buffer, rng = stacked(100, {"camera": field}), np.random.default_rng(0)
    frames = np.split(random_values(rng, (300, *field.shape), "uint8"), 4, 1 + axis)[0]
    stacks = [{"camera": np.concatenate(frames[t : t + 4], axis)[None]} for t in range(296)]
    with pytest.warns(UserWarning, match="obs/camera keeps shifting") as caught:  # noqa: PT031
        for t in range(295):
            buffer.add(stacks[t], [t], [0], stacks[t + 1], NO, NO)
    assert [(advice in str(each.message), each.filename) for each in caught] == [(True, __file__)]


def test_pictures_that_stand_still_or_flicker_get_no_warning(recwarn):
    buffer = stacked(100, {"still": Field("4 5", "uint8"), "flicker": Field("4 5", "uint8")})
    for t in range(100):
        old, new = (
            {"still": np.ones((1, 4, 5), int), "flicker": np.full((1, 4, 5), t + i)} for i in (0, 1)
        )
        buffer.add(old, [t], [0], new, NO, NO)
    assert not recwarn
