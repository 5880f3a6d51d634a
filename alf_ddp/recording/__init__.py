"""Records the kernels that a function calls, to call them again without Python and autograd."""
