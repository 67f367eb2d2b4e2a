"""Classify scikit-learn's handwritten digits on several processes. Nothing is downloaded.

fastai-dist launch -n 2 digits.py [folder for the images]
"""

from fastai.vision.all import *
from sklearn.datasets import load_digits

from fastai_dist import *


def write_images(folder):
    print("preparing data")
    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(folder / str(label) / f"{index}.png")
    return folder


set_seed(1)
path = rank0_first(write_images, Path(sys.argv[1] if len(sys.argv) > 1 else "digits"))

dls = DataBlock(
    blocks=(ImageBlock(PILImageBW), CategoryBlock),
    get_items=lambda folder: get_image_files(folder).sorted(),
    get_y=parent_label,
    splitter=RandomSplitter(),
    item_tfms=Resize(32),
    batch_tfms=Normalize(),
).dataloaders(path, bs=32, num_workers=0)

model = XResNet(ResBlock, 1, [1, 1, 1, 1], c_in=1, n_out=10, widen=0.25)
learn = Learner(dls, model, metrics=[accuracy, top_k_accuracy])
if process_state().device.type == "cuda":
    learn.to_fp16()

with learn.distrib_ctx():
    learn.fit_flat_cos(6, 1e-2, cbs=MixUp(0.1))
    predictions, labels = learn.get_preds()

process_state().print(f"accuracy {accuracy(predictions, labels).item():.1%} on {process_state().world_size} rank(s)")
