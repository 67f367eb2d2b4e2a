"""Checkpoints: `callback` decides when, `contents` what, and `folder` where."""
