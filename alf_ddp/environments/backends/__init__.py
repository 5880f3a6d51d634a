"""The ways to step a range of slots: Gymnasium, subprocesses, Atari and batched simulators."""
