"""Giving each rank its slice of every global batch. A new kind of loader gets a `Source` here."""
