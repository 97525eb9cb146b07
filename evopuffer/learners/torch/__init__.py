"""The torch learner, which runs an island as one batched network, on any device."""
