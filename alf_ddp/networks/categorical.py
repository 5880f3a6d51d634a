"""torch's categorical distribution, in fewer kernels."""

from typing import Any

from torch import Tensor, distributions
from torch.distributions.utils import lazy_property


class Categorical(distributions.Categorical):
    """Of `logits`, `[B, ..., A]`. On a small batch, torch's takes longer than the network."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = self._param = logits.log_softmax(-1)
        self._num_events = logits.shape[-1]
        distributions.Distribution.__init__(self, logits.shape[:-1], validate_args=False)

    @lazy_property
    def probs(self) -> Tensor:
        return self.logits.exp()

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Categorical":
        return Categorical(self.logits.expand(*batch_shape, self._num_events))
