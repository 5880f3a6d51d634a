"""Tools that let your own training loop run on any number of workers and survive restarts.

They work for any PyTorch training, and do not depend on reinforcement learning.
"""

from alf_ddp.adaptive.parallel import AdaptiveDataParallel
from alf_ddp.adaptive.sample_iterator import AdaptiveDataIterator
from alf_ddp.adaptive.token_iterator import AdaptiveBPTTIterator, BPTTBatch

__all__ = ["AdaptiveBPTTIterator", "AdaptiveDataIterator", "AdaptiveDataParallel", "BPTTBatch"]
