"""The ways to play a recording: by torch, as native code, as CUDA graphs, or compiled."""
