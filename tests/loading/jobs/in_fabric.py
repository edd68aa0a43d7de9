"""A plain loop of torch's, and the same under Fabric, under torchrun."""

import torch
from lightning.fabric import Fabric

from tests.loading.jobs import (
    BATCHINGS,
    EPOCHS,
    IS_DOOMED,
    KILLED,
    KILLED_AFTER,
    falling,
    folder,
    make_loader,
    report,
    step_of,
    torch_loader,
)


def train(fabric, batching, done=0):
    """Each step leaves a checkpoint, and a run goes on from that of step `done`."""
    if batching == "torch":
        loader = torch_loader(sampler=torch.utils.data.DistributedSampler(torch_loader().dataset))
    else:
        loader = make_loader(batching)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    parts = {"optimizer": optimizer, "schedule": falling(optimizer, EPOCHS * len(loader))}
    if batching != "torch":
        parts["loader"] = loader
    batches = fabric.setup_dataloaders(loader) if fabric else loader
    model = fabric.setup_module(model) if fabric else torch.nn.parallel.DistributedDataParallel(model)
    saved = folder() / f"{batching}-{torch.distributed.get_rank()}"
    if done:
        for name, state in torch.load(f"{saved}-{done}").items():
            parts[name].load_state_dict(state)
    trained = []
    for epoch in range(loader.epoch if done else 0, EPOCHS):
        if not fabric:
            loader.sampler.set_epoch(epoch)
        for batch in batches:
            loss = model(batch["x"].float()).tanh().sum()
            (fabric.backward if fabric else torch.Tensor.backward)(loss)
            trained.append(step_of(batch["x"], optimizer))
            optimizer.step()
            parts["schedule"].step()
            if not done:
                torch.save(
                    {name: part.state_dict() for name, part in parts.items()}, f"{saved}-{len(trained)}"
                )
    return trained


def scenarios(fabric, batching):
    unbroken = train(fabric, batching)
    steps = len(unbroken) // EPOCHS
    yield "from 0", unbroken
    for done in (2, steps, steps + 2):
        yield f"from {done}", train(fabric, batching, done)


def main():
    fabric = Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    resumed = train(fabric, "plain", 0 if IS_DOOMED else KILLED_AFTER)
    runs = {}
    for name, own in {"fabric": fabric, "plain torch": None}.items():
        runs[name] = {batching: dict(scenarios(own, batching)) for batching in BATCHINGS}
        runs[name]["torch"] = train(own, "torch")
    runs["fabric"]["plain"][KILLED] = resumed
    report(fabric.global_rank, runs["fabric"] | {"plain torch": runs["plain torch"]})


if __name__ == "__main__":
    main()
