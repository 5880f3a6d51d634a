"""Steps as data: records, rollouts, replay, the samplers that make minibatches, and returns."""
