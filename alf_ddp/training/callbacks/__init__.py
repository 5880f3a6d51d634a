"""The base class of callbacks, the bundled ones, and those that the trainer uses itself."""
