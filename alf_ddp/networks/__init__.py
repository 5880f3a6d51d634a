"""Networks built from Gymnasium spaces. Each maps `(input, state)` to `(output, state)`."""

from alf_ddp.networks.actor import ActorDistributionNetwork
from alf_ddp.networks.encoding import EncodingNetwork
from alf_ddp.networks.masking import masked
from alf_ddp.networks.value import CriticNetwork, QNetwork, ValueNetwork

__all__ = [
    "ActorDistributionNetwork",
    "CriticNetwork",
    "EncodingNetwork",
    "QNetwork",
    "ValueNetwork",
    "masked",
]
