"""Records the kernels that a function calls, to call them again without Python and autograd."""

from alf_ddp.recording.declarations import recordable
from alf_ddp.recording.tape import branch, varying

__all__ = ["branch", "recordable", "varying"]
