"""Intervals, comparisons, ensembles and submissions, from predictions alone."""
