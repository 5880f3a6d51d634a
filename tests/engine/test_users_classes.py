"""Users' classes get what the bundled ones get, and what they could do before they still can."""

from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from alf_ddp import InputError, recordable
from alf_ddp.algorithms import (
    SGD,
    ActorCriticAlgorithm,
    AlgStep,
    DqnAlgorithm,
    LossInfo,
    OffPolicyAlgorithm,
    Optimizer,
    PPOAlgorithm,
    PPOLoss,
    frozen,
)
from alf_ddp.distributed import global_mean, standardize
from alf_ddp.engine.execution import why_python
from alf_ddp.environments import create_environment
from alf_ddp.networks import ValueNetwork
from alf_ddp.recording import varying
from alf_ddp.training import TrainerConfig, train
from tests.commands import (
    NATIVE,
    ROOT,
    assert_same_run,
    counting_calls,
    execution,
    metrics,
    train_gin,
)
from tests.engines import start_engine
from tests.envs import OwnQNetwork
from tests.workers import in_workers


def from_the_manual():
    page, names = (ROOT / "docs/writing-an-algorithm.md").read_text(), {"__name__": "manual"}
    exec(page.split("```python")[2].partition("```")[0].replace("@gin.configurable", ""), names)
    return names["SoftQLearning"]


SoftQLearning = from_the_manual()


def run(ctor, folder="run", **settings):
    settings = {"num_iterations": 12, "unroll_length": 4, "summary_interval": 4} | settings
    if not issubclass(getattr(ctor, "func", ctor), ActorCriticAlgorithm):
        settings = {"mini_batch_size": 10} | settings
    config = TrainerConfig(algorithm_ctor=ctor, **settings)
    train(config, create_environment("CartPole-v1", 5), folder, device="cpu", threads_per_worker=1)


def assert_the_run_of_python(ctor, **settings):
    """A recording has Python's bits, and native code differs by rounding."""
    run(ctor, "python", record_steps=False, dtype="float64", **settings)
    run(ctor, "played", native=False, dtype="float64", **settings)
    run(ctor, dtype="float64", **settings)
    assert_same_run("played", "python", tolerance=0)
    assert_same_run("run", "python")


def test_the_manuals_algorithm_with_its_own_network_is_native_and_gives_the_run_of_python():
    assert_the_run_of_python(SoftQLearning)
    assert execution("run") == NATIVE
    with counting_calls(SoftQLearning.calc_loss) as calls:
        run(SoftQLearning, "counted")
    assert calls["calc_loss"] == 2 * 4  # of 48, for each of two blocks of unequal sizes


@recordable
class Masked(SoftQLearning):
    def calc_loss(self, batch):
        return super().calc_loss(batch)._replace(mask=batch.action == 1)


def test_a_masked_loss_is_recorded_and_the_same_on_any_workers():
    job = partial(run, Masked, dtype="float64", mini_batch_size=2)
    job("alone", record_steps=False)
    in_workers(partial(job, "ddp"), 3)
    in_workers(partial(job, "exact", exact_blocks=4), 2)
    for folder in ("ddp", "exact"):
        assert execution(folder) == NATIVE
        assert_same_run(folder, "alone")


def annealed(read):
    @recordable
    class Annealed(SoftQLearning):
        weight = 1.0

        def calc_loss(self, batch):
            return LossInfo(read(self) * super().calc_loss(batch).loss)

        def after_update(self):
            super().after_update()
            self.weight *= 0.9 if self.num_updates > 20 else 1

    return Annealed


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda self: self.weight, "weight"),
        (lambda self: 1 - self.progress, "progress"),
        (lambda self: 1.0 if self.num_updates < 30 else 0.5, "num_updates"),
    ],
)
def test_a_changing_attribute_is_named_once_and_the_run_is_that_of_python(read, name, capsys):
    assert_the_run_of_python(annealed(read))
    assert (execution("run")["acting"], execution("run")["learning"]) == ("native", "python")
    assert f"reads Annealed.{name}, which keeps changing" in execution("run")["reason"]
    last_run = capsys.readouterr().err.rpartition("Training into")[2]
    (warning,) = [x for x in last_run.splitlines() if x.startswith("warning")]
    assert f"Annealed.{name}" in warning


def test_a_changing_attribute_that_is_read_through_varying_is_recorded():
    assert_the_run_of_python(
        annealed(lambda self: varying(lambda: self.weight) * (torch.ones(1) > 0))
    )
    assert execution("run") == NATIVE


def test_a_changing_closure_stops_the_run_and_names_the_class():
    weight = 1

    @recordable
    class Late(SoftQLearning):
        def calc_loss(self, batch):
            return LossInfo(weight * super().calc_loss(batch).loss)

        def after_update(self):
            nonlocal weight
            weight += self.num_updates == 40  # only the last iteration's check is yet to come

    with pytest.raises(InputError, match="Late's loss depends on a Python value"):
        run(Late)


class Optimistic(torch.optim.SGD):
    """Keeps the last gradient itself, and not a copy."""

    def step(self):
        for parameter in [p for p in self.param_groups[0]["params"] if p.grad is not None]:
            last = self.state[parameter].get("last", 0)
            parameter.data.sub_(0.01 * (2 * parameter.grad - last))
            self.state[parameter]["last"] = parameter.grad


class OptimisticSettings(Optimizer):
    def build(self, parameters):
        return Optimistic(parameters)


def test_an_optimizer_may_keep_a_recorded_gradient():
    assert_the_run_of_python(partial(DqnAlgorithm, optimizer=OptimisticSettings()))
    assert execution("run") == NATIVE


@recordable
class Thawing(SoftQLearning):
    def after_update(self):
        next(self.q.parameters()).requires_grad_(not 10 <= self.num_updates < 30)


def test_parameters_may_be_frozen_and_thawed_in_a_recorded_run():
    assert_the_run_of_python(Thawing)
    assert execution("run") == NATIVE


@recordable
class Standardized(SoftQLearning):
    def calc_loss(self, batch):
        with frozen(self.q):  # the other blocks, which run meanwhile, must still train it
            weight = standardize(batch.info[1]).exp()
        return LossInfo(weight * super().calc_loss(batch).loss)


def test_a_loss_that_waits_for_a_statistic_is_native_and_stays_exact():
    run(Standardized, "alone", exact_blocks=3)
    in_workers(partial(run, Standardized, exact_blocks=3), 3)
    assert_same_run("run", "alone", tolerance=1e-12, weights_tolerance=0)
    assert execution("alone") == execution("run") == NATIVE


def test_a_bundled_algorithm_is_recorded_with_a_network_that_is_marked():
    run(partial(DqnAlgorithm, q_network_ctor=OwnQNetwork), "unmarked")
    assert execution("unmarked")["reason"] == "OwnQNetwork is not marked @recordable"
    marked = recordable(type("Marked", (OwnQNetwork,), {}))
    assert_the_run_of_python(partial(DqnAlgorithm, q_network_ctor=marked))
    assert execution("run") == NATIVE


def test_a_bundled_class_in_a_gin_scope_is_recorded():
    scoped = "DqnAlgorithm.q_network_ctor=@wide/QNetwork", "wide/QNetwork.dueling=False"
    train_gin("run", "dqn_cartpole.gin", *scoped, "TrainerConfig.num_env_steps=1100")
    assert execution("run") == NATIVE


@recordable
class WithFunctions(SoftQLearning):
    def __init__(self, *spaces):
        super().__init__(*spaces)
        self.loss, self.action_space = nn.functional.mse_loss, spaces[1]

    def calc_loss(self, batch):
        target = batch.reward + batch.discount * batch.info[1] / self.action_space.n
        return LossInfo(self.loss(batch.info[0], target, reduction="none"))


def test_an_algorithm_may_hold_functions_and_spaces():
    assert_the_run_of_python(WithFunctions)
    assert execution("run") == NATIVE


@recordable
class FadingLoss(PPOLoss):
    def __call__(self, info, progress):
        return LossInfo(super().__call__(info, progress).loss * (1 - progress))


def test_a_marked_loss_may_compute_with_the_progress():
    assert_the_run_of_python(partial(PPOAlgorithm, loss=FadingLoss()))
    assert execution("run") == NATIVE


def test_no_code_is_recorded_that_nobody_has_marked(monkeypatch):
    def obstacle(kind=PPOAlgorithm, change=lambda algorithm: None, **options):
        algorithm = kind(spaces.Box(-1, 1, (2,)), spaces.Discrete(2), **options)
        change(algorithm)
        return why_python(algorithm)

    def own(base):
        return type("Own", (base,), {"__module__": base.__module__})

    unmarked = "Own is not marked @recordable"
    assert obstacle() is None
    assert obstacle(own(PPOAlgorithm)) == obstacle(loss=own(PPOLoss)()) == unmarked
    assert obstacle(value_network_ctor=own(ValueNetwork)) == unmarked
    assert obstacle(change=lambda x: x.critic.body.dense.append(own(nn.Tanh)())) == unmarked
    assert obstacle(recordable(own(PPOAlgorithm)), value_network_ctor=own(ValueNetwork)) is None
    assert "hook" in obstacle(change=lambda x: x.actor.body.register_forward_hook(print))
    assert "hook" in obstacle(change=lambda x: x.critic.head.bias.register_hook(print))
    assert "calc_loss has been replaced" in obstacle(change=lambda x: setattr(x, "calc_loss", id))
    monkeypatch.setattr(ValueNetwork, "forward", lambda *_: (torch.zeros(3), ()))
    assert obstacle() == "ValueNetwork.forward has been replaced"


def test_only_a_class_can_be_marked():
    with pytest.raises(InputError, match="goes on a class"):
        recordable(lambda: None)


class Pair(OffPolicyAlgorithm):
    """Autograd gives its two parameters one tensor as their gradient, (3, 4)."""

    def __init__(self, *_):
        super().__init__(SGD(lr=1, gradient_clipping=50**0.5 / 2))
        self.first, self.second = (nn.Parameter(torch.zeros(2)) for _ in range(2))

    def rollout_step(self, time_step, state):
        return AlgStep(time_step.reward.long() * 0)

    def train_step(self, batch, state):
        return AlgStep()

    def calc_loss(self, batch):
        loss = ((self.first + self.second) * torch.tensor([3.0, 4.0])).sum()
        return LossInfo(loss.expand_as(batch.reward))


@pytest.mark.parametrize("kind", [Pair, recordable(type("Marked", (Pair,), {}))])
def test_parameters_with_the_same_gradient_are_clipped_once_each(kind):
    engine = start_engine(kind, create_environment("CartPole-v1", 2), num_updates_per_train_iter=1)
    engine.iterate(0)
    for parameter in engine.algorithm.parameters():
        assert parameter.tolist() == pytest.approx([-1.5, -2], rel=1e-5)


class Reentrant(OwnQNetwork):
    def forward(self, observation, state):
        hidden = self.mine(observation).sin()
        if not hidden.requires_grad:
            return self.last(hidden), state
        return checkpoint(self.last, hidden, use_reentrant=True), state


def test_a_network_may_use_reentrant_checkpointing():
    run(partial(DqnAlgorithm, q_network_ctor=OwnQNetwork), "plain")
    run(partial(DqnAlgorithm, q_network_ctor=Reentrant))
    assert_same_run("run", "plain", tolerance=0)


class Doubled(DqnAlgorithm):
    """A hook doubles each gradient, which its learning rate makes up for."""

    def __init__(self, *spaces):
        super().__init__(*spaces, optimizer=SGD(lr=0.05))
        for parameter in self.q.parameters():
            parameter.register_hook(lambda gradient: 2 * gradient)


def test_a_gradients_hook_runs_once_under_ddp():
    run(partial(DqnAlgorithm, optimizer=SGD(lr=0.1)), "plain", dtype="float64")
    in_workers(partial(run, Doubled, dtype="float64"), 2)
    assert_same_run("run", "plain", ignored=("gradient_norm", "learning_rate"))


def watched(base, method):
    class Watched(base):
        def activate_ddp(self, rank, **options):
            def hook(state, bucket):
                self.summarize("buckets", 1.0)
                return allreduce_hook(state, bucket)

            super().activate_ddp(rank, comm_hook=(None, hook), **options)

    def inside(self, *arguments):
        self.summarize(
            "in_ddp", float(DistributedDataParallel._get_active_ddp_module() is not None)
        )
        return getattr(base, method)(self, *arguments)

    return type("Inside", (Watched,), {method: inside})


@pytest.mark.parametrize(
    ("base", "method"), [(ActorCriticAlgorithm, "rollout_step"), (DqnAlgorithm, "train_step")]
)
def test_unroll_and_train_step_run_inside_ddp_and_its_reducer_averages(base, method):
    in_workers(lambda: run(watched(base, method), num_iterations=2), 2)
    assert metrics("run")[-1]["in_ddp"] == metrics("run")[-1]["buckets"] == 1


class Overriding(ActorCriticAlgorithm):
    def train_iter(self, unroll_length):
        with torch.no_grad():
            self.summarize("first_action", self.unroll(1).action.double())
        super().train_iter(unroll_length - 1)

    def unroll(self, unroll_length):
        experience = super().unroll(unroll_length)
        return experience._replace(reward=experience.reward + global_mean(experience.action))


def test_train_iter_and_unroll_can_be_overridden_in_any_mode():
    job = partial(run, Overriding, dtype="float64")
    job("alone")
    in_workers(partial(job, "ddp"), 2)
    job("exact", exact_blocks=3)
    assert metrics("alone")[-1]["env_steps"] == 12 * 4 * 5
    assert 0 < metrics("alone")[-1]["first_action"] < 1
    assert_same_run("ddp", "alone")
    assert_same_run("exact", "alone")
