"""How the engine will run an algorithm: its settings, checked and with their defaults."""

from dataclasses import dataclass, replace

from alf_ddp.adaptive.batch_size import BatchSize, check_choices, read_choices
from alf_ddp.algorithms.base import (
    Algorithm,
    OffPolicyAlgorithm,
    OnPolicyAlgorithm,
    learns_through_unroll,
)
from alf_ddp.algorithms.temporal_difference import learns_from_sequences
from alf_ddp.data.rollout import is_empty
from alf_ddp.errors import InputError
from alf_ddp.networks.encoding import Encoder
from alf_ddp.optim.schedules import Schedule

# Each with its default.
_OF_REPLAY = {
    "replay_buffer_length": None,
    "initial_collect_steps": 0,
    "burn_in_length": 0,
    "priority_replay": False,
    "her_proportion": 0,
    "demonstrations": None,
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The settings of `TrainerConfig` that the engine reads. A size of 0 is one that is not used.

    Attributes:
        base_batch: the steps of a batch from one unroll.
        replayed_sizes: those of `batch_sizes_from`.
    """

    unroll_length: int
    mini_batch_size: int = 0
    mini_batch_length: int = 0
    num_updates_per_train_iter: int = 0
    replay_buffer_length: int = 0
    initial_collect_steps: int
    burn_in_length: int
    priority_replay: bool
    priority_replay_alpha: float
    priority_replay_beta: float | Schedule
    priority_replay_eps: float
    her_proportion: float
    demonstrations: str | None = None
    exact_blocks: int
    partition_optimizer: bool
    reduce_scatter_gradients: bool
    record_steps: bool
    native: bool | None = None
    compile: bool
    bfloat16: bool
    summarize_grads_and_vars: bool
    summarize_noise_scale: bool
    max_unrolls_per_update: int
    batch_sizes_from: str | None = None
    base_batch: int = 0
    replayed_sizes: tuple[BatchSize, ...] = ()

    @property
    def sequence_length(self) -> int:
        """Of those that are drawn from replay."""
        return self.burn_in_length + self.mini_batch_length


def complete(given: Plan, algorithm: Algorithm, slots: int) -> Plan:
    """Fills in the algorithm's defaults, and refuses what it cannot use or does not read."""
    name = type(algorithm).__name__
    plan = _with_minibatches(given, algorithm, slots)
    if given.max_unrolls_per_update > 1 and not isinstance(algorithm, OnPolicyAlgorithm):
        raise InputError(
            f"TrainerConfig.max_unrolls_per_update is for on-policy algorithms, which {name} is "
            "not. Remove it, and raise mini_batch_size instead."
        )
    if given.bfloat16 and not any(isinstance(each, Encoder) for each in algorithm.modules()):
        raise InputError(
            f"TrainerConfig.bfloat16 acts on the bundled networks, and {name} has none. Set it to "
            "False, and use torch.autocast in your own."
        )
    base = plan.unroll_length * slots
    base = min(base, plan.mini_batch_size * plan.mini_batch_length or base)
    replayed = [] if plan.batch_sizes_from is None else read_choices(plan.batch_sizes_from)
    check_choices(replayed, base, base * plan.max_unrolls_per_update)
    return replace(plan, base_batch=base, replayed_sizes=tuple(replayed))


def _with_minibatches(plan: Plan, algorithm: Algorithm, slots: int) -> Plan:
    length, capacity = plan.mini_batch_length, 0
    if learns_through_unroll(algorithm):
        of_minibatches = "mini_batch_size", "mini_batch_length", "num_updates_per_train_iter"
        _refuse_unread(plan, algorithm, *of_minibatches, *_OF_REPLAY)
        return plan
    if isinstance(algorithm, OnPolicyAlgorithm):
        length = length or (1 if is_empty(algorithm.initial_state(1)) else plan.unroll_length)
        if plan.unroll_length % length:
            raise InputError(
                f"TrainerConfig.mini_batch_length is {length}, which does not divide the "
                f"unroll_length of {plan.unroll_length}. Choose one that does."
            )
        _refuse_unread(plan, algorithm, *_OF_REPLAY)
    elif isinstance(algorithm, OffPolicyAlgorithm):
        length = length or (16 if learns_from_sequences(algorithm) else 1)
        capacity = plan.replay_buffer_length or 100_000
        if is_empty(algorithm.initial_state(1)):
            plan = replace(plan, burn_in_length=0)
        if capacity < slots * (needed := plan.burn_in_length + length):
            raise InputError(
                f"TrainerConfig.replay_buffer_length is {capacity}, a total over {slots} "
                f"environments that each need room for {needed}. Raise it to at least "
                f"{slots * needed}."
            )
    else:
        name = type(algorithm).__name__
        raise InputError(f"{name} must extend OnPolicyAlgorithm or OffPolicyAlgorithm.")
    return replace(
        plan,
        mini_batch_size=plan.mini_batch_size or 256,
        mini_batch_length=length,
        num_updates_per_train_iter=plan.num_updates_per_train_iter or 4,
        replay_buffer_length=capacity,
    )


def _refuse_unread(plan: Plan, algorithm: Algorithm, *names: str) -> None:
    defaults = [
        f"TrainerConfig.{name} = {_OF_REPLAY.get(name)}" for name in names if getattr(plan, name)
    ]
    if defaults:
        raise InputError(
            f"{type(algorithm).__name__} never reads a setting that is given. Remove it, or go "
            f"back to the default: {', '.join(defaults)}."
        )
