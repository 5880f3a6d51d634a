"""Recurrent DQN, SAC and TD3, against their networks run over whole episodes."""

from functools import partial

import pytest
import torch

from alf_ddp.algorithms import SGD, DqnAlgorithm, LossInfo, SacAlgorithm, Td3Algorithm
from alf_ddp.data.returns import sequence_targets
from alf_ddp.environments import create_environment
from alf_ddp.networks import ActorDistributionNetwork, CriticNetwork, QNetwork
from tests.data.test_samplers import Replaying
from tests.engines import start_engine
from tests.envs import Counter

ACTOR = partial(ActorDistributionNetwork, gru_hidden_size=4)
CRITIC = partial(CriticNetwork, lstm_hidden_size=4)


def sequences(kind, environment, random_steps=0, **options):
    """An algorithm that does not learn, and its 3 steps after a burn-in of 2, of episodes of 5."""

    class Keeping(kind):
        def calc_loss(self, experience):
            self.batches = [*getattr(self, "batches", []), experience]
            return super().calc_loss(experience)

        def after_update(self):
            pass

    recipe = create_environment(environment, 1, env_kwargs={"max_episode_steps": 5})
    settings = {"mini_batch_length": 3, "burn_in_length": 2, "unroll_length": 5, "dtype": "float64"}
    settings["initial_collect_steps"] = random_steps
    engine = start_engine(
        partial(Keeping, optimizer=SGD(lr=0), **options), recipe, mini_batch_size=1, **settings
    )
    with torch.no_grad():
        for name, parameter in engine.algorithm.named_parameters():
            parameter.mul_(1.5 if name.startswith("target") else 1)
    steps = []
    engine.algorithm.preprocess_experience = lambda batch: steps.append(batch) or batch
    engine.iterate(0)
    return engine.algorithm, steps[-1], engine.algorithm.batches[-1]


def unrolled(network, inputs):
    """Its last output."""
    state = network.initial_state(1)
    for each in inputs:
        output, state = network(each, state)
    return output


def test_dqn_sees_each_observation_with_all_before_it():
    q = partial(QNetwork, lstm_hidden_size=4)
    dqn, episode, batch = sequences(DqnAlgorithm, "CartPole-v1", q_network_ctor=q, n_step=2)
    seen = [*episode.observation, episode.next_observation[-1]]
    assert batch.reward.tolist() == [[1]] * 3
    for t in range(2, 5):
        value = unrolled(dqn.q, seen[: t + 1])[0, episode.action[t]]
        best = unrolled(dqn.q, seen[: t + 2]).argmax()
        torch.testing.assert_close(batch.info.value[t - 2], value)
        torch.testing.assert_close(
            batch.info.next_value[t - 2, 0], unrolled(dqn.target_q, seen[: t + 2])[0, best]
        )
    target = 1.99 + 0.99**2 * batch.info.next_value[1]
    torch.testing.assert_close(dqn.calc_priority(batch, None)[0], batch.info.value[0] - target)


def test_td3s_critics_remember_the_actions_taken_and_not_those_considered():
    options = {"actor_network_ctor": ACTOR, "critic_network_ctor": CRITIC, "target_noise": 0}
    td3, episode, batch = sequences(Td3Algorithm, "Pendulum-v1", **options)
    seen = [*episode.observation, episode.next_observation[-1]]
    taken = list(zip(episode.observation, episode.action, strict=True))
    for t in range(2, 5):
        own = seen[t], unrolled(td3.actor, seen[: t + 1]).mode
        following = seen[t + 1], unrolled(td3.target_actor, seen[: t + 2]).mode
        targets = [unrolled(critic, [*taken[: t + 1], following]) for critic in td3.target_critics]
        values, next_value, policy_value = (each[t - 2] for each in batch.info)
        torch.testing.assert_close(values[:, 1], unrolled(td3.critics[1], taken[: t + 1]))
        torch.testing.assert_close(policy_value, unrolled(td3.critics[0], [*taken[:t], own]))
        torch.testing.assert_close(next_value, torch.minimum(*targets))


def test_discrete_sac_sees_each_observation_with_all_before_it():
    options = {
        "actor_network_ctor": ACTOR,
        "critic_network_ctor": partial(QNetwork, gru_hidden_size=4),
    }
    sac, episode, batch = sequences(SacAlgorithm, "CartPole-v1", **options)
    seen = [*episode.observation, episode.next_observation[-1]]
    for t in range(2, 5):
        for ahead, critics, got in (
            (1, sac.critics, batch.info[1:3]),
            (2, sac.target_critics, batch.info[3:]),
        ):
            policy = unrolled(sac.actor, seen[: t + ahead])
            values = torch.minimum(*(unrolled(critic, seen[: t + ahead]) for critic in critics))
            torch.testing.assert_close(got[0][t - 2], (policy.probs * values).sum(1))
            torch.testing.assert_close(got[1][t - 2], policy.entropy())


@pytest.mark.parametrize("kind", [SacAlgorithm, Td3Algorithm])
@pytest.mark.parametrize("random_steps", [0, 3])
def test_acting_stores_each_networks_state_and_gives_targets_that_of_theirs(kind, random_steps):
    options = {"actor_network_ctor": ACTOR, "critic_network_ctor": CRITIC}
    algorithm, episode, _ = sequences(kind, "Pendulum-v1", random_steps, **options)
    state = algorithm.critics[1].initial_state(1)
    for step in zip(episode.observation[:4], episode.action[:4], strict=True):
        _, state = algorithm.critics[1](step, state)
    for name in ("critics.1", "target_critics.1"):
        torch.testing.assert_close(tuple(each[4] for each in episode.state[name]), state)
    assert episode.state["actor"][4].any()


@pytest.mark.parametrize(
    ("kind", "environment", "critic"),
    [
        (SacAlgorithm, "Pendulum-v1", CRITIC),
        (SacAlgorithm, "CartPole-v1", partial(QNetwork, gru_hidden_size=4)),
        (partial(Td3Algorithm, policy_delay=1), "Pendulum-v1", CRITIC),
    ],
)
@pytest.mark.parametrize("term", ["actor", "critic"])
def test_the_actors_loss_and_the_critics_each_train_only_their_own(kind, environment, critic, term):
    class OneTerm(getattr(kind, "func", kind)):
        def calc_loss(self, experience):
            return LossInfo(super().calc_loss(experience).extra[term])

    options = {"actor_network_ctor": ACTOR, "critic_network_ctor": critic}
    algorithm, *_ = sequences(OneTerm, environment, **options, **getattr(kind, "keywords", {}))
    gradients = {name: x.grad for name, x in algorithm.named_parameters() if x.grad is not None}
    trained = {name.split(".")[0] for name, gradient in gradients.items() if gradient.any()}
    assert trained == {"actor" if term == "actor" else "critics"}


@pytest.mark.parametrize("kind", [SacAlgorithm, Td3Algorithm])
def test_a_subclass_with_its_own_loss_still_has_priorities(kind):
    class Own(kind):
        def calc_loss(self, experience):
            return LossInfo(super().calc_loss(experience).loss)

    algorithm, _, batch = sequences(Own, "Pendulum-v1", huber_delta=1e-3, gamma=0)
    errors = batch.info.values - batch.reward[..., None]
    priority = algorithm.calc_priority(batch, LossInfo(batch.reward))
    torch.testing.assert_close(priority, errors.square().mean(-1).sqrt())
    assert algorithm.calc_priority(batch._replace(info=()), LossInfo(batch.reward)) is batch.reward


def test_a_burn_in_restarts_with_an_episode_and_is_not_learned_from():
    recipe = create_environment(None, 2, Counter)
    engine = start_engine(
        Replaying, recipe, unroll_length=12, mini_batch_length=2, burn_in_length=4
    )
    engine.iterate(0)
    batch = engine.algorithm.batches[0]
    assert torch.equal(batch.info["state"], batch.observation[..., 0])
    assert set((batch.info["name"][0] % 100).tolist()) == set(range(5, 12))
    assert engine.algorithm.weight.grad.item() == pytest.approx(5)


def test_targets_within_a_sequence_stop_at_an_episodes_end_and_at_its_own():
    reward, next_value = torch.tensor([[1.0, 2, 4, 8, 16, 32], [100, 200, 300, 400, 500, 600]])
    discount = torch.tensor([0.5, 0.5, 0.5, 0, 0.5, 0.5])
    done = torch.tensor([0, 1, 0, 1, 0, 0]).bool()  # a time limit, and a termination
    targets = sequence_targets(reward, discount, next_value, done, 3)
    assert targets.tolist() == [1 + 1 + 50, 2 + 100, 4 + 4, 8, 16 + 16 + 150, 32 + 300]
