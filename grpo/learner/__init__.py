"""From a batch of groups to new weights, and to checkpoints."""
