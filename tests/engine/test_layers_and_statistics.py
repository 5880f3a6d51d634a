"""Dropout, batch normalization and an algorithm's own statistics do not depend on the workers."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributions import Categorical
from torch.utils.checkpoint import checkpoint

from alf_ddp import InputError, TrainingError, recordable
from alf_ddp.algorithms import (
    SGD,
    ActorCriticAlgorithm,
    Adam,
    AlgStep,
    DqnAlgorithm,
    LossInfo,
    OnPolicyAlgorithm,
    PPOAlgorithm,
)
from alf_ddp.distributed import global_moments, update_once
from alf_ddp.distributed.blocks import Blocks, row_slices
from alf_ddp.distributed.collectives import rank, share, world_size
from alf_ddp.distributed.statistics import through_global_sums
from alf_ddp.environments import create_environment
from alf_ddp.training import TrainerConfig, train
from tests.commands import NATIVE, ROOT, assert_same_run, execution, metrics, weights
from tests.engines import learner_of, start_engine
from tests.envs import Counter
from tests.training.test_resume import kill
from tests.workers import in_workers, outcomes


def run(ctor, folder="run", **settings):
    usual = {"num_iterations": 8, "unroll_length": 6, "summary_interval": 2}
    if not issubclass(getattr(ctor, "func", ctor), ActorCriticAlgorithm):
        usual |= {"mini_batch_size": 10, "num_updates_per_train_iter": 2}
    config = TrainerConfig(algorithm_ctor=ctor, checkpoint_interval=2, **usual | settings)
    train(config, create_environment("CartPole-v1", 5), folder, device="cpu", threads_per_worker=1)


def assert_same_bits_on_one_worker_and_through_a_kill_on_two(ctor, **settings):
    job = partial(run, ctor, exact_blocks=2, **settings)
    job("alone")
    kill(job, workers=2, iteration=5)
    in_workers(job, 2)
    assert_same_run("run", "alone", tolerance=1e-12, weights_tolerance=0)


class Layered(nn.Module):
    output_space = spaces.Box(-1, 1, (2,))

    def __init__(self, *_):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2)
        )

    def forward(self, observation, state=()):
        return self.layers(observation), state


MarkedLayered = recordable(type("MarkedLayered", (Layered,), {}))
WITH_NETWORK = {
    "dqn": lambda network: partial(DqnAlgorithm, q_network_ctor=network),
    "ppo": lambda network: partial(PPOAlgorithm, encoder_ctor=network),
    "ac": lambda network: partial(ActorCriticAlgorithm, encoder_ctor=network),
}


@pytest.mark.parametrize(
    ("name", "network"),
    [("dqn", Layered), ("dqn", MarkedLayered), ("ppo", MarkedLayered), ("ac", Layered)],
)
def test_dropout_and_batch_normalization_have_the_same_bits_on_any_workers(name, network):
    assert_same_bits_on_one_worker_and_through_a_kill_on_two(WITH_NETWORK[name](network))
    assert (execution("run") == NATIVE) == (network is MarkedLayered)


@pytest.mark.parametrize("name", WITH_NETWORK)
def test_batch_normalization_over_blocks_and_workers_is_torchs_own_over_the_whole_batch(name):
    """One worker without blocks runs torch's layer as it is."""
    ctor = partial(WITH_NETWORK[name](Layered), optimizer=SGD(lr=0.01))
    job = partial(run, ctor, dtype="float64")
    job("torch", exact_blocks=0)
    job("blocks", exact_blocks=3)
    in_workers(partial(job, "workers", exact_blocks=0), 3)
    assert_same_run("blocks", "torch")
    assert_same_run("workers", "torch")


@recordable
class Dropping(OnPolicyAlgorithm):
    """Shows what its dropout makes of ones."""

    def __init__(self, *_):
        super().__init__()
        self.dropout, self.weight = nn.Dropout(0.25), nn.Parameter(torch.ones(200))

    def rollout_step(self, time_step, state):
        rows = len(time_step.reward)
        return AlgStep(time_step.reward.long() * 0, info=self.dropout(self.weight.expand(rows, -1)))

    def train_step(self, batch, state):
        return AlgStep()


def test_dropout_has_its_rate_and_new_noise_for_each_slot_and_step():
    engine = start_engine(Dropping, create_environment(None, 4, Counter), exact_blocks=2)
    with learner_of(engine).running(), torch.no_grad():
        values = learner_of(engine).unroll(8).info.flatten(0, 1)
    assert values.unique().tolist() == pytest.approx([0, 4 / 3])
    assert (values == 0).double().mean().item() == pytest.approx(0.25, abs=0.02)
    assert len(values.unique(dim=0)) == 4 * 8


class Attending(nn.Module):
    """torch's transformer layer has dropout by default."""

    def __init__(self, *_, batch_first=True):
        super().__init__()
        self.embed, self.head, self.rows = nn.Linear(2, 8), nn.Linear(16, 2), int(not batch_first)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)

    def forward(self, observation, state=()):
        tokens = self.embed(observation.unflatten(1, (2, 2))).movedim(0, self.rows)
        features = self.layer(tokens).movedim(self.rows, 0)
        return Categorical(logits=self.head(features.flatten(1))), state


# As a marked class it has two blocks, one of which has as many slots as there are tokens.
TimeFirst = partial(recordable(type("TimeFirst", (Attending,), {})), batch_first=False)


class Functional(nn.Linear):
    def __init__(self, *_):
        super().__init__(4, 2)

    def forward(self, observation, state=()):
        observation = nn.functional.dropout(observation, 0.5, self.training)
        return Categorical(logits=9 * super().forward(observation)), state


@pytest.mark.parametrize("actor", [Attending, Functional, TimeFirst])
def test_ppos_ratio_is_one_for_an_unchanged_policy_with_dropout(actor):
    run(partial(PPOAlgorithm, actor_network_ctor=actor, optimizer=Adam(lr=0)), num_iterations=4)
    assert abs(metrics("run")[-1]["loss/kl"]) < 1e-6
    assert metrics("run")[-1]["loss/clip_fraction"] == 0


@recordable
class OwnTimeFirst(Attending):
    def __init__(self, *spaces):
        super().__init__(*spaces, batch_first=False)
        self.layer = nn.Dropout(0.5)


def test_dropout_that_has_mistaken_the_steps_of_a_sequence_for_the_rows_is_refused():
    with pytest.raises(InputError, match="has mistaken the steps for the rows"):
        run(partial(PPOAlgorithm, actor_network_ctor=OwnTimeFirst))


class Checkpointed(nn.Module):
    def __init__(self, *_, reentrant):
        super().__init__()
        self.first, self.reentrant = nn.Linear(4, 8), reentrant
        self.middle = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh())
        self.last = nn.Linear(8, 2)

    def forward(self, observation, state=()):
        hidden = self.first(observation)
        for _ in range(2):
            if self.reentrant is None or not hidden.requires_grad:
                hidden = self.middle(hidden)
            else:
                hidden = checkpoint(self.middle, hidden, use_reentrant=self.reentrant)
        return self.last(hidden), state


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_dropouts_masks(reentrant):
    run(WITH_NETWORK["dqn"](partial(Checkpointed, reentrant=None)), "plain", dtype="float64")
    run(WITH_NETWORK["dqn"](partial(Checkpointed, reentrant=reentrant)), dtype="float64")
    assert_same_run("run", "plain")


@recordable
class WithAuxiliaryLoss(ActorCriticAlgorithm):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.decoder = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.5), nn.Linear(8, 4))

    def calc_loss(self, batch):
        error = (self.decoder(batch.observation) - batch.observation).square().mean(-1)
        return LossInfo(super().calc_loss(batch).loss + error)


def test_a_recorded_actor_critic_may_have_dropout_in_its_loss():
    job = partial(run, WithAuxiliaryLoss, dtype="float64")
    job("python", record_steps=False)
    in_workers(job, 2)
    assert execution("run") == NATIVE
    assert_same_run("run", "python")


@recordable
class Rebinding(DqnAlgorithm):
    """Gives its statistics new values, instead of changing them in place."""

    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.running = SimpleNamespace(scale=torch.ones(()), history=[])

    def calc_loss(self, batch):
        variance = global_moments(batch.observation, dim=(0, 1, 2)).variance

        def update():
            self.running.scale = 0.5 * self.running.scale + variance
            self.running.history.append(None)

        update_once(update)
        weight = self.running.scale * len(self.running.history)
        return LossInfo(super().calc_loss(batch).loss * weight)


def test_an_update_that_rebinds_attributes_runs_as_python_once_for_each_minibatch():
    run(Rebinding, "alone")
    in_workers(partial(run, Rebinding), 2)
    assert "changes running" in execution("run")["reason"]
    assert_same_run("run", "alone", tolerance=1e-12, weights_tolerance=0)


VALUES = torch.tensor([[1.0, 0.0], [2.0, 0.0], [3.0, 0.0], [6.0, 4.0], [8.0, 1.0]]).double()
FACTORS = torch.arange(10.0).view(5, 2).double().cos()


def normalized_and_gradient(count):
    blocks = Blocks(count, total_slots=5)
    first = share(5, blocks.numbers[0], count or world_size()).start

    def in_block(rows):
        values = VALUES[first:][rows].clone().requires_grad_()
        mean, variance, size = global_moments(values)
        loss = (FACTORS[first:][rows] * (values - mean) / variance.sqrt()).sum()
        roots, seeds = through_global_sums([loss], [torch.ones_like(loss)], keeps_graph=False)
        torch.autograd.backward(roots, seeds)
        return mean.tolist(), variance.tolist(), size.item(), values.grad

    return blocks.map(in_block, row_slices(blocks.sizes))


@pytest.mark.parametrize(("workers", "blocks"), [(1, 3), (2, 0), (2, 3)])
def test_global_moments_and_their_gradients_are_those_of_the_whole_batch(workers, blocks):
    found = [
        x for part in in_workers(partial(normalized_and_gradient, blocks), workers) for x in part
    ]
    for mean, variance, size, _ in found:
        assert (mean, size) == ([4, 1], 5)
        assert variance == pytest.approx([6.8, 2.4])
    values = VALUES.clone().requires_grad_()
    (FACTORS * (values - values.mean(0)) / values.std(0, correction=0)).sum().backward()
    torch.testing.assert_close(torch.cat([gradient for *_, gradient in found]), values.grad)


def from_the_manual(name):
    names = {"__name__": "manual"}
    examples = (ROOT / "docs/writing-an-algorithm.md").read_text().split("```python")
    exec(next(x for x in examples if f"class {name}" in x).partition("```")[0], names)
    return names[name]


def test_the_manuals_ppo_with_rnd_is_native_and_has_the_same_bits_on_any_workers():
    assert_same_bits_on_one_worker_and_through_a_kill_on_two(from_the_manual("CuriousPPO"))
    assert execution("run") == NATIVE
    assert weights("run")["bonus_scale"] != 1


class Counting:
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.register_buffer("rewards", torch.zeros(()))
        self.unrolls = 0

    def observe(self, experience):
        mean, _, count = global_moments(experience.reward, dim=(0, 1))

        def update():
            self.rewards += mean * count
            self.unrolls += 1
            self.summarize("unrolls", self.unrolls)

        update_once(update)


@pytest.mark.parametrize("base", [ActorCriticAlgorithm, PPOAlgorithm, DqnAlgorithm])
def test_observe_is_shown_each_step_once_and_updates_once(base):
    kind = type("Observing", (Counting, base), {})
    config = TrainerConfig(algorithm_ctor=kind, num_iterations=4, unroll_length=3, exact_blocks=3)
    in_workers(partial(train, config, create_environment("CartPole-v1", 5), "run", device="cpu"), 2)
    assert weights("run")["rewards"] == 4 * 3 * 5
    assert metrics("run")[-1]["unrolls"] == (1 + 2 + 3 + 4) / 4


class Drifting(DqnAlgorithm):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.register_buffer("scale", torch.ones(()))
        self.register_buffer("scratch", torch.ones(()), persistent=False)

    def after_update(self):
        self.scratch += rank()
        self.scale += rank() * (self.num_updates > 4)

    def calc_loss(self, batch):
        return LossInfo(super().calc_loss(batch).loss * self.scale)


def test_a_buffer_that_differs_between_workers_is_named():
    for error in outcomes(partial(run, Drifting), 2):
        assert isinstance(error, TrainingError)
        assert "different values of scale. Compute a buffer from all workers' data" in str(error)
