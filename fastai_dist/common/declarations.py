"""`per_rank = True`: the user's word that some code is right on this rank's slice of a batch, and wants that."""

_PER_RANK = "per_rank"


def is_per_rank(code: object) -> bool:
    """Whether a module, a callback, a hook, a transform or a collate function is declared so."""
    attributes = getattr(code, "__dict__", {})  # a callback would pass the question on to the Learner and its model
    return bool(attributes.get(_PER_RANK, getattr(type(code), _PER_RANK, False)))
