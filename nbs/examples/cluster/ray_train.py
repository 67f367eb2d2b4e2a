"""Run train.py's function on a Ray cluster, or on this machine if there is none.

python ray_train.py FOLDER [--workers N] [--gpu]
"""

import argparse
import os
import secrets
from pathlib import Path

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer


def on_each_worker(config, secret):
    os.environ["FASTAI_DIST_SECRET"] = secret
    from train import train  # here, where Ray has made the ranks: importing fastai_dist joins them in a job

    train(config["folder"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", help="for the checkpoints and the result, on a disk that all machines share")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    args = parser.parse_args()
    folder = Path(args.folder).absolute()

    secret = secrets.token_hex()  # for this run, so that the workers need no shared home

    ray.init()
    TorchTrainer(
        lambda config: on_each_worker(config, secret),  # the secret is not in the config, which Ray may log
        train_loop_config={"folder": str(folder)},
        scaling_config=ScalingConfig(num_workers=args.workers, use_gpu=args.gpu),
        run_config=RunConfig(storage_path=str(folder / "ray"), failure_config=FailureConfig(max_failures=3)),
    ).fit()
