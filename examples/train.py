"""Trains a small image classifier on any number of CPU processes, and resumes on any other number.

chunkstore demo --folder demo
torchrun --nproc-per-node 2 examples/train.py demo/dataset checkpoint.pt    # kill it at any time
torchrun --nproc-per-node 1 examples/train.py demo/dataset checkpoint.pt    # goes on from there
"""

import argparse
import os

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import chunkstore as cs
from chunkstore.torch import DataLoader

GLOBAL_BATCH = 32
SIDE = 32


def prepare(sample: dict) -> tuple[torch.Tensor, int]:
    pixels = np.asarray(sample["jpg"].convert("RGB").resize((SIDE, SIDE)), np.float32)
    # A pad only keeps its rank in step, so it gets the label that the loss ignores.
    return torch.from_numpy(pixels / 128 - 1).permute(2, 0, 1), -100 if "__pad__" in sample else sample["cls"]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoint")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()

    ds = cs.open(arguments.dataset).select("jpg", "cls").decode("pil")
    loader = DataLoader(ds, GLOBAL_BATCH // ranks, shuffle=True, transform=prepare)
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()]
    model = nn.Sequential(
        *layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(32, ds.field("cls")[:].max() + 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if os.path.exists(arguments.checkpoint):
        for name, state in torch.load(arguments.checkpoint).items():
            parts[name].load_state_dict(state)
    parallel = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, arguments.epochs):
        loader.set_epoch(epoch)
        for images, labels in loader:
            loss = (
                nn.functional.cross_entropy(parallel(images), labels, reduction="sum") * ranks / GLOBAL_BATCH
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            dist.all_reduce(total := loss.detach() / ranks)
            if dist.get_rank() == 0:
                torch.save(
                    {name: part.state_dict() for name, part in parts.items()}, f"{arguments.checkpoint}.new"
                )
                os.replace(f"{arguments.checkpoint}.new", arguments.checkpoint)
                print(
                    f"epoch {epoch} position {loader.state_dict()['position']} loss {total:.4f}", flush=True
                )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
