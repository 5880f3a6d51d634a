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
    """The base class of all algorithms.

    An algorithm says what to compute for a batch, and the trainer runs the environments, the
    optimizers and the workers.

    The trainer creates the algorithm by calling `algorithm_ctor(observation_space, action_space)`.
    Every method that takes a batch must treat its rows independently, because each worker sees only
    its own part of the batch. In shapes, `T` is time and `B` is the batch.

    Args:
        optimizer: the main optimizer. It trains every parameter that `add_optimizer` has not
            assigned to another optimizer. None means `Adam()`.

    Attributes:
        action_spaces: the types of action space that the algorithm supports.
        has_separable_networks: False if a network is useless without the weights of the others, as
            when it reads their embeddings. `--init_networks` is then refused.
        gamma: the discount factor. The replay buffer and the reward normalizer use it too.
        progress: the fraction of the run that is done, from 0 to 1.
        num_updates: the number of gradient steps taken so far.
    """

    action_spaces: ClassVar[tuple[type[Space[Any]], ...]] = (Space,)
    has_separable_networks: ClassVar[bool] = True
    gamma = 0.99

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Decorate every override of `train_step` here, so that a subclass cannot forget to.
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

    # Methods that a subclass defines.

    def initial_state(self, batch_size: int) -> Any:
        """Returns the recurrent state at the start of an episode, as a nest of `[B, ...]` tensors.

        The default is `()`, for an algorithm without a recurrent state.
        """
        return ()

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        """Chooses the actions with which training collects experience.

        Args:
            time_step: the latest result of each environment, with tensors of shape `[B, ...]`.
            state: the recurrent state that the previous step returned, or the initial state at the
                start of an episode.

        Returns:
            An `AlgStep` with the actions, the next state, and any `info` that the loss needs.
        """
        raise NotImplementedError(f"{type(self).__name__} must define rollout_step.")

    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        """Chooses the best actions, without exploring, as evaluation needs.

        It takes the same arguments as `rollout_step`, and returns an `AlgStep` with the actions
        `[B, ...]` and the next state.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define predict_step.")

    @data_distributed
    def train_step(self, batch: Any, state: Any) -> AlgStep:
        """Runs the networks on a batch of stored steps.

        Args:
            batch: the stored steps, with tensors of shape `[B, ...]`. It is an `Experience` for an
                on-policy algorithm, and `Transitions` for an off-policy one.
            state: the recurrent state before these steps.

        Returns:
            An `AlgStep` with the next state, and with an `info` that holds what `calc_loss` needs.
        """
        raise NotImplementedError(f"{type(self).__name__} must define train_step.")

    def calc_loss(self, experience: Any) -> LossInfo:
        """Returns a `LossInfo` with the loss of each step, `[T, B]`. The trainer takes the mean.

        Args:
            experience: the steps to learn from, with tensors of shape `[T, B, ...]`. Its `info` is
                what `train_step` returned. For an algorithm without `train_step`, it is what
                `rollout_step` returned, after `preprocess_experience`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define calc_loss.")

    def observe(self, experience: Experience) -> None:
        """Receives each new unroll, so that the algorithm can update statistics of its own.

        This method runs without gradients. `experience` has tensors of shape `[T, B, ...]`, and
        holds only the rows of this worker, or of one block. To take statistics over all workers,
        use `alf_ddp.distributed.global_moments`, and store the result with `update_once`. If the
        run normalizes observations or rewards, they arrive here normalized.
        """

    @recordable
    def after_update(self) -> None:
        """Runs on every worker after each gradient step, for example to move a target network.

        An override runs as Python, unless you decorate the method itself with `@recordable`.
        """

    # Methods that a subclass can call.

    def add_optimizer(
        self, name: str, optimizer: Optimizer | None, *parts: nn.Module | Tensor
    ) -> None:
        """Gives some modules or parameters an optimizer of their own.

        Args:
            name: the optimizer's name in metrics, checkpoints and error messages.
            optimizer: the optimizer's settings. None uses the settings of the main optimizer.
            parts: the modules or parameters that this optimizer trains.
        """
        self._check_optimizer(f"{name}_optimizer", optimizer)
        self._added_optimizers.append((name, optimizer or self._optimizer_settings, parts))

    def sample(self, distribution: Distribution) -> Any:
        """Draws a sample `[B, ...]` from `distribution`, independently of the number of workers.

        Use this method in `rollout_step` and `train_step`, in place of the distribution's own
        `sample()` and `rsample()`. The noise of each row depends only on the seed, the step and the
        slot. For a `StructuredDistribution`, the result is a nest of such tensors.
        """
        return (current_context().draws or self._not_training()).sample(distribution)

    def summarize(self, name: str, values: Tensor | float) -> None:
        """Reports `values` as the metric `name`.

        The next summary shows their mean over all workers, and over all calls since the last
        summary.
        """
        current_context().report(name, values)

    # Other methods that the trainer calls.

    def parameter_groups(self) -> list[ParameterGroup]:
        """Returns the settings of each optimizer, together with the parameters that it trains."""
        main = self._optimizer_settings, self._optimizer_is_given
        return make_groups(self, self._added_optimizers, *main)

    def activate_ddp(self, rank: int, **options: Any) -> None:
        """Turns on DDP for the decorated methods, and copies rank 0's parameters and buffers.

        Args:
            rank: this worker's global rank.
            options: keyword arguments that are passed on to `alf_ddp.activate_ddp`.
        """
        activate_ddp(self, rank, **options)

    def train_iter(self, unroll_length: int) -> None:
        """Runs one iteration: takes `unroll_length` steps in every slot, and then learns.

        An override should call `super().train_iter(unroll_length)`.
        """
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
    """The base class of algorithms that learn from the latest unroll, and keep no replay buffer.

    By default, the algorithm makes one update for each unroll, and the gradient flows through the
    autograd graph that `rollout_step` built. If a subclass defines `train_step`, it instead learns
    from each unroll in epochs of minibatches, as PPO does.
    """

    @recordable
    def estimate_value(self, time_step: TimeStep, state: Any) -> Tensor:
        """Returns the estimated value `[B]` of the observations in `time_step`.

        The trainer bootstraps from this value where a time limit or the end of the unroll cuts an
        episode short. The default is 0.
        """
        return torch.zeros_like(time_step.reward)

    @recordable
    def preprocess_experience(self, experience: Experience) -> Experience:
        """Computes targets such as advantages, once for each unroll.

        `experience` has tensors of shape `[T, B, ...]`. Return `experience._replace(info=...)` with
        the targets. This is also the place to take statistics over all workers, for example to
        standardize advantages.
        """
        return experience

    def should_stop(self, loss_info: LossInfo) -> bool:
        """Returns whether to skip this minibatch's update, and all remaining ones of the unroll.

        `loss_info` is the result of `calc_loss`. All workers must return the same answer.
        """
        return False

    def may_stop(self) -> bool:
        """Returns whether `should_stop` can ever return True.

        If it cannot, the trainer does not call it, and an update can run as a single call of native
        code.
        """
        return overrides(self, OnPolicyAlgorithm, "should_stop")

    @data_distributed
    def unroll(self, unroll_length: int) -> Experience:
        """Takes `unroll_length` steps in each of this worker's slots, and returns them.

        The result has tensors of shape `[T, B, ...]`.
        """
        return (current_context().runner or self._not_training()).unroll(unroll_length)


class OffPolicyAlgorithm(Algorithm):
    """The base class of algorithms that learn from a replay buffer.

    `rollout_step` runs without gradients, and the trainer stores each step. `train_step` and
    `calc_loss` then receive `Transitions` that were sampled from the buffer.

    For the first `TrainerConfig.initial_collect_steps` steps, the algorithm does not learn, and
    uniformly random actions replace those of `rollout_step`. The `info` and the state that
    `rollout_step` returns are still stored.

    Args:
        optimizer: the main optimizer, as for `Algorithm`.
        gamma: the discount factor.
        n_step: the largest number of rewards that a transition sums before it bootstraps.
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
        """Returns the minibatch to learn from.

        Override this to change a sampled minibatch. `experience` has tensors of shape
        `[T, B, ...]`, and the normalizers have already been applied.
        """
        return experience

    def calc_priority(self, experience: Transitions, loss_info: LossInfo) -> Tensor:
        """Returns the priority of each step, `[T, B]`, for prioritized replay.

        `experience` is the argument of `calc_loss`, and `loss_info` is its result. The trainer uses
        the absolute value of the priority. By default, the priority is the loss.
        """
        return loss_info.loss


def track_attributes(algorithm: Algorithm) -> ModuleTracker:
    """Tracks changes to the algorithm's plain attributes, except those that the engine saves."""
    engines = "progress", "num_updates", "_ddp_activated_rank", "training"
    return ModuleTracker(algorithm, skipped=(*engines, "normalizers.open_returns"))


def defines(algorithm: Algorithm, method: str) -> bool:
    """Whether the algorithm overrides that method of `Algorithm`."""
    return overrides(algorithm, Algorithm, method)


def overrides(algorithm: Algorithm, base: type, method: str) -> bool:
    own = getattr(algorithm, method)
    return getattr(own, "__func__", own) is not getattr(base, method)


def learns_through_unroll(algorithm: Algorithm) -> bool:
    return isinstance(algorithm, OnPolicyAlgorithm) and not defines(algorithm, "train_step")


def first_weight(algorithm: Algorithm) -> Tensor:
    """Returns a parameter from which to read the algorithm's device and dtype."""
    return next(p for p in algorithm.parameters() if p.is_floating_point())


def initial_state(algorithm: Algorithm, batch_size: int) -> Any:
    """Returns the algorithm's initial state, on the algorithm's device and in its dtype."""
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
