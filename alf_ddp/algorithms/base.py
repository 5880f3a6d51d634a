"""The base classes of algorithms, and all that passes between an algorithm and the engine.

The engine calls an algorithm's public methods. The algorithm reaches the engine only through the
`Context` of the call, so it holds no environment, replay or optimizer state.
"""

from typing import Annotated, Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_ddp.algorithms.context import current_context
from alf_ddp.common.attribute_changes import ModuleTracker
from alf_ddp.common.nests import map_tensors
from alf_ddp.common.validation import Fraction, check_arguments, integers
from alf_ddp.data.records import AlgStep, Experience, LossInfo, Transitions
from alf_ddp.distributed import activate_ddp, data_distributed
from alf_ddp.distributed.collectives import in_group
from alf_ddp.environments import TimeStep
from alf_ddp.errors import InputError
from alf_ddp.networks.normalizers import Normalizers
from alf_ddp.optim.optimizers import Adam, Optimizer
from alf_ddp.optim.step import ParameterGroup, make_groups
from alf_ddp.recording import recordable


class Algorithm(nn.Module):
    """A module that says what to compute for a batch; the trainer does the rest.

    The trainer makes one as `algorithm_ctor(observation_space, action_space)`. Every method that
    takes a batch must treat its rows independently, because a worker sees only its own.

    Args:
        optimizer: trains the parameters that `add_optimizer` gives to no other; `Adam()` if None.

    Attributes:
        action_spaces: the kinds of action space that the algorithm can use.
        gamma: the discount, which replay and the reward normalizer use too.
        progress: the fraction of the run that is done, from 0 to 1.
        num_updates: the gradient steps taken so far.
    """

    action_spaces: ClassVar[tuple[type[Space[Any]], ...]] = (Space,)
    gamma = 0.99

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # An override is decorated as the original is, so that nobody can forget it.
        bases = [base for base in cls.__bases__ if issubclass(base, Algorithm)]
        if not any(cls.train_step is base.train_step for base in bases):
            cls.train_step = data_distributed(cls.train_step)  # type: ignore[method-assign]

    def __init__(self, optimizer: Optimizer | None = None) -> None:
        super().__init__()
        self._check_optimizer("optimizer", optimizer)
        self.progress = 0.0
        self.num_updates = 0
        self.normalizers = Normalizers()
        self._optimizer_settings = optimizer or Adam()
        self._optimizer_is_given = optimizer is not None
        self._added_optimizers: list[tuple[str, Optimizer, tuple[nn.Module | Tensor, ...]]] = []
        self._ddp_activated_rank = -1

    # What an algorithm defines.

    def initial_state(self, batch_size: int) -> Any:
        """The recurrent state at the start of an episode, a nest of `[B, ...]`."""
        return ()

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        """Chooses the actions to train with."""
        raise NotImplementedError(f"{type(self).__name__} must define rollout_step.")

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        """Chooses the best actions, without exploring."""
        raise NotImplementedError(f"{type(self).__name__} does not define predict_step.")

    @data_distributed
    def train_step(self, batch: Any, state: Any) -> AlgStep:
        """Runs the networks on stored steps `[B, ...]`. Its `info` is what `calc_loss` needs."""
        raise NotImplementedError(f"{type(self).__name__} must define train_step.")

    def calc_loss(self, experience: Any) -> LossInfo:
        """The loss of each step, `[T, B]`."""
        raise NotImplementedError(f"{type(self).__name__} must define calc_loss.")

    def observe(self, experience: Experience) -> None:
        """Is shown each unroll, `[T, B]`, without gradients, to update statistics of its own.

        It gets this worker's rows, or those of one block. Take statistics over all of them with
        `alf_ddp.distributed.global_moments`, and store those with `update_once`. The observations
        and rewards are normalized if the run does that.
        """

    @recordable
    def after_update(self) -> None:
        """Runs on every worker after each gradient step, as for moving a target network.

        It runs as Python, unless it has `@recordable` of its own.
        """

    # What it can call.

    def add_optimizer(
        self, name: str, optimizer: Optimizer | None, *parts: nn.Module | Tensor
    ) -> None:
        """Gives modules or parameters an optimizer of their own; None copies the main one."""
        self._check_optimizer(f"{name}_optimizer", optimizer)
        self._added_optimizers.append((name, optimizer or self._optimizer_settings, parts))

    def sample(self, distribution: Distribution) -> Any:
        """A sample `[B, ...]` whose rows depend on the seed, the step and the slot alone.

        For use in `rollout_step` and `train_step`, in place of `sample()` and `rsample()`. The
        sample of a `StructuredDistribution` is a nest of such tensors.
        """
        return (current_context().draws or self._not_training()).sample(distribution)

    def summarize(self, name: str, values: Tensor | float) -> None:
        """Reports the mean of `values`, over all workers and all calls since the last summary."""
        current_context().report(name, values)

    # What the trainer calls besides.

    def parameter_groups(self) -> list[ParameterGroup]:
        """Each optimizer's settings, with the parameters that it trains."""
        main = self._optimizer_settings, self._optimizer_is_given
        return make_groups(self, self._added_optimizers, *main)

    def activate_ddp(self, rank: int, **options: Any) -> None:
        """Switches on the decorated methods, and takes rank 0's parameters and buffers.

        Args:
            rank: this worker's global rank.
            options: as for `alf_ddp.activate_ddp`.
        """
        activate_ddp(self, rank, **options)

    def train_iter(self, unroll_length: int) -> None:
        """Takes `unroll_length` steps in every slot, and learns. An override should call this."""
        (current_context().runner or self._not_training()).train_iter(unroll_length)

    def _not_training(self) -> Any:
        raise RuntimeError(
            f"This {type(self).__name__} has no environments. Train it with "
            "alf_ddp.training.train, or use predict_step."
        )

    def _check_optimizer(self, argument: str, optimizer: object) -> None:
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(
                f"{type(self).__name__}.{argument} is {optimizer!r}; it must be one of alf_ddp's "
                "optimizers (in gin: @Adam(), with parentheses)."
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if in_group() else state | {"_ddp_activated_rank": -1})


class OnPolicyAlgorithm(Algorithm):
    """Learns once from each unroll, through the graph that `rollout_step` made.

    One that defines `train_step` learns from each unroll in epochs of minibatches instead.
    """

    @recordable
    def estimate_value(self, time_step: TimeStep, state: Any) -> Tensor:
        """The return `[B]` from where a time limit or the unroll's end cuts in; by default 0."""
        return torch.zeros_like(time_step.reward)

    @recordable
    def preprocess_experience(self, experience: Experience) -> Experience:
        """Returns `experience._replace(info=...)` with targets. Take global statistics here."""
        return experience

    def should_stop(self, loss_info: LossInfo) -> bool:
        """Whether to skip this minibatch and the rest of the unroll's. All workers must agree."""
        return False

    def may_stop(self) -> bool:
        """Whether `should_stop` need be asked. If not, an update can be one native call."""
        return overrides(self, OnPolicyAlgorithm, "should_stop")

    @data_distributed
    def unroll(self, unroll_length: int) -> Experience:
        """Takes `unroll_length` steps in each of this worker's slots."""
        return (current_context().runner or self._not_training()).unroll(unroll_length)


class OffPolicyAlgorithm(Algorithm):
    """Acts without gradients, stores each step, and runs `train_step` on `Transitions`.

    Until `TrainerConfig.initial_collect_steps` it does not learn, and uniformly random actions
    replace those of `rollout_step`, whose `info` and state are stored all the same.

    Args:
        gamma: the discount.
        n_step: the most rewards that a transition sums before it bootstraps.
    """

    def __init__(
        self,
        optimizer: Optimizer | None = None,
        gamma: Fraction = 0.99,
        n_step: Annotated[int, integers(1, 10_000)] = 1,
    ) -> None:
        super().__init__(optimizer)
        check_arguments(type(self).__name__, OffPolicyAlgorithm.__init__, locals())
        self.gamma, self.n_step = gamma, n_step

    def preprocess_experience(self, experience: Transitions) -> Transitions:
        """Returns a minibatch, `[T, B]`, changed. It comes after the normalizers."""
        return experience

    def calc_priority(self, experience: Transitions, loss_info: LossInfo) -> Tensor:
        """For prioritized replay: how much each step has to teach, `[T, B]`. Its sign is dropped.

        It gets what `calc_loss` got and gave. The default is the loss.
        """
        return loss_info.loss


def track_attributes(algorithm: Algorithm) -> ModuleTracker:
    """Tracks its plain attributes, but for those that the engine sets and saves by itself."""
    engines = "progress", "num_updates", "_ddp_activated_rank", "training"
    return ModuleTracker(algorithm, skipped=(*engines, "normalizers.open_returns"))


def defines(algorithm: Algorithm, method: str) -> bool:
    """Whether it has its own in place of `Algorithm`'s."""
    return overrides(algorithm, Algorithm, method)


def overrides(algorithm: Algorithm, base: type, method: str) -> bool:
    own = getattr(algorithm, method)
    return getattr(own, "__func__", own) is not getattr(base, method)


def learns_through_unroll(algorithm: Algorithm) -> bool:
    return isinstance(algorithm, OnPolicyAlgorithm) and not defines(algorithm, "train_step")


def first_weight(algorithm: Algorithm) -> Tensor:
    """It has the device and the dtype in which the algorithm computes."""
    return next(p for p in algorithm.parameters() if p.is_floating_point())


def initial_state(algorithm: Algorithm, batch_size: int) -> Any:
    """The algorithm's, on its device and in its dtype."""
    like = first_weight(algorithm)
    return map_tensors(
        lambda x: x.to(like.device, like.dtype if x.is_floating_point() else None),
        algorithm.initial_state(batch_size),
    )


def act(algorithm: Algorithm, time_step: TimeStep, state: Any, greedy: bool = False) -> AlgStep:
    name = "predict_step" if greedy else "rollout_step"
    step = getattr(algorithm, name)(time_step, state)
    if not isinstance(step, AlgStep):
        raise InputError(
            f"{type(algorithm).__name__}.{name} returned a {type(step).__name__}. "
            "It must return AlgStep(output=action, state=state)."
        )
    return step
