"""A loader that was made before there were ranks shares the machine's cores among them too."""

import pytest
from fastai.vision.all import *

from tests.harness import job, values
from tests.learners import learner, points

pytestmark = pytest.mark.slow


class WorkerCount(Transform):
    """Writes how many workers the loader has into the targets."""

    def encodes(self, item: list):
        info = torch.utils.data.get_worker_info()
        return item[0], tensor(info.num_workers if info else 0)


def test_the_default_number_of_workers_is_divided_and_a_chosen_one_is_not():
    def scenario(w):
        from fastai_dist.patches import cpu_share

        cpu_share.num_cpus = cpu_share.usable_cores = lambda: 2
        defaults.cpus = 2
        counts = []
        for options in ({}, {"num_workers": 2}):
            dl = TfmdDL([list(item) for item in points(8)], bs=2, after_item=WorkerCount(), **options).new()
            learn = learner(w, dls=lambda dl=dl: DataLoaders(dl, dl, device="cpu"))
            with learn.distrib_ctx(nprocs=2):
                counts.append(int(learn.get_preds()[1][0]))  # the first row is rank 0's
        return counts

    assert values(job(scenario, 1)) == [[1, 2]]
