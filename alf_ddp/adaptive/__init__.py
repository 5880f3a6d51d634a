"""Your own training loop on any number of workers, through restarts. Nothing here knows of RL."""

from alf_ddp.adaptive.parallel import AdaptiveDataParallel
from alf_ddp.adaptive.samples import AdaptiveDataIterator
from alf_ddp.adaptive.tokens import AdaptiveBPTTIterator, BPTTBatch

__all__ = ["AdaptiveBPTTIterator", "AdaptiveDataIterator", "AdaptiveDataParallel", "BPTTBatch"]
