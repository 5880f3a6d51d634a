"""The base class of all algorithms."""

from typing import Any, ClassVar

from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_ddp.algorithms import sampling
from alf_ddp.algorithms.learner import Learner
from alf_ddp.algorithms.optimizers import Adam, Optimizer
from alf_ddp.algorithms.records import AlgStep, Experience, LossInfo
from alf_ddp.algorithms.rollout import Rollout
from alf_ddp.algorithms.summaries import Summaries
from alf_ddp.distributed import activate_ddp
from alf_ddp.distributed.collectives import in_group
from alf_ddp.environments import TimeStep
from alf_ddp.errors import InputError


class Algorithm(nn.Module):
    """A module that says what to compute for a batch; its base classes do the rest.

    The trainer makes one as `algorithm_ctor(observation_space, action_space)`. Every method that
    takes a batch must treat its rows independently, because a worker sees only its own.

    Args:
        optimizer: trains all parameters; `Adam()` if None.

    Attributes:
        action_spaces: the kinds of action space that the algorithm can use.
        progress: the fraction of the run that is done, from 0 to 1.
    """

    action_spaces: ClassVar[tuple[type[Space[Any]], ...]] = (Space,)

    def __init__(self, optimizer: Optimizer | None = None) -> None:
        super().__init__()
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(
                f"{type(self).__name__}.optimizer is {optimizer!r}; it must be one of alf_ddp's "
                "optimizers (in gin: @Adam(), with parentheses)."
            )
        self.progress = 0.0
        self._optimizer_settings = optimizer or Adam()
        self._ddp_activated_rank = -1
        self._summaries = Summaries()
        self._rollout: Rollout | None = None
        self._learner: Learner | None = None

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

    def preprocess_experience(self, experience: Experience) -> Experience:
        """Adds targets to `experience.info`. Statistics over all workers are taken here."""
        return experience

    def calc_loss(self, experience: Experience) -> LossInfo:
        """The loss of each step, `[T, B]`."""
        raise NotImplementedError(f"{type(self).__name__} must define calc_loss.")

    def after_update(self) -> None:
        """Runs on every worker after each gradient step, as for moving a target network."""

    # What it can call.

    def sample(self, distribution: Distribution) -> Tensor:
        """A sample `[B, ...]` whose rows depend on the seed, the step and the slot alone.

        For use in `rollout_step`, in place of `distribution.sample()` and `rsample()`.
        """
        return sampling.sample(distribution, self._attached().noise)

    def summarize(self, name: str, values: Tensor | float) -> None:
        """Reports the mean of `values`, over all workers and all calls since the last summary."""
        self._summaries.add(name, values)

    # What the trainer calls.

    def activate_ddp(self, rank: int, **options: Any) -> None:
        """Switches on the decorated methods, and takes rank 0's parameters and buffers.

        Args:
            rank: this worker's global rank.
            options: as for `alf_ddp.activate_ddp`.
        """
        activate_ddp(self, rank, **options)

    def train_iter(self, unroll_length: int) -> None:
        """Takes `unroll_length` steps in every slot, and learns."""
        raise NotImplementedError(f"{type(self).__name__} must extend OnPolicyAlgorithm.")

    def _attach(self, rollout: Rollout) -> None:
        """Gets ready to train, once the parameters have their device and dtype."""
        self._rollout = rollout
        self._learner = Learner(self, self._optimizer_settings, self._summaries)

    def _attached(self) -> Rollout:
        if self._rollout is None:
            raise RuntimeError(
                f"This {type(self).__name__} has no environments. Train it with "
                "alf_ddp.training.train, or use predict_step."
            )
        return self._rollout

    def _update(self, loss_info: LossInfo, batch_size: int) -> None:
        assert self._learner is not None
        self._learner.update(loss_info, batch_size, self.progress)
        self.after_update()

    def __getstate__(self) -> dict[str, Any]:
        # A copy is the model alone: environments cannot be shared, and often not pickled.
        return super().__getstate__() | {"_rollout": None, "_learner": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if in_group() else state | {"_ddp_activated_rank": -1})
