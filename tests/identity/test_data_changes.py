"""A fit on other data, or data that is loaded in another way, never gets the old result."""

import pytest
from fastai.tabular.all import *
from fastai.text.data import LMDataLoader
from fastai.vision.all import *
from torch.utils import data as td

from tests.checkpoint.runs import new_run
from tests.harness import job, ranks, values

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)


def regression(dls, inputs=4):
    return Learner(dls, nn.Sequential(Flatten(), nn.Linear(inputs, 1)), loss_func=MSELossFlat())


def table():
    return pd.DataFrame(X.numpy(), columns=["a", "b", "c", "price"]).assign(cost=lambda df: -df.price)


def target_column(name):
    options = {"cont_names": ["a", "b"], "procs": [Normalize], "valid_idx": range(8), "bs": 8, "num_workers": 0}
    return tabular_learner(TabularDataLoaders.from_df(table(), y_names=name, **options), layers=[4])


def column_reader(name):
    block = DataBlock((RegressionBlock, RegressionBlock), get_x=ColReader(["a", "b"]), get_y=ColReader(name))
    return regression(block.dataloaders(table(), bs=8, num_workers=0), 2)


def of_torch(**options):
    dataset = td.TensorDataset(X, Y)
    return regression(DataLoaders(td.DataLoader(dataset, 8, **options), td.DataLoader(dataset, 8)))


def fold_by_sampler(rows):
    return of_torch(sampler=td.SubsetRandomSampler(rows))


def collate_function(scale):
    return of_torch(collate_fn=lambda items: [field * scale for field in td.default_collate(items)])


def item_weights(power):
    sets = Datasets(list(range(40)), [[lambda i: X[i]], [lambda i: Y[i]]], splits=[range(32), range(32, 40)])
    return regression(sets.weighted_dataloaders(np.arange(32.0) ** power + 1, bs=8, num_workers=0))


def sequence_length(length):
    loaders = [LMDataLoader([torch.arange(50) % 10] * 4, bs=2, seq_len=length, shuffle=True) for _ in "tv"]
    return Learner(DataLoaders(*loaders), nn.Embedding(10, 10), loss_func=CrossEntropyLossFlat())


def stream(scale):
    class Rows(td.IterableDataset):
        def __iter__(self):
            return zip(X * scale, Y)

    return regression(DataLoaders(td.DataLoader(Rows(), 8), td.DataLoader(Rows(), 8)))


def images(count=20, degrees=10.0, red=0):
    files = [Path(f"{row % 2}-{row}.png") for row in range(count)]
    for row, file in enumerate(files):
        Image.new("RGB", (4, 4), (red if row == 7 else row % 256, 90, 0)).save(file)
    options = {"seed": 1, "bs": 64 if count > 20 else 4, "num_workers": 0}
    transforms = aug_transforms(max_rotate=degrees)
    dls = ImageDataLoaders.from_name_func(".", files, lambda name: name[0], batch_tfms=transforms, **options)
    return Learner(dls, nn.Sequential(Flatten(), nn.Linear(48, 2)))


def augmentation(degrees):
    return images(degrees=degrees)


def one_file_of_many(red):
    return images(400, red=red)


def one_label_of_many(label):
    class Rows:
        def __init__(self):
            self.answers = (torch.arange(100_000) % 1000).index_fill(0, torch.tensor(12_345), label)

        def __len__(self):
            return len(self.answers)

        def __getitem__(self, index):
            return X[index % 40], self.answers[index].float()

    dls = DataLoaders(*(td.DataLoader(Rows(), 8, sampler=range(16)) for _ in "tv"))
    return regression(dls)


CASES = [
    (target_column, "price", "cost", "the training batches"),
    (column_reader, "price", "cost", "the items that the training set loads"),
    (fold_by_sampler, range(16), range(16, 32), "the order in which the training loader draws"),
    (collate_function, 1, 5, "the training batches"),
    (item_weights, 0, 3, "the order in which the training loader draws"),
    (sequence_length, 5, 20, "the training batches"),
    (stream, 1, 2, "the training batches"),
    (augmentation, 10.0, 90.0, "the batch transforms of the training set"),
    (one_file_of_many, 7, 200, "the files of the (training|validation) set"),
    (one_label_of_many, 345, 346, r"the items of the training set \(dataset.answers\)"),
]


@pytest.mark.slow
def test_a_new_run_is_refused_with_what_differs_and_a_later_fit_of_one_run_trains():
    def scenario(w):
        def fit(make, value):
            set_seed(0)
            learn = make(value)
            with learn.no_bar(), learn.no_logging():
                learn.fit(1, 0.01, cbs=w.fd.CheckpointCallback(make.__name__, keep=1))

        for make, first, second, message in CASES:
            fit(make, first)
            new_run()
            with pytest.raises(RuntimeError, match=f"another experiment.*differs in {message}"):
                fit(make, second)
            fit(make, first)
            fit(make, second)
            assert [name[:4] for name in sorted(os.listdir(make.__name__))] == ["fit1", "fit2"]

    [outcome] = job(scenario, 1)
    values([outcome])
    assert re.findall(r"(\w+) fit (\d)", outcome.out) == [("skipping", "1")] * len(CASES)
    assert "heckpoint" not in outcome.err


def test_ranks_that_load_other_items_are_refused_wherever_the_dataset_keeps_them():
    class Rows:
        def __init__(self, order):
            self.anything = order

        def __len__(self):
            return len(self.anything)

        def __getitem__(self, index):
            return X[self.anything[index]], Y[self.anything[index]]

    def scenario(w):
        order = np.random.default_rng(w.rank).permutation(40)
        in_a_closure = Datasets(list(range(40)), [[lambda i: X[order[i]]], [lambda i: Y[order[i]]]])
        for dataset in (Rows(order), td.Subset(Rows(order), range(20)), in_a_closure):
            learn = regression(DataLoaders(*(TfmdDL(dataset, bs=4, num_workers=0) for _ in "tv")))
            with pytest.raises(RuntimeError, match="ranks disagree on the items of the training set"), w.ctx(learn):
                learn.fit(1)

    ranks(scenario)
