"""No value is rounded and no option ignored without a word, and advice can be followed."""

import json

import gymnasium
import numpy as np
import pytest

from obsbuf import (
    ContractError,
    DemoError,
    Demos,
    DTypeError,
    Field,
    Mixture,
    ReplayBuffer,
    Schema,
    ShapeError,
    StructureError,
    convert,
)
from obsbuf._datasets import sampling
from obsbuf._datasets.options import Options
from tests.demos.files import demo, jpeg, maniskill, robomimic, run, trajectory, write
from tests.support import assert_same

COUNT = Field((), "int64")


def rewarded(path, rewards):
    return write(path, {"traj_0": trajectory(0, len(rewards)) | {"rewards": np.array(rewards)}})


def buffer_for(demos, **options):
    declared = {"obs": demos.schema, "action": demos.action_schema}
    return ReplayBuffer(99, **declared, device=None, seed=0, **options)


@pytest.mark.parametrize("kept", [0, 1 << 20])
@pytest.mark.parametrize("reward", [1e300, 2**24 + 1])
def test_a_reward_that_float32_cannot_hold_is_refused(tmp_path, monkeypatch, reward, kept):
    monkeypatch.setattr(sampling, "_KEPT_BYTES", kept)
    demos = Demos.open(rewarded(tmp_path / "a.h5", [reward] * 3), device=None)
    for read in (
        lambda: demos.sample(1),
        lambda: demos.sample_sequences(1, 2),
        lambda: demos.dataset()[0],
        lambda: Mixture({demos: 1}).sample(1),
    ):
        with pytest.raises(DTypeError, match=r"^reward: .*`extend` into a buffer") as caught:
            read()
        assert "lossy" not in str(caught.value)
    buffer = buffer_for(demos, reward=Field((), "float64"))
    buffer.extend(demos)
    assert buffer.sample(1).reward.item() == demos[0].reward[0] == reward


@pytest.mark.parametrize("rewards", [[0.1, -np.inf, np.nan], [2**24, -3, 2**40], [True, False]])
def test_other_rewards_arrive_as_float32(tmp_path, rewards):
    demos = Demos.open(rewarded(tmp_path / "a.h5", rewards), device=None, seed=0)
    for batch in (demos.sample(9), demos.sample_sequences(9, 2, pad=True)):
        assert_same(batch.reward, np.array(rewards, "f4")[batch.index])


def test_constants_and_exported_attributes_are_not_rounded(tmp_path):
    path = robomimic(tmp_path / "a.h5", demo(0, 2))
    for reward in (2**24 + 1, np.int64(2**60 + 1), 10**400):
        with pytest.raises(DemoError, match="float32"):
            Demos.open(path, reward=reward)
    assert Demos.open(path, reward=2**24)[0].reward.tolist() == [2**24] * 2
    seeds = [2**60 + 1, 0.5]
    maniskill(tmp_path / "b.h5").with_suffix(".json").write_text(json.dumps({"seeds": seeds}))
    convert(tmp_path / "b.h5", tmp_path / "c.h5", to="robomimic")
    assert json.loads(Demos.open(tmp_path / "c.h5").metadata["seeds"]) == seeds


@pytest.mark.parametrize(("value", "can_round"), [(200, True), (0.5, False)])
def test_rounding_to_uint8_is_advised_only_after_a_look_at_the_values(tmp_path, value, can_round):
    path = robomimic(tmp_path / "a.h5", demo(0, 4, obs=np.full((4, 8, 8, 3), value, "f4")))
    field = Field("H=8 W=8 C=3", "uint8")
    with pytest.raises(DTypeError, match=f'Declare "float32".*from {value} to {value}') as caught:
        Demos.open(path, obs=field)
    (schema := tmp_path / "schema.json").write_text(Schema(field).to_json())
    said = run("inspect", path, "--schema", schema).stderr
    assert ("lossy=True" in str(caught.value), '"lossy": true' in said) == (can_round, can_round)
    assert "lossy=" not in said


def test_a_fix_names_only_what_a_reader_of_files_can_say(tmp_path):
    obs = {"one": np.ones(2), "stack": np.ones((2, 5, 3)), "rgba": np.ones((2, 8, 9, 4), "u1")}
    path = robomimic(tmp_path / "a.h5", demo(0, 2, obs=obs))
    for name, shape in {"one": "2", "stack": "3"}.items():
        with pytest.raises(ShapeError, match="Declare that shape"):
            Demos.open(path, fields={"": name}, obs=Field(shape, "float64"))
    schema = tmp_path / "schema.json"
    schema.write_text(Schema({"rgba": Field("C=3 H=8 W=9", "uint8")}).to_json())
    assert 'with "unknown": "ignore"' in run("inspect", path, "--schema", schema).stderr
    said = run("inspect", path, "--schema", schema, "--field", "rgba").stderr
    assert '"source": "H W C=4"' in said
    episode = demo(0, 2, obs=np.ones(2, "u1"), next_obs=np.full(2, 0.5))
    with pytest.raises(DTypeError, match="next_obs takes that of obs"):
        Demos.open(robomimic(tmp_path / "b.h5", episode)).sample(1)


def test_extend_gives_each_source_a_fix_of_its_own(tmp_path):
    buffer = ReplayBuffer(9, obs=Field("1", "float64"), action=Field("1", "float64"))
    path = robomimic(tmp_path / "a.h5", {"actions": np.ones((3, 1)), "states": np.ones((3, 1))})
    fills = {"reward": 0.0, "terminated": False, "truncated": False}
    with pytest.raises(StructureError, match="fields="):
        buffer.extend(Demos.open(path), **fills)
    buffer.extend(Demos.open(path, fields={"": "extras/states"}), **fills)
    assert len(buffer) == 2
    with pytest.raises(ContractError, match="Put it in the steps"):
        buffer.extend({"first": [True]}, terminated=True)
    with pytest.warns(UserWarning, match="nothing was added"):
        buffer.extend(Demos.open(robomimic(tmp_path / "b.h5", demo(0, 1))), **fills)


def test_a_last_flag_that_no_transition_has_is_a_warning(tmp_path):
    path = robomimic(tmp_path / "a.h5", demo(0, 3))
    options = {"reward": 0.0, "terminated": "last", "truncated": False}
    for use in (
        lambda demos: demos.sample(1),
        lambda demos: demos.sample_sequences(1, 2),
        lambda demos: demos.dataset(),
        lambda demos: buffer_for(demos).extend(demos),
        lambda _: convert(path, tmp_path / "b.h5", **options),
    ):
        with pytest.warns(UserWarning, match="drop_last=True") as said:
            use(Demos.open(path, **options))
        assert [each.filename for each in said] == [__file__]
    assert Demos.open(path, seed=0, **options).sample(50, next_obs=False).terminated.any()
    batch = Demos.open(path, drop_last=True, device=None, seed=0, **options).sample(50)
    assert_same(batch.terminated, batch.action[:, 0] == 1)
    assert "terminated is set on last steps" in run("inspect", tmp_path / "b.h5").stdout


def test_drop_last_applies_to_observations_that_fields_make(tmp_path):
    path = robomimic(tmp_path / "a.h5", {"actions": np.arange(3.0), "states": np.arange(3.0)})
    (episode,) = Demos.open(path, fields={"": "extras/states"}, drop_last=True, terminated="last")
    assert (episode.obs.tolist(), episode.terminated.tolist()) == ([0, 1, 2], [False, True])


@pytest.mark.parametrize(
    ("has_all", "options"),
    [
        (True, {"reward": 0.0}),
        (True, {"terminated": False}),
        (True, {"truncated": "last"}),
        (True, {"fields": {}}),
        (False, {"dones": "terminated"}),
        (False, {"gamma": 0.5}),
    ],
)
def test_an_option_without_effect_is_a_warning(tmp_path, has_all, options):
    path = maniskill(tmp_path / "a.h5") if has_all else robomimic(tmp_path / "a.h5", demo(0, 2))
    (name,) = options
    with pytest.warns(UserWarning, match=f"{name} has no effect"):
        assert f"{name} has no effect" in Demos.open(path, **options).warnings[0]
    if name != "gamma":
        with pytest.warns(UserWarning, match=f"{name} has no effect"):
            convert(path, tmp_path / "b.h5", **options)


def test_the_commands_say_once_what_has_no_effect(tmp_path, recwarn):
    path, picture = maniskill(tmp_path / "a.h5"), tmp_path / "a.png"
    assert run("convert", path, tmp_path / "b.h5", "--reward", 1).stderr.count("no effect") == 1
    assert "--episode has no effect" in run("inspect", path, "--episode", 1).stdout
    assert run("inspect", path, "--sheet", picture, "--video", picture).exit_code == 2
    assert run("inspect", path, "--successful-by", "").exit_code == 2
    assert not [each for each in recwarn if each.category is UserWarning]


@pytest.mark.parametrize("value", ["false", (1, 7), 2, np.ones(2, bool)])
def test_a_switch_takes_only_bools(tmp_path, value):
    demos = Demos.open(path := maniskill(tmp_path / "a.h5"), successful=np.True_, skip_bad=0)
    for call in (
        lambda: demos.sample(1, next_obs=value),
        lambda: demos.sample_sequences(1, 2, pad=value),
        lambda: demos.dataset(2, pad=value),
        lambda: convert(path, tmp_path / "b.h5", force=value),
    ):
        with pytest.raises(TypeError, match="expected True or False"):
            call()
    assert (len(demos.dataset(2, pad=np.True_)), len(demos.dataset(2, pad=0))) == (9, 7)


def test_subfolders_that_are_passed_over_are_named(tmp_path):
    for name in ("top/a.h5", "top/day2/run/b.h5", "top/.trash/c.h5"):
        maniskill(tmp_path / name)
    (tmp_path / "top/videos").mkdir()
    with pytest.warns(UserWarning, match=r"subfolders are not read.*: day2\.$"):
        assert len(Demos.open(tmp_path / "top")) == 3
    both = Demos.open([tmp_path / "top", tmp_path / "top/day2/run"])
    assert (len(both), "subfolders" in str(both.warnings)) == (6, False)
    with pytest.raises(DemoError, match="Some are in: top"):
        Demos.open(tmp_path)


def test_lines_of_a_mapping_that_come_to_nothing_are_noted(tmp_path):
    frames = np.stack([jpeg(np.zeros((8, 8, 3), "u1"))] * 2)
    path = write(tmp_path / "a.h5", {"u": np.ones(2), "r": np.ones(2), "cam": frames, "o": {}})
    text = 'action = "u"\njpeg = ["cam"]\nobs = "o"\n[extras]\nreward = "r"'
    (mapping := tmp_path / "map.toml").write_text(text)
    said = "\n".join(Demos.open(path, mapping=mapping).warnings)
    for note in ("above [extras]: reward", "empty group: o", "name it in obs too: cam"):
        assert note in said
    with pytest.raises(DemoError, match="mapping: expected a name"):
        Demos.open(path, mapping="")


def test_arguments_cannot_be_assigned(tmp_path):
    demos = Demos.open(maniskill(tmp_path / "a.h5"))
    for name in ("source", "device", "gamma", "seed", "schema", "steps", *Options.__annotations__):
        with pytest.raises(AttributeError):
            setattr(demos, name, None)
    with pytest.raises(AttributeError):
        demos.dataset(2).length = 3


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: {"a": x, "b": (x,)}, lambda x: (x, x)])
def test_a_saved_buffers_extras_come_back(tmp_path, nest):
    old = ReplayBuffer(9, obs=COUNT, action=COUNT, extras=nest(COUNT))
    for step in range(4):
        old.add([step], [step], [1.0], [step + 1], [step == 1], [False], extras=nest([-step]))
    old.save(tmp_path / "a.h5")
    convert(tmp_path / "a.h5", tmp_path / "b.h5")
    for demos in map(Demos.open, (tmp_path / "a.h5", tmp_path / "b.h5")):
        (new := buffer_for(demos, extras=nest(COUNT))).extend(demos)
        batch = new.sample(30)
        assert_same(batch.extras, nest(-batch.action))
    (new := buffer_for(demos, extras=nest(COUNT))).extend(demos, extras=nest(5))
    assert_same(new.sample(1).extras, nest(np.array([5])))
    with pytest.raises(StructureError, match=r"extras/other: .*Pass extras="):
        buffer_for(demos, extras={"other": COUNT}).extend(demos)


def test_a_saved_buffers_dict_of_rewards_comes_back(tmp_path):
    reward = {"task": Field((), "float64"), "cost": Field("2", "float32")}
    old = ReplayBuffer(9, obs=COUNT, action=COUNT, reward=reward)
    old.add([0], [0], {"task": [0.5], "cost": [[1, 2]]}, [1], [True], [False])
    old.save(tmp_path / "a.h5")
    demos = Demos.open(tmp_path / "a.h5", device=None)
    (new := buffer_for(demos, reward=reward)).extend(demos)
    for found in (demos[0], demos.sample(1), new.sample(1)):
        assert {k: v.tolist() for k, v in found.reward.items()} == {"task": [0.5], "cost": [[1, 2]]}


def test_force_is_not_advised_where_the_output_was_left_out(tmp_path):
    days = [robomimic(tmp_path / f"day{day}.hdf5", demo(day, 2)) for day in (1, 2)]
    converted = [tmp_path / f"converted{day}.h5" for day in (1, 2)]
    for pair in zip(days, converted, strict=True):
        convert(*pair)
    (sidecar := tmp_path / "day1.json").write_text("{}")
    for paths in (days, converted, days[:1] * 2, [days[0], sidecar], [days[0], tmp_path]):
        result = run("convert", *paths)
        assert (result.exit_code, "force" in result.stderr.split(": ")[-1]) == (2, False)
        assert "looks like an input" in result.stderr
    for to in ("obsbuf", "robomimic", "minari"):
        arguments = maniskill(tmp_path / "a.h5"), tmp_path / f"{to}-v0", "--to", to
        run("convert", *arguments)
        assert "--force" in run("convert", *arguments).stderr
        assert run("convert", *arguments, "--force").exit_code == 0


class Misdeclared(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Box(0, 9, (2,), np.uint8)

    def reset(self, **options):
        return np.full(2, 0.5), {}


gymnasium.register("Misdeclared-v0", Misdeclared)


def test_collect_gives_fixes_that_a_command_line_can_apply():
    said = run("collect", f"{__name__}:Misdeclared-v0", "--envs", 1).stderr
    assert said.endswith("`obsbuf check` lists where they do not.\n")
    said = run("collect", "CartPole-v1", "--envs", 1, "--steps", 10**15).stderr
    assert said.endswith("\nLower --steps.\n")
