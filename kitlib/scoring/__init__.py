"""Predictions: what they mean, how they are read, matched by id and averaged, and their intervals."""
