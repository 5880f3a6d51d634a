"""Tells the user when the metrics show that learning has gone wrong, and what to try."""

import logging
import math
import statistics
from typing import TYPE_CHECKING

from gymnasium import spaces

from alf_ddp.algorithms import OffPolicyAlgorithm
from alf_ddp.algorithms.groups import metrics_prefix
from alf_ddp.engine.learner import Learner
from alf_ddp.environments.agent_rows import AgentRows
from alf_ddp.environments.nested_spaces import leaves
from alf_ddp.networks.action_box import ActionBox
from alf_ddp.training.callbacks.callback import Callback, Metrics
from alf_ddp.training.reporting.reporter import Reporter

if TYPE_CHECKING:
    from alf_ddp.training.callbacks.runner import Run

_log = logging.getLogger(__name__)

_LEAST_ENTROPY = 0.02  # in nats. The likeliest of two actions then has a chance of 99.7%.
_LEAST_STD = 0.01  # in half-widths of the box
_MOST_KL, _ITERATIONS_OF_HIGH_KL = 0.5, 5  # the usual range is 0.001 to 0.1
# A value counts as diverged above this multiple of what the largest rewards could add up to.
_VALUE_MARGIN = 10
_LONGEST_HORIZON = 10_000


class HealthWatch(Callback):
    """Looks at each summary, and gives each of its warnings at most once in a start.

    Args:
        starts_trained: the first weights are another run's. The first returns then say nothing
            about whether the task has been solved.
    """

    def __init__(
        self, learner: Learner, group: str, reporter: Reporter, starts_trained: bool
    ) -> None:
        self._algorithm, self._group, self._reporter = learner.algorithm, group, reporter
        self._checks = [self._diverging_critic, self._high_kl]
        space = learner.rows.action_space
        # The entropy of a mixed action has no level that marks a collapse.
        is_mixed = any(path and isinstance(leaf, spaces.Box) for path, leaf in leaves(space))
        # Agents that play each other have the same mean return however good they become.
        has_agents = isinstance(learner.rows, AgentRows)
        if not (starts_trained or is_mixed or has_agents):
            self._checks.append(self._collapsed_entropy)
        self._is_off_policy = isinstance(learner.algorithm, OffPolicyAlgorithm)
        self._half_width = None  # for discrete actions
        if isinstance(space, spaces.Box):
            # The policies of SAC and its like are normal before a tanh, and so in half-widths.
            self._half_width = 1 if self._is_off_policy else ActionBox(space).radius.mean().item()
        self._largest_reward = 1.0
        self._last_iteration_of_usual_kl = 0

    def on_start(self, run: "Run") -> None:
        self._last_iteration_of_usual_kl = run.iteration

    def on_summary(self, run: "Run", metrics: Metrics) -> None:
        prefix, whose = metrics_prefix(self._group), self._group and f" in the group {self._group},"
        metrics = {name.removeprefix(prefix): value for name, value in metrics.items()}
        for check in list(self._checks):
            if run.is_chief and (warning := check(metrics)):
                _log.warning("At %s steps,%s %s", f"{run.env_steps:,}", whose, warning)
                self._checks.remove(check)

    def _collapsed_entropy(self, metrics: Metrics) -> str | None:
        """Warns of a policy that has stopped exploring, unless its return has improved."""
        if self._half_width is None:
            entropy = metrics.get("loss/entropy", metrics.get("entropy"))
            is_low = entropy is not None and entropy < _LEAST_ENTROPY
            finding = f"its entropy is {entropy or 0:.2g}"
        else:
            std = metrics.get("policy_std")
            is_low = std is not None and std < _LEAST_STD * self._half_width
            finding = f"its deviation is {std or 0:.2g}"
        if not is_low or self._has_improved(metrics):
            return None
        loss = type(getattr(self._algorithm, "loss", None)).__name__
        remedy = "raise the weight of the entropy in the loss"
        if hasattr(self._algorithm, "target_entropy"):
            remedy = f"raise {type(self._algorithm).__name__}.target_entropy"
        elif hasattr(getattr(self._algorithm, "loss", None), "entropy_regularization"):
            remedy = f"raise {loss}.entropy_regularization, to 0.01 or more"
        return (
            f"the policy's entropy has collapsed: {finding}, so it has stopped exploring, and the "
            "return is no better than at the start. Lower the learning rate (Adam.lr), or "
            f"{remedy}."
        )

    def _has_improved(self, metrics: Metrics) -> bool:
        first, now = self._reporter.first_returns, metrics["average_return"]
        if now is None or len(first) < 2 or metrics["episodes"] < 2 * len(first):
            return True  # nothing speaks against it yet
        return bool(now > statistics.fmean(first) + 0.5 * _deviation(first) + 1e-9)

    def _diverging_critic(self, metrics: Metrics) -> str | None:
        value = metrics.get("q_value", metrics.get("value"))
        if value is None or metrics.get("reward_size") is None:
            return None
        bonus = (metrics.get("alpha") or 0) * abs(metrics.get("entropy") or 0)
        self._largest_reward = max(self._largest_reward, metrics["reward_size"] + bonus)
        horizon = 1 / max(1 - self._algorithm.gamma, 1 / _LONGEST_HORIZON)
        size, limit = max(abs(value), metrics["td_error"] or 0), self._largest_reward * horizon
        if size <= _VALUE_MARGIN * limit:
            return None
        name, remedy = type(self._algorithm).__name__, "set TrainerConfig.normalize_observations"
        if hasattr(self._algorithm, "target_update_period") and self._is_off_policy:
            remedy = f"move the target networks more slowly ({name}.target_update_period)"
        return (
            f"the critic is diverging: its values or its errors have reached {size:,.0f}, and "
            f"rewards of this size can explain about {limit:,.0f}. Lower the learning rate "
            f"(Adam.lr), or {remedy}."
        )

    def _high_kl(self, metrics: Metrics) -> str | None:
        if (kl := metrics.get("loss/kl")) is None or kl <= _MOST_KL:
            self._last_iteration_of_usual_kl = metrics["iteration"]
        if metrics["iteration"] - self._last_iteration_of_usual_kl < _ITERATIONS_OF_HIGH_KL:
            return None
        return (
            f"the KL stays far above its usual range: it is {kl:.2g}, and should be under 0.1. The "
            "updates move the policy too far from the one that collected the data. Lower the "
            "learning rate (Adam.lr), or set PPOAlgorithm.adaptive_kl = 0.01."
        )


def _deviation(values: list[float]) -> float:
    return statistics.pstdev(values) if all(map(math.isfinite, values)) else 0
