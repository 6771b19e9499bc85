"""Backbones, their weights, and the head."""

from kitlib._optional import prefer_jax_backend

prefer_jax_backend()
