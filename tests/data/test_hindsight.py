import gymnasium
import pytest
import torch
from torch import nn

from alf_ddp import InputError
from alf_ddp.algorithms import AlgStep, DqnAlgorithm, LossInfo, OffPolicyAlgorithm
from alf_ddp.environments import create_environment
from tests.engines import learner_of, start_engine
from tests.hard_tasks import Ring
from tests.toys import train_briefly


class Keeping(OffPolicyAlgorithm):
    def __init__(self, *_, n_step=1):
        super().__init__(gamma=0.5, n_step=n_step)
        self.weight, self.batches = nn.Parameter(torch.zeros(())), []

    def rollout_step(self, time_step, state):
        return AlgStep(torch.zeros(len(time_step.reward), dtype=torch.long))

    def train_step(self, batch, state):
        return AlgStep()

    def calc_loss(self, batch):
        self.batches.append(batch)
        return LossInfo(self.weight * batch.reward)


class Logged(gymnasium.Wrapper):
    """Notes each episode's goal, and for each step the place that it led to and any fall."""

    def __init__(self, env, log):
        super().__init__(env)
        self._log = log

    def step(self, action):
        result = self.env.step(2)  # always on by two, so that no place comes twice in an episode
        name, _, fell = result[0]["observation"]
        place, goal = (result[0][key].item() for key in ("achieved_goal", "desired_goal"))
        self._log.setdefault(name, (goal, []))[1].append((place, fell))
        return result


class WithoutEnds(Ring):
    def compute_terminated(self, *_):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("kind", "n_step", "length"), [(Ring, 1, 1), (Ring, 3, 1), (Ring, 2, 4), (WithoutEnds, 2, 3)]
)
def test_goals_are_from_the_episodes_future_and_rewards_and_ends_follow_them(kind, n_step, length):
    log, settings = {}, {"mini_batch_size": 40, "mini_batch_length": length, "dtype": "float64"}
    recipe = create_environment(
        None, 3, kind, wrappers=[lambda env: Logged(env, log)], reward_scale=2
    )
    settings |= {"replay_buffer_length": 27, "num_updates_per_train_iter": 2, "unroll_length": 4}
    engine = start_engine(lambda *_: Keeping(n_step=n_step), recipe, her_proportion=1, **settings)
    distances = set()
    for _ in range(12):
        engine.iterate(0)
        has_succeeded = any(x == goal for goal, steps in log.values() for x, _ in steps)
        for batch in engine.algorithm.batches[-2:]:
            goals = batch.observation["desired_goal"][..., 0]
            assert torch.equal(goals, batch.next_observation["desired_goal"][..., 0])
            assert ((goals[1:] == goals[:-1]) | batch.done[:-1]).all()
            columns = batch.observation["observation"], goals, batch.reward, batch.discount
            for (name, step, _), goal, *got in zip(
                *(x.flatten(0, 1).tolist() for x in columns), strict=True
            ):
                old_goal, steps = log[name]
                future = steps[int(step) :]
                distances.add([place for place, _ in future].index(goal))
                reward, discount = 0, 1
                for place, fell in future[:n_step]:
                    reward += discount * 2 * ((place == goal) - 1)
                    is_known = kind is Ring or has_succeeded
                    discount *= (
                        0 if (is_known and place == goal) or (fell and place != old_goal) else 0.5
                    )
                assert got == [reward, discount]
    assert distances == set(range(6))


def test_the_other_sequences_keep_their_goal():
    def batch(proportion):
        settings = {"mini_batch_size": 2000, "her_proportion": proportion, "unroll_length": 12}
        engine = start_engine(Keeping, create_environment(None, 4, Ring), **settings)
        engine.iterate(0)
        return engine.algorithm.batches[0].observation["desired_goal"]

    never, mostly, always = map(batch, (0, 0.8, 1))
    assert ((mostly == never) | (mostly == always)).all()
    assert (mostly == always)[never != always].double().mean().item() == pytest.approx(
        0.8, abs=0.03
    )


def test_a_reward_that_needs_what_info_lacks_is_refused():
    class Needy(Ring):
        def compute_reward(self, achieved_goal, desired_goal, info):
            return info["force"]

    with pytest.raises(InputError, match=r"compute_reward failed.*KeyError: 'force'"):
        train_briefly(create_environment(None, 2, Needy), ctor=DqnAlgorithm, her_proportion=0.8)


def test_point_maze_judges_each_goal_alone():
    options = {"continuing_task": False}
    recipe = create_environment("gymnasium_robotics:PointMaze_UMaze-v3", 2, env_kwargs=options)

    class Rolling(Keeping):
        def rollout_step(self, time_step, state):
            return AlgStep(torch.ones(2, 2))

    engine = start_engine(Rolling, recipe, her_proportion=1, unroll_length=100)
    engine.iterate(0)
    batch = engine.algorithm.batches[0]
    goals = batch.next_observation
    is_near = (goals["achieved_goal"] - goals["desired_goal"]).norm(dim=-1) <= 0.45
    assert torch.equal(batch.reward, is_near.float())
    assert torch.equal(batch.discount, 0.5 * ~is_near)
    assert 0 < is_near.sum() < is_near.numel()


def test_the_two_goals_are_normalized_alike():
    recipe = create_environment("tests.hard_tasks:Ring-v0", 1)
    settings = {"normalize_observations": True, "unroll_length": 1, "record_steps": False}
    engine = start_engine(DqnAlgorithm, recipe, her_proportion=0.5, **settings)
    first = learner_of(engine).time_step.observation
    engine.iterate(0)
    normalized = engine.algorithm.normalizers.observation(first)
    goals = [normalized[key].item() for key in ("achieved_goal", "desired_goal")]
    assert sorted(goals) == pytest.approx([-1, 1])
