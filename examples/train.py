"""From tars to a small image classifier, on any number of CPU processes. It resumes on any other number.

chunkstore demo --folder demo
torchrun --nproc-per-node 2 examples/train.py photos checkpoint.pt --tars demo/shards  # kill it at any time
torchrun --nproc-per-node 1 examples/train.py photos checkpoint.pt                     # goes on from there

The crops are random. On the same number of processes, a resumed run ends with the same weights, bit for bit.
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
MARGIN = 4
IGNORED = -100


def random_crop(sample: dict, rng: np.random.Generator) -> tuple[torch.Tensor, int]:
    pixels = np.asarray(sample["jpg"].resize((SIDE + MARGIN, SIDE + MARGIN)), np.float32)
    top, left = rng.integers(0, MARGIN + 1, 2)
    crop = pixels[top : top + SIDE, left : left + SIDE]
    # A pad only keeps its rank in step, so it gets the label that the loss ignores.
    label = IGNORED if "__pad__" in sample else sample["cls"]
    return torch.from_numpy(crop / 128 - 1).permute(2, 0, 1), label


def make_model(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.Linear(32, classes),
    )


def save(parts: dict, path: str) -> None:
    """A kill leaves the old checkpoint or the new one, never a part of one."""
    torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.new")
    os.replace(f"{path}.new", path)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("checkpoint")
    parser.add_argument("--tars", help="shards to import first")
    parser.add_argument("--epochs", type=int, default=20)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    if arguments.tars and dist.get_rank() == 0:
        cs.import_tars(arguments.tars, arguments.dataset)  # Once that is done, it does nothing.
    dist.barrier()

    ds = cs.open(arguments.dataset).select("jpg", "cls").decode("pil")
    loader = DataLoader(ds, GLOBAL_BATCH // ranks, shuffle=True, random_transform=random_crop)
    torch.manual_seed(0)
    model = make_model(ds.field("cls")[:].max() + 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if os.path.exists(arguments.checkpoint):
        for name, state in torch.load(arguments.checkpoint).items():
            parts[name].load_state_dict(state)
    parallel = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.epoch, arguments.epochs):
        loader.set_epoch(epoch)
        for images, labels in loader:
            loss = nn.functional.cross_entropy(parallel(images), labels, reduction="sum") / GLOBAL_BATCH
            optimizer.zero_grad()
            # The ranks' gradients are averaged, and here they should add up.
            (loss * ranks).backward()
            optimizer.step()
            total = loss.detach()
            dist.all_reduce(total)
            if dist.get_rank() == 0:
                save(parts, arguments.checkpoint)
                position = loader.state_dict()["position"]
                print(f"epoch {epoch} position {position} loss {total:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
