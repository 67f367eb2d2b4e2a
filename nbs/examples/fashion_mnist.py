"""A small batch-norm CNN on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017; MIT licence), from Debian's package.

apt install dataset-fashion-mnist
fastai-dist launch -n 2 fashion_mnist.py    # or, for the same result from one process: python fashion_mnist.py
"""

import gzip

from fastai.vision.all import *

FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(name, header):
    if not FOLDER.exists():
        raise FileNotFoundError(f"There is no {FOLDER}. Run: apt install dataset-fashion-mnist")
    with gzip.open(FOLDER / name) as file:
        return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8, offset=header)


def dataset(part):
    images = read(f"{part}-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    return torch.utils.data.TensorDataset(
        (images / 255 - 0.286) / 0.353, read(f"{part}-labels-idx1-ubyte.gz", 8).long()
    )


def small_cnn():
    layers = [ConvLayer(1, 16), nn.MaxPool2d(2), ConvLayer(16, 32), nn.MaxPool2d(2), ConvLayer(32, 64)]
    return nn.Sequential(*layers, Flatten(), nn.Linear(64 * 7 * 7, 10))


if __name__ == "__main__":
    from fastai_dist import *

    set_seed(0)
    test = dataset("t10k")
    dls = DataLoaders(DataLoader(dataset("train"), bs=128, shuffle=True), DataLoader(test, bs=256))
    learn = Learner(dls, small_cnn(), CrossEntropyLossFlat(), metrics=accuracy)
    with learn.distrib_ctx(split_batches=True):
        learn.fit_one_cycle(2, 5e-3)
        predictions, _ = learn.get_preds()
    process_state().print(f"test accuracy {accuracy(predictions, test.tensors[1]).item():.2%}")
