"""The ways to play a recording: by torch, as native code, or compiled."""
