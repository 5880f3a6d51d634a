"""Runs an algorithm: collects steps, samples minibatches, and updates."""
