"""Uses what a run has learned: acting, evaluation, video and export. One process, on the CPU."""

from alf_ddp.policies.policy import Policy, load_policy
from alf_ddp.policies.scores import Scores

__all__ = ["Policy", "Scores", "load_policy"]
