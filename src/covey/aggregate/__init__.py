"""The sum: the only way that anything leaves a node."""
