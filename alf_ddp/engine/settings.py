"""The settings that the engine reads, and the sizes that follow from them for an algorithm."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from alf_ddp.adaptive.batch_size import BatchSize, check_choices, read_choices
from alf_ddp.algorithms.base import (
    Algorithm,
    OffPolicyAlgorithm,
    OnPolicyAlgorithm,
    learns_through_unroll,
)
from alf_ddp.algorithms.temporal_difference import learns_from_sequences
from alf_ddp.common.validation import (
    Count,
    CountOrZero,
    Fraction,
    PathText,
    Positive,
    between,
    integers,
)
from alf_ddp.data.rollout import is_empty
from alf_ddp.environments.agents.roster import Roster
from alf_ddp.errors import InputError
from alf_ddp.networks.encoding import Encoder
from alf_ddp.optim.schedules import ScheduledFraction

_OF_MINIBATCHES = "mini_batch_size", "mini_batch_length", "num_updates_per_train_iter"
_OF_REPLAY = (
    *("replay_buffer_length", "initial_collect_steps", "burn_in_length"),
    *("priority_replay", "her_proportion", "demonstrations"),
)


@dataclass(frozen=True, kw_only=True)
class EngineSettings:
    """The engine's part of `TrainerConfig`, which extends this class and describes each field."""

    unroll_length: Annotated[int, integers(1, 10**6)] = 8
    summarize_grads_and_vars: bool = False
    summarize_noise_scale: bool = False
    partition_optimizer: bool = False
    reduce_scatter_gradients: bool = False
    exact_blocks: Annotated[int, integers(0, 10**4)] | None = None
    max_unrolls_per_update: Annotated[int, integers(1, 10**5)] = 1
    batch_sizes_from: PathText | None = None
    record_steps: bool = True
    native: bool | None = None
    cuda_graphs: bool = True
    tf32: bool | None = None
    compile: bool = False
    bfloat16: bool = False
    mini_batch_size: Annotated[int, integers(1, 10**9)] | None = None
    mini_batch_length: Annotated[int, integers(1, 10**6)] | None = None
    num_updates_per_train_iter: Annotated[int, integers(1, 10**6)] | None = None
    shuffle_each_epoch: bool = True
    replay_buffer_length: Count | None = None  # limited only by the available memory
    initial_collect_steps: CountOrZero = 0
    burn_in_length: Annotated[int, integers(0, 10**6)] = 0
    priority_replay: bool = False
    priority_replay_alpha: Annotated[float, between(0, 10)] = 0.7
    priority_replay_beta: ScheduledFraction = 0.4
    priority_replay_eps: Positive = 1e-6
    her_proportion: Fraction = 0.0
    demonstrations: PathText | None = None
    opponent_pool_size: Annotated[int, integers(0, 1000)] = 0
    opponent_pool_interval: Count = 10
    opponent_pool_share: Fraction = 0.5


class Sizes(NamedTuple):
    """A run's sizes, with the algorithm's defaults filled in. An unused size is 0.

    Attributes:
        minibatch: the number of sequences in a minibatch.
        length: the number of steps in each sequence that are learned from.
        burn_in: the number of steps before those, which only refresh the recurrent state.
        updates: the number of minibatches in an iteration off-policy, or of epochs on-policy.
        replay: the number of steps that the replay buffer holds.
        base_batch: the number of steps in an update's batch, when a round has one unroll.
        replayed_choices: the batch sizes that were read from `batch_sizes_from`.
    """

    minibatch: int = 0
    length: int = 0
    burn_in: int = 0
    updates: int = 0
    replay: int = 0
    base_batch: int = 0
    replayed_choices: tuple[BatchSize, ...] = ()

    @property
    def sequence_length(self) -> int:
        """The number of steps in a sequence from the replay buffer, including the burn-in."""
        return self.burn_in + self.length


def check_agents(settings: EngineSettings, roster: Roster | None, has_opponent: bool) -> None:
    """Refuses the settings that do not fit the number of agents."""
    for name in ("opponent_pool_interval", "opponent_pool_share"):
        is_set = getattr(settings, name) != getattr(EngineSettings, name)
        if is_set and not settings.opponent_pool_size:
            raise InputError(
                f"TrainerConfig.{name} needs a pool of past policies. Set "
                "TrainerConfig.opponent_pool_size."
            )
    if settings.opponent_pool_size and (roster is None or has_opponent):
        reason = "the environment has only one agent"
        if roster:
            reason = "create_environment.opponent already plays those teams"
        raise InputError(
            "With TrainerConfig.opponent_pool_size, past versions of the policy play the other "
            f"teams of a PettingZoo game. But {reason}. Set opponent_pool_size to 0."
        )
    if roster is None:
        return
    if settings.opponent_pool_size:
        roster.require_two_teams("TrainerConfig.opponent_pool_size")
    for name in ("her_proportion", "demonstrations"):
        if getattr(settings, name):
            raise InputError(f"TrainerConfig.{name} is for a single agent. Remove it.")
    if len(roster.groups) > 1 and settings.max_unrolls_per_update > 1:
        raise InputError(
            "TrainerConfig.max_unrolls_per_update would choose another batch size for each group "
            "of agents, and the groups step together. Remove it."
        )


def find_sizes(settings: EngineSettings, algorithm: Algorithm, slots: int) -> Sizes:
    """Computes the run's sizes, and raises for settings that the algorithm cannot use.

    Args:
        slots: the number of slots over all workers, or of rows if there are several agents.
    """
    name = type(algorithm).__name__
    sizes = _minibatch_sizes(settings, algorithm, slots)
    if settings.max_unrolls_per_update > 1 and not isinstance(algorithm, OnPolicyAlgorithm):
        raise InputError(
            f"TrainerConfig.max_unrolls_per_update is for on-policy algorithms, which {name} is "
            "not. Remove it, and raise mini_batch_size instead."
        )
    if settings.bfloat16 and not any(isinstance(each, Encoder) for each in algorithm.modules()):
        raise InputError(
            f"TrainerConfig.bfloat16 acts on the bundled networks, and {name} has none. Set it to "
            "False, and use torch.autocast in your own networks."
        )
    base = settings.unroll_length * slots
    base = min(base, sizes.minibatch * sizes.length or base)
    folder = settings.batch_sizes_from
    replayed = [] if folder is None else read_choices(folder)
    check_choices(replayed, base, base * settings.max_unrolls_per_update)
    return sizes._replace(base_batch=base, replayed_choices=tuple(replayed))


def _minibatch_sizes(settings: EngineSettings, algorithm: Algorithm, slots: int) -> Sizes:
    if not isinstance(algorithm, OnPolicyAlgorithm | OffPolicyAlgorithm):
        name = type(algorithm).__name__
        raise InputError(f"{name} must extend OnPolicyAlgorithm or OffPolicyAlgorithm.")
    if learns_through_unroll(algorithm):
        return Sizes()
    sizes = Sizes(
        minibatch=settings.mini_batch_size or 256, updates=settings.num_updates_per_train_iter or 4
    )
    has_state = not is_empty(algorithm.initial_state(1))
    if isinstance(algorithm, OnPolicyAlgorithm):
        length = settings.mini_batch_length or (settings.unroll_length if has_state else 1)
        if settings.unroll_length % length:
            raise InputError(
                f"TrainerConfig.mini_batch_length is {length}, which does not divide the "
                f"unroll_length of {settings.unroll_length}. Choose a mini_batch_length that "
                "divides it."
            )
        return sizes._replace(length=length)
    sizes = sizes._replace(
        length=settings.mini_batch_length or (16 if learns_from_sequences(algorithm) else 1),
        burn_in=settings.burn_in_length if has_state else 0,
        replay=settings.replay_buffer_length or 100_000,
    )
    if sizes.replay < slots * sizes.sequence_length:
        raise InputError(
            f"TrainerConfig.replay_buffer_length is {sizes.replay}, a total over {slots} "
            f"environments that each need room for {sizes.sequence_length} steps. Raise it to at "
            f"least {slots * sizes.sequence_length}."
        )
    return sizes


def refuse_unread(settings: EngineSettings, algorithms: Collection[Algorithm]) -> None:
    """Raises if the user has given a setting that no group's algorithm reads."""
    name = type(next(iter(algorithms))).__name__
    on_policy = [each for each in algorithms if isinstance(each, OnPolicyAlgorithm)]
    if not settings.shuffle_each_epoch and all(map(learns_through_unroll, on_policy)):
        raise InputError(f"{name} has no epochs. Remove TrainerConfig.shuffle_each_epoch.")
    unread: tuple[str, ...] = _OF_MINIBATCHES if all(map(learns_through_unroll, algorithms)) else ()
    unread += _OF_REPLAY if len(on_policy) == len(algorithms) else ()
    defaults = [
        f"TrainerConfig.{setting} = {getattr(EngineSettings, setting)}"
        for setting in unread
        if getattr(settings, setting)
    ]
    if defaults:
        raise InputError(
            f"{name} never reads a setting that is given. Remove it, or go back to the default: "
            f"{', '.join(defaults)}."
        )
