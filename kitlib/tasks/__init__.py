"""What a target means, and the metrics that score it."""
