"""Augmentation. Every random choice is drawn on the host from a key, and applied where it is cheap."""
