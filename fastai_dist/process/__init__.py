"""Ranks, groups, the store, seeds and teardown. Nothing here knows of fastai."""
