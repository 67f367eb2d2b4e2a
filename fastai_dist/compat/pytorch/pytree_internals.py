"""torch's pytree registry, which says how to take a container apart and build it again. Its module is private."""

from typing import Any

from torch.utils import _pytree


def pytree_children(value: object) -> list[Any] | None:
    """Return the direct children of `value`, or None if pytree does not know its type."""
    node = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(value))
    return None if node is None else node.flatten_fn(value)[0]


def pytree_rebuild(value: object, children: list[Any]) -> Any:
    """Return a container like `value` that holds `children`, or None if pytree does not know its type."""
    node = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(value))
    return None if node is None else node.unflatten_fn(children, node.flatten_fn(value)[1])
