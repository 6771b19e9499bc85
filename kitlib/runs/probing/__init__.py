"""Frozen backbones: `embed` gives their features, and `probe` fits a model to those."""
