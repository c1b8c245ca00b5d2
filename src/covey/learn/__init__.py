"""What a node computes: local training, derivatives and counts for metrics."""
