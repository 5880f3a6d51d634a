"""What an environment returns works like the clean value, or is refused where it came."""

from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from alf_ddp import InputError
from alf_ddp.environments import create_environment, current_slot
from alf_ddp.environments.checks.boundary import ObservationCheck
from alf_ddp.environments.environment import Environment
from tests.commands import assert_same_run, metrics, train_gin
from tests.environments.test_environment import play
from tests.toys import VECTOR, Toy, pixels, policy_of, toys, train_briefly

ONE = spaces.Box(0, 1, (1,), np.float32)
PAIR = spaces.Dict(position=VECTOR, fuel=ONE)
DIALS = spaces.MultiDiscrete([3, 3])


def at(step, value):
    """Replaces a result at that step of each episode."""
    return lambda old, now: old if now != step else value(old) if callable(value) else value


ORDINARY = {
    "a scalar for a box of one": (ONE, {"observation": lambda x, _: float(x[0])}),
    "a scalar only at times": (ONE, {"observation": at(5, lambda x: x[0])}),
    "int64 for uint8": (pixels(6), {"observation": lambda x, _: x.astype(np.int64)}),
    "whole floats for uint8": (pixels(6), {"observation": lambda x, _: x.astype(float)}),
    "float64 for float32": (VECTOR, {"observation": lambda x, _: x.astype(float)}),
    "a list": (VECTOR, {"observation": lambda x, _: x.tolist()}),
    "a tensor": (VECTOR, {"observation": lambda x, _: torch.tensor(x)}),
    "an array for Discrete": (spaces.Discrete(4), {"observation": lambda x, _: np.array([x])}),
    "flags for MultiBinary": (spaces.MultiBinary(3), {"observation": lambda x, _: x > 0}),
    "a list for a tuple": (spaces.Tuple((ONE, DIALS)), {"observation": lambda x, _: list(x)}),
    "a spare key": (PAIR, {"observation": lambda x, _: {"note": "hi"} | x}),
    "an array as reward": (VECTOR, {"reward": lambda x, _: np.array([x])}),
    "a tensor as reward": (VECTOR, {"reward": lambda x, _: torch.tensor([[x]])}),
    "a flag as reward": (VECTOR, {"reward": lambda x, _: x > 0}),
    "an array as terminated": (VECTOR, {"terminated": lambda x, _: np.array([x])}),
    "a number as truncated": (VECTOR, {"truncated": lambda x, _: 0}),
    "any object in info": (VECTOR, {"info": lambda x, _: x | {"a": "won", "b": None, "c": id}}),
    "an array in info": (VECTOR, {"info": lambda x, _: {"steps": np.array([x["steps"]])}}),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_what_users_ordinarily_return_works_like_the_clean_value(name):
    space, changes = ORDINARY[name]
    options = {"info_keys": ["steps", "a", "b", "c"]}
    steps, episodes = play(toys(space, options=options, **changes), 7, action=1)
    clean_steps, clean_episodes = play(toys(space, options=options), 7, action=1)
    torch.testing.assert_close(steps, clean_steps, rtol=0, atol=0)
    expected = [(15, (slot, 5, 5, {"steps": 5}, None)) for slot in range(3)]
    assert episodes == clean_episodes == expected


def test_a_batch_has_one_layout_whatever_its_slots_return():
    """Kernels round by the layout, which must not depend on a worker's other slots."""
    check = ObservationCheck(spaces.Dict(image=pixels(2, 3), fuel=ONE))
    image = np.arange(6, dtype=np.uint8).reshape(3, 2).T
    for fuel in (np.ones(1, np.float32), 1.0):
        batch = check.batch([{"image": image, "fuel": fuel}] * 2, lambda row: (row, 0))
        assert batch["image"].strides == (6, 3, 1)


WRONG = {
    "longer": (VECTOR, {"observation": at(3, np.zeros(5))}, r"step 3.*\(5,\).*\(4,\)"),
    "one for four": (VECTOR, {"observation": at(3, 0.5)}, r"step 3.*shape \(\).*\(4,\)"),
    "transposed": (pixels(2, 3), {"observation": at(0, np.transpose)}, r"reset.*\(3, 2\)"),
    "none": (VECTOR, {"observation": at(2, None)}, "step 2.*float32.*came as None"),
    "text": (ONE, {"observation": at(2, "0.5")}, "step 2.*came as '0.5'"),
    "missing key": (
        PAIR,
        {"observation": at(4, lambda x: {"position": x["position"]})},
        r"step 4.*observation\['fuel'\] is missing.*Box.*\['position'\]",
    ),
    "category": (DIALS, {"observation": at(1, [3, 0])}, r"range.*MultiDiscrete.*\[3, 0\]"),
    "below start": (spaces.Discrete(3, start=1), {"observation": at(2, 0)}, "range.*came as 0"),
    "half a category": (spaces.Discrete(3), {"observation": at(2, 1.5)}, "int64.*1.5"),
    "two for binary": (spaces.MultiBinary(2), {"observation": at(2, [2, 0])}, "out of range"),
    "beyond uint8": (pixels(2), {"observation": at(2, np.array([256, 0]))}, "uint8.*256"),
    "fractions for uint8": (pixels(2), {"observation": at(2, np.array([0.5, 0]))}, "uint8.*0.5"),
    "beyond float32": (ONE, {"observation": at(2, np.array([1e300]))}, "not finite.*1.e.300"),
    "nan": (PAIR, {"observation": at(2, lambda x: x | {"fuel": [np.nan]})}, "fuel.*finite.*nan"),
    "nan at the end": (VECTOR, {"observation": at(5, lambda x: x * np.nan)}, "step 5.*finite"),
    "infinite reward": (VECTOR, {"reward": at(4, np.float32("inf"))}, "step 4.*reward.*inf"),
    "two rewards": (VECTOR, {"reward": at(1, np.ones(2))}, r"reward.*\[1. 1.\]"),
    "no reward": (VECTOR, {"reward": at(1, None)}, "reward.*None"),
    "two flags": (VECTOR, {"terminated": at(1, np.ones(2, bool))}, "terminated must be"),
}


@pytest.mark.parametrize("name", WRONG)
def test_what_cannot_be_right_is_refused_with_slot_step_key_declaration_and_value(name):
    space, changes, words = WRONG[name]
    with pytest.raises(InputError, match=f"^In slot 1, at .*{words}"):
        play(toys(space, **changes), 6, slots=range(1, 3))


@pytest.mark.parametrize("options", [{"slots_per_process": 1}, {"overlap": True}])
def test_every_back_end_refuses_alike_and_names_the_slot_at_fault(options):
    def make():
        bad = current_slot().number == 2
        return Toy(alter=lambda name, x, step: x * np.nan if bad and name == "observation" else x)

    with pytest.raises(InputError, match=r"^In slot 2, at step 0 .*observation is not finite"):
        play(create_environment(None, 3, make, **options), 1)


def test_evaluation_and_act_check_too():
    train_briefly(toys(ONE))
    policy = policy_of(toys(ONE, observation=at(3, np.nan)))
    with pytest.raises(InputError, match=r"slot 0, at step 3 .*not finite"):
        policy.evaluate(1)
    with pytest.raises(InputError, match="not finite"):
        policy.act([np.inf])
    assert policy.act(0.5)[0] == policy.act([0.5])[0]


class WithoutOptions(Toy):
    def reset(self, seed=None):
        return super().reset(seed=seed)


class WithoutSeed(Toy):
    def reset(self):
        return super().reset()


class WithoutInfo(Toy):
    def reset(self, **arguments):
        return super().reset(**arguments)[0]


class WithFourValues(Toy):
    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, info


def test_a_reset_without_options_trains_and_evaluates():
    train_briefly(create_environment(None, 3, WithoutOptions), evaluate=True)
    train_briefly(toys(), "clean", evaluate=True)
    assert_same_run("run", "clean", 0)


SHARED = Toy()


@pytest.mark.parametrize(
    ("factory", "words"),
    [
        (WithoutSeed, r"def reset\(self, \*, seed=None, options=None\)"),
        (partial(WithoutInfo, spaces.Tuple((ONE, ONE))), "gives no info.*def reset"),
        (lambda: gymnasium.wrappers.TimeLimit(WithoutOptions(), 9), "'options'.*def reset"),
        (WithFourValues, "observation, reward, terminated, truncated, info"),
        (lambda: gymnasium.wrappers.TimeLimit(WithFourValues(), 9), "terminated, truncated"),
        (partial(Toy, spaces.Dict(mission=spaces.Text(5), a=ONE)), "mission.*FilterObservation"),
        (partial(Toy, actions=spaces.Box(0, 1, (0,))), "action space .* is empty"),
        (partial(Toy, None), "observation_space is None"),
        (partial(Toy, actions=spaces.Box(0, 4, (2,), int)), "MultiDiscrete"),
        (lambda: SHARED, "slot 1 the same environment object that slot 0"),
        (lambda: gymnasium.Wrapper(SHARED), "same environment object"),
    ],
)
def test_an_environment_of_the_wrong_form_is_refused_before_there_is_a_folder(factory, words):
    with pytest.raises(InputError, match=words):
        train_briefly(create_environment(None, 3, factory))
    assert not Path("run").exists()


def test_one_object_may_serve_one_slot_but_not_evaluation_beside_it():
    recipe = create_environment(None, 1, lambda: SHARED)
    assert train_briefly(recipe).iterations == 2
    with pytest.raises(InputError, match="same environment object"):
        train_briefly(recipe, "evaluated", evaluate=True)


class Simulator(Toy):
    """A process can start one, once; and each holds a port, which here is a file."""

    started = False

    def __init__(self):
        if Simulator.started:
            raise RuntimeError("there can be only one")
        Simulator.started, slot = True, current_slot()
        self.port = Path(f"port-{slot.number + slot.count * slot.is_evaluation}")
        self.port.touch(exist_ok=False)
        Path(f"had-{self.port}").touch()
        super().__init__()

    def close(self):
        self.port.unlink()


def test_a_simulator_that_needs_a_process_and_a_port_of_its_own(monkeypatch):
    monkeypatch.setattr(Simulator, "started", False)
    recipe = create_environment(None, 3, Simulator, slots_per_process=1)
    train_briefly(recipe, evaluate=True)
    train_briefly(toys(), "plain", evaluate=True)
    assert_same_run("run", "plain", 0)
    assert {path.name for path in Path().glob("*port*")} == {f"had-port-{n}" for n in range(6)}
    assert policy_of(recipe).evaluate(10).mean == metrics("run")[-1]["eval/average_return"]
    with pytest.raises(InputError, match=r"only one.*slots_per_process = 1"):
        train_briefly(create_environment(None, 3, Simulator), "crowded")


def test_the_slot_is_known_only_while_an_environment_is_made():
    with closing(Environment(toys(), 0, range(1))), pytest.raises(InputError, match="factory"):
        current_slot()


@pytest.mark.parametrize(
    "lines",
    [
        ["create_environment.wrappers = [@TimeAwareObservation]"],
        ["create_environment.wrappers = [@gymnasium.wrappers.TimeAwareObservation]"],
        ["create_environment.wrappers = [@tests.envs.Appended]", "Appended.value = 2"],
    ],
)
def test_a_wrapper_of_any_package_is_named_in_gin_and_in_the_stored_run(lines):
    train_gin("run", "ppo_cartpole.gin", "TrainerConfig.num_iterations = 1", *lines)
    policy = policy_of(None, ctor=None)
    assert policy.observation_space.shape == (5,)
    assert policy.evaluate(1).mean > 0


def test_a_gin_file_cannot_name_any_function_that_way(capsys):
    with pytest.raises(AssertionError):
        train_gin("run", "ppo_cartpole.gin", "create_environment.env_name = @os.getcwd()")
    assert "gin knows no os.getcwd" in capsys.readouterr().err
