"""Compiling a run's steps with the real TPU compiler, on a CPU."""
