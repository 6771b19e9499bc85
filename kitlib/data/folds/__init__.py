"""Dealing rows into folds."""
