"""Metrics, ensembles and submissions, with NumPy, pandas and scikit-learn only."""
