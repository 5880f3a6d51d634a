import re
import shutil
from functools import partial
from pathlib import Path

import av
import gin
import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from safetensors.torch import save_file
from torch.utils._pytree import tree_leaves

from alf_ddp import InputError, load_policy
from alf_ddp.algorithms import Adam, DqnAlgorithm, LinearSchedule, SacAlgorithm
from alf_ddp.environments import KeepObservations, create_environment
from alf_ddp.policies import Scores
from alf_ddp.storage.model_file import StoredModel, load_model, save_model
from alf_ddp.training import TrainerConfig, train
from tests.commands import assert_same_run, metrics, run, train_gin, weights
from tests.envs import Counter, Dials, Mixed, OwnQNetwork
from tests.policies.conftest import RUNS


@pytest.mark.parametrize("name", RUNS)
def test_a_loaded_policy_repeats_the_last_evaluation_of_its_training(runs, name):
    scores = load_policy(runs / name).evaluate(5)
    assert scores.mean == pytest.approx(metrics(runs / name)[-1]["eval/average_return"], rel=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_the_exported_policy_gives_the_actions_of_the_loaded_one(runs, name):
    policy = load_policy(runs / name)
    policy.export("a policy.onnx")
    assert b"alf_ddp/" not in Path("a policy.onnx").read_bytes()
    session = onnxruntime.InferenceSession("a policy.onnx")
    names = [entry.name for entry in session.get_inputs()]
    for size in (1, 5):
        space = gymnasium.vector.utils.batch_space(policy.observation_space, size)
        space.seed(0)
        state = None
        theirs = [np.zeros_like(x, np.float32) for x in tree_leaves(policy.initial_state(size))]
        for _ in range(10):
            observation = space.sample()
            expected, state = policy.act(observation, state)
            inputs = dict(zip(names, [*tree_leaves(observation), *theirs], strict=True))
            action, *theirs = session.run(None, inputs)
            np.testing.assert_allclose(action, expected, rtol=0, atol=1e-5)
            assert all(policy.action_space.contains(row) for row in action)
            for ours, other in zip(tree_leaves(state), theirs, strict=True):
                np.testing.assert_allclose(other, ours, rtol=0, atol=1e-5)


class Recorded(gymnasium.Wrapper):
    def __init__(self, env, log):
        super().__init__(env)
        self._log = log

    def reset(self, **arguments):
        self._seen, info = self.env.reset(**arguments)
        return self._seen, info

    def step(self, action):
        self._log.append((self._seen, action))
        self._seen, *rest = self.env.step(action)
        return self._seen, *rest


@pytest.mark.parametrize(
    ("name", "env_name"),
    [
        ("gru-float64", "Pendulum-v1"),
        ("mixed", "tests.envs:Mixed-v0"),
        ("dials", "tests.envs:Dials-v0"),
    ],
)
def test_act_gives_the_actions_that_the_environment_gets_in_evaluation(runs, name, env_name):
    log, state = [], None
    recipe = create_environment(env_name, wrappers=[partial(Recorded, log=log)])
    policy = load_policy(runs / name, environment=recipe)
    assert policy.evaluate(1).lengths == [len(log)]
    for observation, expected in log:
        action, state = policy.act(observation, state)
        np.testing.assert_allclose(action, expected, rtol=0, atol=1e-6)
        assert (action.shape, action.dtype) == (expected.shape, expected.dtype)


def test_sampled_actions_differ_and_repeat_with_their_seed(runs):
    policy, observation = load_policy(runs / "td3"), np.zeros(3)
    assert len({policy.act(observation, greedy=False)[0].item() for _ in range(9)}) > 1
    greedy, sampled, again = (policy.evaluate(2, each).returns for each in (True, False, False))
    assert greedy != sampled == again != policy.evaluate(2, False, seed=1).returns


def test_an_observation_or_environment_that_does_not_fit_is_refused(runs):
    with pytest.raises(InputError, match=r"observation has the shape \(4,\)"):
        load_policy(runs / "lstm").act(np.zeros(4))
    with pytest.raises(InputError, match="The state is not that of 1"):
        load_policy(runs / "lstm").act(np.zeros(2), load_policy(runs / "lstm").initial_state(2))
    with pytest.raises(InputError, match="out of range"):
        load_policy(runs / "dials").act([0, 3])
    with pytest.raises(InputError, match="does not fit the type uint8"):
        load_policy(runs / "breakout").act(np.full((4, 84, 84), 0.9))
    with pytest.raises(InputError, match="was trained on Box"):
        load_policy(runs / "lstm", environment=create_environment("CartPole-v1")).evaluate()


def test_loading_leaves_the_callers_gin_bindings_and_generators_alone(runs):
    gin.bind_parameter("EncodingNetwork.fc_layer_params", (3,))
    before, generator = gin.config_str(), torch.get_rng_state()
    load_policy(runs / "lstm").evaluate(1)
    assert gin.config_str() == before
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_run_made_in_python_loads_and_repeats_with_each_of_its_optimizers():
    rates = [("actor", 0.1), ("critic", 0.2)]
    optimizers = {f"{part}_optimizer": Adam(lr=LinearSchedule(rate)) for part, rate in rates}
    config = TrainerConfig(algorithm_ctor=partial(SacAlgorithm, **optimizers), num_iterations=2)
    wrappers = [partial(KeepObservations, indices=[2, 0])]
    recipe = create_environment("Pendulum-v1", 2, None, {"max_episode_steps": 5}, wrappers)
    train(config, recipe, "run", device="cpu")
    assert load_policy("run").evaluate(2).lengths == [5, 5]
    train_gin("again", "run/config.gin")
    assert_same_run("again", "run", tolerance=0)


def test_gin_bindings_that_shaped_a_run_made_in_python_are_stored():
    gin.parse_config("ACTIVATION = 'elu'\nQNetwork.activation = %ACTIVATION\nAdam.lr = 0.1")
    config = TrainerConfig(algorithm_ctor=DqnAlgorithm, num_iterations=3)
    train(config, create_environment("CartPole-v1"), "run", device="cpu", threads_per_worker=1)
    assert isinstance(load_policy("run").algorithm.q.body.dense[1], torch.nn.ELU)
    train_gin("again", "run/config.gin")
    assert_same_run("again", "run", tolerance=0)


def test_own_classes_from_python_are_asked_for_when_they_are_needed():
    ctor = partial(DqnAlgorithm, q_network_ctor=OwnQNetwork)
    recipe = create_environment(None, 2, Counter)
    train(TrainerConfig(algorithm_ctor=ctor, num_iterations=1), recipe, "run", device="cpu")
    with pytest.raises(InputError, match="pass algorithm_ctor="):
        load_policy("run")
    with pytest.raises(InputError, match="do not fit the algorithm that algorithm_ctor makes"):
        load_policy("run", algorithm_ctor=DqnAlgorithm)
    policy = load_policy("run", algorithm_ctor=ctor)
    assert policy.act([1.0])[0] in (0, 1)
    with pytest.raises(InputError, match="pass environment="):
        policy.evaluate()
    assert load_policy("run", algorithm_ctor=ctor, environment=recipe).evaluate(2).mean == 15


def test_the_lines_that_the_error_suggests_let_the_commands_use_a_run_from_python():
    Path("my_module.py").write_text(
        "import gin\nfrom tests.envs import Counter\n\n"
        "@gin.configurable\nclass MyEnv(Counter): ...\n"
    )
    recipe = create_environment(None, 2, Counter)
    train(TrainerConfig(algorithm_ctor=DqnAlgorithm, num_iterations=1), recipe, "run", device="cpu")
    with pytest.raises(InputError) as refusal:
        load_policy("run").evaluate()
    lines = re.findall(r"'(import \w+|\w+ = @[\w.]+)'", str(refusal.value))
    config = Path("run/config.gin")
    config.write_text("\n".join([*lines, config.read_text()]))
    assert "15.00" in run("-m", "alf_ddp.evaluate", "--root_dir=run", "--num_episodes=2")


def test_a_model_without_spaces_takes_them_from_the_environment(runs):
    shutil.copytree(runs / "td3", "run")
    save_file(weights("run"), "run/model.safetensors.new", {"format_version": "1"})
    Path("run/model.safetensors.new").replace("run/model.safetensors")
    assert load_policy("run").act(np.ones(3)) == load_policy(runs / "td3").act(np.ones(3))


@pytest.mark.parametrize(
    "space",
    [
        Mixed.observation_space,
        Dials.action_space,
        spaces.Dict([("z", spaces.MultiBinary((2, 3))), ("a", spaces.Box(-np.inf, 3, ()))]),
        spaces.Box(np.array([-np.inf, 0]), np.array([1, np.inf]), dtype=np.float64),
    ],
)
def test_spaces_come_back_from_the_model_file(space):
    model = StoredModel(
        weights=torch.nn.Linear(1, 1).state_dict(),
        spaces=(space, Mixed.action_space),
        activations={},
        wrapper_state={},
        initial={},
        attributes={},
    )
    save_model(Path("model"), model)
    assert repr(load_model(Path("model")).spaces) == repr((space, Mixed.action_space))


def test_confidence_interval_by_hand():
    # The standard error is 2 / sqrt(3), and Student's factor for 2 degrees of freedom 4.3027.
    assert Scores([1, 3, 5], [1] * 3, [{}] * 3).interval == pytest.approx((-1.9683, 7.9683), 1e-4)
    assert "no confidence interval" in str(Scores([1], [1], [{}]))


@pytest.mark.parametrize(
    ("name", "file", "size"),
    [
        ("lstm", "é: 1.mp4", (400, 600)),
        ("lstm", "a.gif", (400, 600)),
        ("breakout", "a.webm", (210, 160)),
    ],
)
def test_a_video_has_a_frame_for_each_step_of_the_first_episode(runs, name, file, size):
    policy = load_policy(runs / name)
    policy.record(file)
    with av.open(str(Path(file).resolve())) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert [len(frames)] == policy.evaluate(1).lengths
    assert frames[0].shape == (*size, 3)
    assert np.abs(frames[0].astype(int) - frames[-1]).max() > 50
