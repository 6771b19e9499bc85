"""Blends and stacks of several models."""
