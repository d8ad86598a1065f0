import copy
import importlib.metadata
import runpy
import sys

import pytest
import torch

pytest.importorskip("rsl_rl")

from rsl_rl import algorithms
from rsl_rl.storage import RolloutStorage as Theirs
from tensordict import TensorDict

from obsbuf import DTypeError, Field, ShapeError, StructureError
from obsbuf.integrations.rsl_rl import CheckedEnv, RolloutStorage
from tests.integrations.robots import OURS, Reach, runner
from tests.test_values import ProxyArray

ENVS, STEPS = 5, 4
FITS_NO_COLUMN = torch.full((ENVS, 3, 4, 4), 2**24 + 1)  # neither uint8 nor 5.0.1's float32
VERSION = importlib.metadata.version("rsl-rl-lib")


class Mended(algorithms.PPO):
    """Takes the last value from a copy of the critic, whose state rsl_rl 5.0.1 would advance."""

    def compute_returns(self, obs):
        critic, self.critic = self.critic, copy.deepcopy(self.critic)
        super().compute_returns(obs)
        self.critic = critic


def trained(env, algorithm, **options):
    made = runner(env, algorithm, **options)
    made.learn(2, init_at_random_ep_len=True)
    made.learn(1)
    assert isinstance(made.alg.storage, RolloutStorage) == algorithm.startswith(OURS)
    return torch.cat([part.flatten() for part in made.alg.get_policy().state_dict().values()])


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("PPO", {"num_mini_batches": 7}),
        ("PPO", {"rnn": "lstm"}),
        ("PPO", {"rnn": "gru"}),
        ("Distillation", {"gradient_length": 5}),
        ("Distillation", {"gradient_length": 5, "rnn": "lstm"}),
    ],
)
@pytest.mark.slow
def test_one_seed_reaches_the_same_weights(algorithm, options):
    differs = VERSION == "5.0.1" and algorithm == "PPO" and "rnn" in options
    theirs = trained(Reach(), f"{__name__}:Mended" if differs else algorithm, **options)
    assert torch.equal(trained(CheckedEnv(Reach()), OURS + algorithm, **options), theirs)


def test_either_changed_line_cures_an_env_that_reuses_tensors():
    right = trained(Reach(), "PPO")
    assert not torch.equal(trained(Reach(reuses=True), "PPO"), right)
    assert torch.equal(trained(Reach(reuses=True), OURS + "PPO"), right)
    assert torch.equal(trained(CheckedEnv(Reach(reuses=True)), "PPO"), right)


@pytest.mark.slow
def test_ppo_learns():
    made = runner(CheckedEnv(Reach(64, keeps_final=True)), OURS + "PPO", learning_rate=0.01)
    made.learn(15)
    obs = made.env.get_observations()
    moves = made.get_inference_policy()(obs)
    assert torch.cosine_similarity(moves, -obs["policy"][:, :2]).mean() > 0.7


def state_of(model):
    return model.get_hidden_state() if model.is_recurrent else ()


@pytest.mark.parametrize("rnn", [None, "lstm"])
def test_a_timeout_bootstraps_from_the_final_observation(rnn):
    env = Reach(keeps_final=True)
    env.episode_length_buf[:3] = env.max_episode_length
    alg = runner(env, OURS + "PPO", rnn=rnn, gamma=0.5).alg
    with torch.no_grad():
        obs, rewards, dones, extras = env.step(alg.act(env.get_observations()))
        timed_out, twin = extras["time_outs"], copy.deepcopy(alg.critic)
        expected = rewards + 0.5 * timed_out * copy.deepcopy(twin)(extras["final_obs"])[:, 0]
        extras["final_obs"]["policy"][~timed_out] = torch.nan
        logged = alg.process_env_step(obs, rewards, dones, extras)
        twin.reset(dones)
        torch.testing.assert_close(state_of(alg.critic), state_of(twin), rtol=0, atol=0)
    assert 0 < timed_out.sum() < env.num_envs
    torch.testing.assert_close(alg.storage.rewards[0, :, 0], expected)
    if VERSION.startswith("5."):
        assert logged is None
    else:
        assert torch.equal(logged["Training/mean_reward"], rewards)


@pytest.mark.parametrize("rnn", ["gru", "lstm"])
def test_the_last_value_leaves_a_recurrent_critic_as_it_was(rnn):
    alg = runner(env := Reach(), OURS + "PPO", rnn=rnn, steps=1, gamma=0.5).alg
    with torch.no_grad():
        obs, rewards, dones, extras = env.step(alg.act(env.get_observations()))
        alg.process_env_step(obs, rewards, dones, extras)
        twin = copy.deepcopy(alg.critic)
        alg.compute_returns(obs)
        torch.testing.assert_close(state_of(alg.critic), state_of(twin), rtol=0, atol=0)
        expected = rewards + 0.5 * (1 - dones) * twin(obs)[:, 0]
    torch.testing.assert_close(alg.storage.returns[0, :, 0], expected)


def transition(**changes):
    made, rand = Theirs.Transition(), torch.rand
    image = (rand(ENVS, 3, 4, 4) * 255).byte()
    made.observations = TensorDict({"policy": rand(ENVS, 3), "image": image}, [ENVS])
    made.actions, made.rewards, made.dones = rand(ENVS, 2), rand(ENVS), (rand(ENVS) < 0.3).long()
    made.values, made.actions_log_prob = rand(ENVS, 1), rand(ENVS)
    made.distribution_params = rand(ENVS, 2), rand(2).expand(ENVS, 2)
    made.hidden_states = (rand(2, ENVS, 6), rand(2, ENVS, 6)), rand(1, ENVS, 7)
    vars(made).update(changes)
    return made


def storage(kind=RolloutStorage):
    return kind("rl", ENVS, STEPS, transition().observations, [2])


def plain(batch):
    return vars(batch) | {"observations": dict(batch.observations)}


@pytest.mark.parametrize("name", ["mini_batch_generator", "recurrent_mini_batch_generator"])
def test_batches_are_rsl_rls_and_stay_so(name):
    pair, results = (storage(), storage(Theirs)), ([], [])
    for seed in range(2):
        steps = [transition() for _ in range(STEPS)]
        for each, batches in zip(pair, results, strict=True):
            with torch.inference_mode():
                for step in steps:
                    each.add_transition(step)
                each.advantages = each.values - each.rewards
            torch.manual_seed(seed)
            batches += map(plain, getattr(each, name)(3, 4))
            with pytest.raises(OverflowError):
                each.add_transition(steps[0])
            each.clear()
    assert len(results[0]) == 24
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "error", "path"),
    [
        ({"rewards": torch.ones(1)}, ShapeError, "rewards"),
        ({"actions": torch.ones(ENVS, 1)}, ShapeError, "actions"),
        ({"values": None}, StructureError, "values"),
        ({"distribution_params": None}, StructureError, "distribution_params"),
        ({"distribution_params": (torch.ones(2),)}, ShapeError, "distribution_params/0"),
        ({"hidden_states": (torch.ones(ENVS, 1, 6), None)}, ShapeError, "actor_state/0"),
        ({"observations": {"policy": torch.ones(ENVS, 3)}}, StructureError, "observations/image"),
        (
            {"observations": {"policy": torch.ones(ENVS, 3), "image": FITS_NO_COLUMN}},
            DTypeError,
            "observations/image",
        ),
    ],
)
def test_a_refused_transition_changes_nothing(changes, error, path):
    ours = storage()
    with pytest.raises(error) as caught:
        ours.add_transition(transition(**changes))
    assert caught.value.path == path
    assert (ours.step, ours.distribution_params, ours.saved_hidden_state_a) == (0, None, None)
    assert not ours.observations["policy"].any()
    for _ in range(2):
        ours.add_transition(transition())
    with pytest.raises(error):  # nor does it pass for the like of those two
        ours.add_transition(transition(**changes))
    assert ours.step == 2
    assert not ours.observations["policy"][2].any()


@pytest.mark.parametrize("change", ["rebind", "set_", "copy", "cast", "gradient", "new group"])
def test_a_change_between_steps_is_noticed(change):
    ours, step = storage(), transition()
    with torch.inference_mode():
        for _ in range(2):
            ours.add_transition(transition())
    if change == "rebind":
        ours.rewards = ours.rewards.clone()
    elif change == "set_":
        ours.rewards.set_(ours.rewards.clone())
    elif change == "copy":
        ours = copy.deepcopy(ours)
    elif change == "cast":
        step.rewards = step.rewards.double()[:, None]
    elif change == "gradient":
        step.rewards.requires_grad_()
    else:
        step.observations["more"] = step.actions
        with pytest.raises(StructureError, match="observations/more"):
            ours.add_transition(step)
        del step.observations["more"]
    step.dones = torch.tensor([0, 1, 2, 256, 0])
    ours.add_transition(step)
    assert ours.rewards[2].flatten().tolist() == step.rewards.flatten().tolist()
    assert ours.dones[2, :, 0].tolist() == [0, 1, 1, 1, 0]
    assert not ours.rewards.requires_grad


def test_no_row_of_an_earlier_rollout_is_trained_on():
    ours = storage()
    for _ in range(STEPS):
        ours.add_transition(transition())
    ours.clear()
    dones = torch.tensor([0, 1, 2, 256, 0])
    ours.add_transition(transition(hidden_states=(None, None), dones=dones))
    assert not ours.saved_hidden_state_c[0][0].any()
    assert ours.dones[0, :, 0].tolist() == [0, 1, 1, 1, 0]
    with pytest.raises(ValueError, match="of 4 steps, found 1"):
        ours.mini_batch_generator(2)


def test_what_is_not_supported_is_refused_at_construction():
    with pytest.raises(ValueError, match="found 'sac'"):
        RolloutStorage("sac", ENVS, STEPS, transition().observations, [2])
    nested = TensorDict({"policy": {"a": torch.ones(ENVS, 1)}}, [ENVS])
    with pytest.raises(StructureError, match=r"observations/policy: .* nested"):
        RolloutStorage("rl", ENVS, STEPS, nested, [2])
    with pytest.raises(StructureError, match="a field for each group"):
        CheckedEnv(Reach(), obs=Field("3", "float32"))
    with pytest.raises(StructureError, match="obs/extra"):
        CheckedEnv(Reach(), obs={"policy": Field("3", "float32")})


def test_the_wrapper_names_every_fault_of_a_step():
    env = CheckedEnv(inner := Reach())
    obs, rewards, dones, _ = inner.step(torch.zeros(6, 2))
    obs["policy"] = torch.zeros(6, 4)
    inner.step = lambda actions: (obs, rewards[:1], dones, {"time_outs": torch.zeros(6, 2)})
    with pytest.raises(ShapeError) as caught:
        env.step(torch.zeros(6, 2))
    assert [each.path for each in caught.value.errors] == ["obs/policy", "rewards", "time_outs"]
    with pytest.raises(ShapeError, match="actions"):
        env.step(torch.zeros(2))


def test_the_wrapper_conforms_declared_groups_and_forwards_attributes():
    inner, rgba = Reach(), (torch.rand(6, 8, 9, 4) * 255).byte()
    inner.get_observations = lambda: {"camera": rgba}
    extras = {"final_obs": {"camera": rgba}, "log": {"/x": 1.0}}
    inner.step = lambda actions: ({"camera": rgba}, torch.ones(6, 1), torch.ones(6).long(), extras)
    env = CheckedEnv(inner, obs={"camera": Field("C=3 H=8 W=9", "uint8", source="H W C=4")})
    obs, rewards, dones, given = env.step(torch.zeros(6, 2))
    expected = rgba[..., :3].permute(0, 3, 1, 2).clone()
    rgba.zero_()
    assert torch.equal(obs["camera"], expected)
    assert torch.equal(given["final_obs"]["camera"], expected)
    assert (rewards.shape, dones.dtype, given["log"]) == ((6,), torch.int64, {"/x": 1.0})
    env.episode_length_buf = lengths = torch.arange(6)
    assert inner.episode_length_buf is lengths is env.episode_length_buf


def test_the_wrapper_takes_isaac_labs_arrays():
    inner, place = Reach(), torch.rand(6, 3)
    inner.get_observations = lambda: {"policy": ProxyArray(place)}
    assert torch.equal(CheckedEnv(inner).get_observations()["policy"], place)


@pytest.mark.parametrize(
    ("name", "version"), [("rsl_rl_lib", "3.1.2"), ("rsl_rl_lib", "5.0.0"), ("rsl_rl", "1.0.2")]
)
def test_an_older_version_is_refused_at_import(name, version, tmp_path, monkeypatch):
    (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(ImportError, match=f"5.0.1 or later, found {version}"):
        runpy.run_path(sys.modules[CheckedEnv.__module__].__file__)


def test_a_missing_framework_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "rsl_rl", None)
    with pytest.raises(ImportError, match=r'pip install "obsbuf\[rsl-rl\]"'):
        runpy.run_path(sys.modules[CheckedEnv.__module__].__file__)
