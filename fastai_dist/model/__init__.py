"""Keeping the copies of a model the same: its loss, gradients, batch norm, optimizer and weights."""
