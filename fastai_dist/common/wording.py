"""Phrases that many messages share."""

from collections.abc import Iterable


def abbreviate(items: Iterable[str], limit: int = 3, separator: str = ", ", before_count: str = " and ") -> str:
    """Join the first `limit` items and count the rest, as in "a, b, c and 3 more"."""
    listed = list(items)
    shown = separator.join(listed[:limit])
    return f"{shown}{before_count}{len(listed) - limit} more" if len(listed) > limit else shown
