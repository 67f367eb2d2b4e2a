"""Metrics and predictions of the whole dataset, from the slices that the ranks have computed."""
