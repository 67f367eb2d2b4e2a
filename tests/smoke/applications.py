"""One short fit of each of fastai's four applications, with a checkpoint, on data that the script makes."""

from fastai.collab import *
from fastai.tabular.all import *
from fastai.text.all import *
from fastai.vision.all import *

import fastai_dist
from fastai_dist import *


def write_data():
    random = np.random.default_rng(0)
    for index in range(43):
        label = "ab"[index % 2]
        Path("images", label).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 100 + 100 * (index % 2), (24, 24, 3), np.uint8)
        Image.fromarray(pixels).save(f"images/{label}/{index}.png")
        Path("texts", label, f"{index}.txt").mk_write(" ".join(random.choice([label, "cat", "dog"], 5 + index % 7)))
    table = pd.DataFrame({"user": random.integers(0, 9, 103), "item": random.integers(0, 7, 103)})
    return table.assign(rating=(table["user"] % 3).astype("float32"))


def train(name, learn, **options):
    before = [param.detach().clone() for param in learn.model.parameters()]
    with learn.distrib_ctx(**options):
        learn.fit_one_cycle(1, cbs=CheckpointCallback(f"checkpoints/{name}"))
        predictions, _ = learn.get_preds()
    learn.save(name)
    learn.load(name)
    assert len(predictions) == len(learn.dls.valid_ds) and predictions.isfinite().all()
    assert not all(map(torch.equal, before, learn.model.parameters()))
    assert len(set(gather_objects(sum(param.sum().item() for param in learn.model.parameters())))) == 1
    process_state().print(f"{name} is trained")


warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # plain fastai gives it too, with pandas 3
table = rank0_first(write_data)
loading = {"bs": 4, "num_workers": 1}

resize_images("images", max_size=16, dest="small", recurse=True, max_workers=0)
dls = ImageDataLoaders.from_folder("small", valid_pct=0.3, batch_tfms=aug_transforms(), **loading)
train("vision", Learner(dls, XResNet(ResBlock, 1, [1, 1, 1, 1], n_out=2, widen=0.25), metrics=accuracy))

blocks = TextBlock.from_folder(Path("texts"), n_workers=2), CategoryBlock
dls = DataBlock(blocks, get_items=get_text_files, get_y=parent_label).dataloaders(Path("texts"), **loading)
config = {**awd_lstm_clas_config, "emb_sz": 8, "n_hid": 8, "n_layers": 1}
train("text", text_classifier_learner(dls, AWD_LSTM, config=config, pretrained=False, metrics=accuracy))

dls = TabularDataLoaders.from_df(table, cat_names=["user", "item"], y_names="rating", procs=[Categorify], bs=6)
train("tabular", tabular_learner(dls, layers=[8], metrics=rmse), shard="model")

train("collab", collab_learner(CollabDataLoaders.from_df(table, bs=6), n_factors=4, y_range=(-1, 3)))

process_state().print("from", fastai_dist.__file__)
