"""What DQN, SAC and TD3 share: their TD target, and the states of any recurrent networks."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from alf_ddp.algorithms.base import Algorithm, OffPolicyAlgorithm
from alf_ddp.common.nests import map_tensors
from alf_ddp.common.validation import Fraction, Positive, check_arguments
from alf_ddp.data.records import Transitions
from alf_ddp.data.returns import lambda_targets, sequence_targets
from alf_ddp.data.rollout import is_empty
from alf_ddp.errors import InputError
from alf_ddp.networks.recurrent import initial_state_of, require_no_state
from alf_ddp.optim.optimizers import Optimizer

_TARGET = "target_"  # the prefix that turns a network's name into its target network's name


class TdAlgorithm(OffPolicyAlgorithm):
    """The base class of DQN, SAC and TD3.

    The state has an entry for each recurrent network, by name, or is empty if no network is
    recurrent.

    Args:
        td_lambda: above 0, targets are lambda-returns within each sequence of a minibatch.
        huber_delta: the error beyond which the critic's loss grows linearly; None for never.
    """

    _recurrent_networks: tuple[str, ...] = ()

    def __init__(
        self,
        optimizer: Optimizer | None,
        gamma: float,
        n_step: int,
        td_lambda: Fraction,
        huber_delta: Positive | None,
    ) -> None:
        super().__init__(optimizer, gamma, n_step)
        name = type(self).__name__
        check_arguments(name, TdAlgorithm.__init__, locals())
        if td_lambda and n_step > 1:
            raise InputError(
                f"{name} has both a td_lambda and an n_step, which are two ways to compute the "
                "target. Set td_lambda to 0, or n_step to 1."
            )
        self.td_lambda, self.huber_delta = td_lambda, huber_delta

    @property
    def is_recurrent(self) -> bool:
        return bool(self._recurrent_networks)

    def initial_state(self, batch_size: int) -> Any:
        states = {
            x: initial_state_of(self.get_submodule(x), batch_size) for x in self._recurrent_networks
        }
        return states or ()

    def state_with_action(self, observation: Any, action: Tensor, before: Any, after: Any) -> Any:
        """Returns the state `after` as it would be if the step from `before` had taken `action`.

        This is needed when a random action replaces the algorithm's own.
        """
        critics = [x for x in self._recurrent_networks if x.startswith("critics.")]
        if not (critics and action.is_floating_point()):  # only those read the action
            return after
        memory = self._memory_from(before)
        features = self.get_submodule("shared_encoder")(observation)
        memory.follow(map(self.get_submodule, critics), (features, action))
        return after | {name: x for name, x in memory.state().items() if "critics." in name}

    def _find_recurrent_networks(self) -> None:
        networks: dict[str, nn.Module] = {}
        for name, child in self.named_children():
            is_list = isinstance(child, nn.ModuleList)
            members = {f"{name}.{key}": each for key, each in child.named_children()}
            networks |= members if is_list else {name: child}
        self._recurrent_networks = tuple(
            k for k, x in networks.items() if not is_empty(initial_state_of(x, 1))
        )

    def _memory_from(self, state: Any) -> "Memory":
        return Memory({self.get_submodule(name): name for name in self._recurrent_networks}, state)

    def _td_target(self, experience: Transitions, next_value: Tensor) -> Tensor:
        """Returns the TD target `[T, B]`, given the values of the next observations."""
        steps = experience.reward, experience.discount, next_value, experience.done
        if self.td_lambda:
            return lambda_targets(*steps, self.td_lambda)
        return sequence_targets(*steps, self.n_step if self._recurrent_networks else 1)


def learns_from_sequences(algorithm: Algorithm) -> bool:
    """Whether the algorithm is recurrent, and so sums its n-step returns itself.

    Replay cannot sum them in advance, because a recurrent network must see the steps in between.
    """
    return isinstance(algorithm, TdAlgorithm) and algorithm.is_recurrent


class Memory:
    """Calls networks for one step, each recurrent one with its own part of `state`."""

    def __init__(self, names: dict[nn.Module, str], state: Any) -> None:
        self._names, self._before = names, state
        self._after: dict[str, Any] = {}

    def step(self, network: nn.Module, inputs: Any) -> Any:
        """Returns the network's output for this step's `inputs`, and keeps its new state."""
        name = self._names.get(network)
        output, state = network(inputs, self._before[name] if name else ())
        if name:
            self._after[name] = state
        else:
            require_no_state(network, state)
        return output

    def peek(self, network: nn.Module, inputs: Any) -> Any:
        """Like `step`, but discards the new state. Use it for an action that was not taken."""
        name = self._names.get(network)
        # Through the state, the actor's loss would train the critic's earlier steps.
        return network(inputs, map_tensors(Tensor.detach, self._before[name]) if name else ())[0]

    def next(self, network: nn.Module, next_inputs: Any, inputs: Any) -> Any:
        """Returns the output for `next_inputs`, after the network has seen this step's `inputs`."""
        self.follow([network], inputs)
        name = self._names.get(network)
        return network(next_inputs, self._after[name] if name else ())[0]

    def follow(self, networks: Iterable[nn.Module], inputs: Any) -> None:
        """Steps each recurrent one of `networks` on `inputs`, unless it has stepped already."""
        for network in networks:
            if network in self._names and self._names[network] not in self._after:
                self.step(network, inputs)

    def state(self) -> Any:
        """Returns the state for the next step.

        A target network that has not run takes the state of the network that it is a copy of.
        """
        if not self._names:
            return self._before
        after = self._before | self._after
        return self._before | {
            name: after[name if name in self._after else name.removeprefix(_TARGET)]
            for name in self._names.values()
        }
