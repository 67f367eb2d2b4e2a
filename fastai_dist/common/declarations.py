"""`per_rank = True`, by which users declare that their code is right on a rank's slice, and is to be given one."""


def is_per_rank(code: object) -> bool:
    """Return whether a module, a callback, a hook, a transform or a collate function has `per_rank = True`."""
    attributes = getattr(code, "__dict__", {})  # a callback's getattr would ask the Learner and its model
    return bool(attributes.get("per_rank", getattr(type(code), "per_rank", False)))
