"""A training function that leaves each rank's place in a file, whatever has started it."""

TRAIN = """
    import json, os
    from fastai.test_utils import synth_learner
    from fastai_dist import *

    def train(**options):
        learn = synth_learner()
        before = learn.model.a.item()
        with learn.distrib_ctx(**options):
            learn.fit(1, 0.1)
        weights = gather_objects(learn.model.a.item())
        state = process_state()
        place = [state.rank, state.local_rank, state.world_size, os.environ.get("RANK")]
        with open(f"rank-{state.rank}", "w") as file:
            json.dump([*place, len(set(weights)) == 1 and weights[0] != before], file)
"""
TWO = ['[0, 0, 2, "0", true]', '[1, 1, 2, "1", true]']
ONE_ON_EACH = ['[0, 0, 2, "0", true]', '[1, 0, 2, "1", true]']


def ranks(folder):
    return [path.read_text() for path in sorted(folder.glob("rank-*"))]
