"""Each rank loads the file that it asked for."""

import pytest
from fastai.vision.all import *

from tests.harness import ranks
from tests.learners import learner


@pytest.mark.parametrize("shared_disk", [True, False])
def test_ranks_that_ask_for_different_files_each_get_theirs_or_an_error(shared_disk):
    def scenario(w):
        if not shared_disk:
            os.mkdir(f"disk{w.rank}")
            os.chdir(f"disk{w.rank}")
        learn = learner(w)
        bias = learn.model[0].bias.data
        barrier = w.fd.process_state().barrier

        def write(name, value):
            bias.fill_(value)
            Path(f"models/{name}").parent.mkdir(parents=True, exist_ok=True)
            torch.save(learn.model.state_dict(), f"models/{name}.pth")

        def save(name, value):
            bias.fill_(value)
            Path(f"models/{name}").parent.mkdir(parents=True, exist_ok=True)
            learn.save(name, with_opt=False)

        def load(name):
            bias.fill_(-1)
            learn.load(name, with_opt=False)
            return int(bias[0])

        read = {}
        write(f"own{w.rank}/model", 10 + w.rank)
        read["its own"] = load(f"own{w.rank}/model")

        write(f"fold{w.rank}/model", 0)  # from an earlier run
        barrier()
        for fold in range(w.size):
            save(f"fold{fold}/model", 20 + fold)
        read["one that the job saved"] = load(f"fold{w.rank}/model")

        barrier()
        write(f"fold{w.rank}/model", 30 + w.rank)
        read["one that it has replaced"] = load(f"fold{w.rank}/model")

        save(f"temporary{w.rank}/model", 40 + w.rank)
        read["its name for rank 0's"] = load(f"temporary{w.rank}/model")

        try:
            read["a missing one"] = load("own0/model" if w.rank == 0 else "missing/model")
        except FileNotFoundError as error:
            read["a missing one"] = str(error).partition(",")[0]

        folder = Path(f"cwd{w.rank}")
        folder.mkdir()
        os.chdir(folder)
        write("model", 50 + w.rank)
        read["one name in two folders"] = load("model")
        return list(read.values())

    assert ranks(scenario, 3, machines=2) == [
        [10, 20, 30, 40, 10, 50],
        [11, 21, 31, 40, "Rank 1 has no file models/missing/model.pth", 51],
        [12, 22, 32, 40, "Rank 2 has no file models/missing/model.pth", 50],  # on another machine it is the same path
    ]
