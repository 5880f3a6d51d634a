"""The base class of all algorithms."""

from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from gymnasium import Space
from torch import Tensor, nn
from torch.distributions import Distribution

from alf_ddp.algorithms import sampling
from alf_ddp.algorithms.groups import Claim, Group, make_groups
from alf_ddp.algorithms.learner import Learner, Partition
from alf_ddp.algorithms.minibatches import Batching
from alf_ddp.algorithms.optimizers import Adam, Optimizer
from alf_ddp.algorithms.pace import Pace
from alf_ddp.algorithms.recordings import Recordings
from alf_ddp.algorithms.records import AlgStep, LossInfo
from alf_ddp.algorithms.rollout import BlockRollout, Rollout
from alf_ddp.algorithms.schedules import Schedule
from alf_ddp.distributed import activate_ddp, data_distributed
from alf_ddp.distributed.blocks import block_index, together
from alf_ddp.distributed.collectives import in_group
from alf_ddp.distributed.collectives import share as even_share
from alf_ddp.distributed.summaries import Summaries
from alf_ddp.environments import TimeStep
from alf_ddp.environments.environment import Environment
from alf_ddp.errors import InputError
from alf_ddp.nesting import map_tensors
from alf_ddp.networks.normalizers import Normalizers
from alf_ddp.recording.tape import from_host


class Algorithm(nn.Module):
    """A module that says what to compute for a batch; its base classes do the rest.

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
        if not any(cls.train_step is getattr(base, "train_step", None) for base in _bases(cls)):
            cls.train_step = data_distributed(cls.train_step)  # type: ignore[method-assign]

    def __init__(self, optimizer: Optimizer | None = None) -> None:
        super().__init__()
        self._check_optimizer("optimizer", optimizer)
        self.progress = 0.0
        self.num_updates = 0
        self.normalizers = Normalizers()
        self._optimizer_settings = optimizer or Adam()
        self._optimizer_is_given = optimizer is not None
        self._added_optimizers: list[Claim] = []
        self._ddp_activated_rank = -1
        self._summaries = Summaries()
        self._rollout: Rollout | None = None
        self._learner: Learner | None = None
        self._block_rollouts: list[BlockRollout] = []
        self._recordings: Recordings | None = None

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

    def after_update(self) -> None:
        """Runs on every worker after each gradient step, as for moving a target network."""

    # What it can call.

    def add_optimizer(
        self, name: str, optimizer: Optimizer | None, *parts: nn.Module | Tensor
    ) -> None:
        """Gives modules or parameters an optimizer of their own; None copies the main one."""
        self._check_optimizer(f"{name}_optimizer", optimizer)
        self._added_optimizers.append((name, optimizer or self._optimizer_settings, parts))

    def sample(self, distribution: Distribution) -> Tensor:
        """A sample `[B, ...]` whose rows depend on the seed, the step and the slot alone.

        For use in `rollout_step` and `train_step`, in place of `sample()` and `rsample()`.
        """
        return sampling.sample(distribution, sampling.CurrentNoise(lambda: self._attached().noise))

    def summarize(self, name: str, values: Tensor | float) -> None:
        """Reports the mean of `values`, over all workers and all calls since the last summary."""
        if sampling.source().is_reported or not (isinstance(values, Tensor) and values.dim()):
            self._summaries.add(name, values)

    def _scheduled_value(self, setting: float | Schedule, like: Tensor) -> float | Tensor:
        """A setting's current value, in a form that a recording keeps up to date."""
        if not callable(setting):
            return setting
        return from_host(lambda: setting(self.progress), like, torch.float64)

    def _loss_variant(self) -> Hashable:
        """What the loss depends on besides tensors, for its recordings; None to make none."""
        return ()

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
        raise NotImplementedError(
            f"{type(self).__name__} must extend OnPolicyAlgorithm or OffPolicyAlgorithm."
        )

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Algorithm, method)

    def _plan(self, batching: Batching, unroll_length: int, environment: Environment) -> Batching:
        """Checks `batching`, and gives the part of it that is read, with defaults filled in."""
        return Batching()

    def _attach(
        self, rollout: Rollout, batching: Batching | None = None, partition: Partition | None = None
    ) -> None:
        """Gets ready to train by a `_plan`, once the parameters have their device and dtype."""
        self._rollout = rollout
        self._batching = batching or Batching()
        self._learner = Learner(self, self._groups(), self._summaries, partition)

    def _cut_into_blocks(self, total: int, mine: range) -> None:
        """For exact mode, in which `train_iter` is called in each block, as in a worker."""
        whole = self._attached()
        slots = [even_share(whole.environment.total_slots, block, total) for block in mine]
        self._block_rollouts = [BlockRollout(whole, each) for each in slots]

    def _attached(self) -> Rollout:
        """The caller's slots: its block's, or else the worker's."""
        if self._block_rollouts and (index := block_index()) is not None:
            return self._block_rollouts[index]
        if self._rollout is None:
            raise RuntimeError(
                f"This {type(self).__name__} has no environments. Train it with "
                "alf_ddp.training.train, or use predict_step."
            )
        return self._rollout

    def _slot_states(self) -> list[dict[str, Any]]:
        """All that belongs to slots, for each of this worker's."""
        rollouts = self._attached().state_dict()
        returns = torch.as_tensor(self.normalizers.open_returns).expand(len(rollouts)).tolist()
        return [{"rollout": r, "open_return": x} for r, x in zip(rollouts, returns, strict=True)]

    def _load_slot_states(self, slots: list[dict[str, Any]]) -> None:
        """Takes what the rollout has not already taken."""
        rollout = self._attached()
        returns = torch.tensor([slot["open_return"] for slot in slots], dtype=torch.float64)
        returns[rollout.restarted] = 0
        self.normalizers.open_returns = returns.to(rollout.environment.device)

    def _groups(self) -> list[Group]:
        main = self._optimizer_settings, self._optimizer_is_given
        return make_groups(self, self._added_optimizers, *main)

    def _check_optimizer(self, argument: str, optimizer: object) -> None:
        if not isinstance(optimizer, Optimizer | None):
            raise InputError(
                f"{type(self).__name__}.{argument} is {optimizer!r}; it must be one of alf_ddp's "
                "optimizers (in gin: @Adam(), with parentheses)."
            )

    def _like(self) -> Tensor:
        """A tensor with the device and the dtype in which the algorithm computes."""
        return next(p for p in self.parameters() if p.is_floating_point())

    def _placed_initial_state(self, batch_size: int) -> Any:
        like = self._like()
        return map_tensors(
            lambda x: x.to(like.device, like.dtype if x.is_floating_point() else None),
            self.initial_state(batch_size),
        )

    def _choose(self, time_step: TimeStep, state: Any, greedy: bool = False) -> AlgStep:
        name = "predict_step" if greedy else "rollout_step"
        step = getattr(self, name)(time_step, state)
        if not isinstance(step, AlgStep):
            raise InputError(
                f"{type(self).__name__}.{name} returned a {type(step).__name__}. "
                "It must return AlgStep(output=action, state=state)."
            )
        return step

    def _update_normalizers(self) -> None:
        if self.normalizers.has_news:
            together("the normalizers' update", self.normalizers.update, self._attached().rows)

    def _checked_loss(self, experience: Any) -> LossInfo:
        loss_info, shape = self.calc_loss(experience), experience.done.shape
        if not isinstance(loss_info, LossInfo) or loss_info.loss.shape != shape:
            raise InputError(
                f"{type(self).__name__}.calc_loss must return a LossInfo whose loss has the shape "
                f"[T, B], here {list(shape)}. Do not take its mean: that is done over all workers."
            )
        return loss_info

    @data_distributed
    def _call_in_ddp(self, function: Callable[[], Any]) -> Any:
        return function()

    def _update(
        self,
        info: LossInfo,
        count: int | None,
        backward: Callable[[], None] | None = None,
        adds_up: bool = False,
    ) -> None:
        assert self._learner is not None
        self._learner.update(info, count, self.progress, self._count_update, backward, adds_up)

    def _check_updates(self) -> None:
        assert self._learner is not None
        self._learner.check()

    def _count_update(self) -> None:
        self.num_updates += 1
        self.after_update()

    @property
    def _pace(self) -> Pace | None:
        return self._learner.pace if self._learner else None

    def __getstate__(self) -> dict[str, Any]:
        # A copy is the model alone: environments cannot be shared, and often not pickled.
        gone = dict.fromkeys(("_rollout", "_learner", "_recordings"))
        return super().__getstate__() | gone | {"_block_rollouts": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if in_group() else state | {"_ddp_activated_rank": -1})


def _bases(kind: type) -> list[type]:
    return [base for base in kind.__bases__ if issubclass(base, Algorithm)]
