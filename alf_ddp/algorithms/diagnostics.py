"""Metrics that show how well a critic fits its targets, and how much a policy explores."""

import math
from collections.abc import Mapping

from torch import Tensor
from torch.distributions import Distribution

from alf_ddp.algorithms.context import current_context
from alf_ddp.networks.distributions import deviation

# Only means can be combined over workers and updates. So the algorithm reports these moments, and
# `with_critics_metrics` turns them into the metrics that users see.
_MOMENTS = _TARGET, _TARGET_SQUARE, _ERROR_SQUARE, _REWARD_SQUARE = tuple(
    f"moments/{name}" for name in ("target", "target_square", "error_square", "reward_square")
)


def summarize_critic(name: str, value: Tensor, target: Tensor, reward: Tensor) -> None:
    """Reports how well a critic fits its targets.

    The metrics are the critic's mean value, `td_error`, `explained_variance` and `reward_size`. The
    run uses them to warn you if the critic diverges.

    Args:
        name: the name of the metric for the mean value, either 'q_value' or 'value'.
        value: the critic's estimates, `[T, B]`.
        target: the targets that the critic is trained towards, `[T, B]`.
        reward: the rewards of the same steps, `[T, B]`.
    """
    report, value, target = current_context().report, value.detach(), target.detach()
    report(name, value)
    report(_TARGET, target)
    report(_TARGET_SQUARE, target.double().square())
    report(_ERROR_SQUARE, (target - value).square())
    report(_REWARD_SQUARE, reward.square())


def summarize_policy(policy: Distribution) -> None:
    """Reports the standard deviation of a normal policy as the metric `policy_std`.

    For any other kind of policy, this function reports nothing.
    """
    if (values := deviation(policy)) is not None:
        current_context().report("policy_std", values)


def with_critics_metrics(means: Mapping[str, float], prefix: str = "") -> dict[str, float]:
    """`means`, with the moments that `summarize_critic` has reported turned into its metrics.

    Args:
        prefix: begins the names of the algorithm's metrics.
    """
    moments = [prefix + name for name in _MOMENTS]
    metrics = {name: mean for name, mean in means.items() if name not in moments}
    if not means.keys() >= set(moments):
        return metrics
    target, target_square, error_square, reward_square = (means[name] for name in moments)
    error = target - means.get(f"{prefix}q_value", means.get(f"{prefix}value", target))
    variance = target_square - target * target
    is_constant = not variance > 1e-9 * target_square
    found = {
        "td_error": math.sqrt(error_square),
        "explained_variance": math.nan
        if is_constant
        else 1 - (error_square - error * error) / variance,
        "reward_size": math.sqrt(reward_square),
    }
    # An algorithm's own metric of the same name wins.
    return {prefix + name: value for name, value in found.items()} | metrics
