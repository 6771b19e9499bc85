"""From frozen features to an entry: `embed`, `probe` and `baseline`."""
