"""Networks built from Gymnasium spaces. Each maps `(input, state)` to `(output, state)`."""

from alf_ddp.networks.action_box import ActionBox, bounded_box
from alf_ddp.networks.actor import ActorDistributionNetwork
from alf_ddp.networks.batch_renorm import BatchRenorm
from alf_ddp.networks.distributions import (
    StructuredDistribution,
    epsilon_greedy,
    mode,
    tanh_log_slope,
)
from alf_ddp.networks.encoding import EncodingNetwork
from alf_ddp.networks.masking import masked
from alf_ddp.networks.roles import make_network
from alf_ddp.networks.shared_encoder import SharedEncoder
from alf_ddp.networks.value import CriticNetwork, QNetwork, ValueNetwork

__all__ = [
    "ActionBox",
    "ActorDistributionNetwork",
    "BatchRenorm",
    "CriticNetwork",
    "EncodingNetwork",
    "QNetwork",
    "SharedEncoder",
    "StructuredDistribution",
    "ValueNetwork",
    "bounded_box",
    "epsilon_greedy",
    "make_network",
    "masked",
    "mode",
    "tanh_log_slope",
]
