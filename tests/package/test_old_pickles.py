"""A Learner that was pickled whole with 0.1.0, and not exported, holds our callbacks and loaders. They still open."""

import pickle
from pathlib import Path

from tests.harness import ranks
from tests.learners import learner

# [DistributedTrainer(sync_bn=False), CheckpointCallback("memory://run", every=7), DistributedDL([1, 2, 3, 4], 1, 2)]
PICKLED = (Path(__file__).parent / "fixtures" / "0.1.0.pickle").read_bytes()


def test_our_objects_that_the_first_release_pickled_work():
    def scenario(w):
        trainer, checkpoints, dl = pickle.loads(PICKLED)
        learn = learner(w, cbs=trainer)
        learn.fit(1)
        options = trainer.distrib_options
        return options.sync_bn, checkpoints.checkpoint_options.every, len(learn.recorder.losses), len(dl), dl.dummy

    assert ranks(scenario) == [[False, 7, 7, 2, False]] * 2
