"""Every patch of fastai or torch, and every private name of theirs that the package uses."""
