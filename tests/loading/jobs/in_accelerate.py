"""Accelerate, under torchrun."""

import pytest
import torch
from accelerate import Accelerator

import chunkstore as cs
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


def prepare(batching, **options):
    """Accelerate's own recipe: the schedule is sized before all is prepared."""
    accelerator = Accelerator(cpu=True, **options)
    loader = torch_loader() if batching == "torch" else make_loader(batching)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return accelerator, *accelerator.prepare(
        model, optimizer, loader, falling(optimizer, EPOCHS * len(loader))
    )


def train(batching, checkpoint=None, done=0, skip=False):
    accelerator, model, optimizer, loader, schedule = prepare(batching)
    saved = folder() / batching
    if checkpoint:
        accelerator.load_state(saved / checkpoint)
    first_epoch, skipped = divmod(done, len(loader)) if skip else (getattr(loader, "epoch", 0), 0)
    trained = []
    for epoch in range(first_epoch, EPOCHS):
        batches = loader
        if skip and epoch == first_epoch:
            batches = accelerator.skip_first_batches(loader, skipped)
        for batch in batches:
            accelerator.backward(model(batch["x"].float()).tanh().sum())
            trained.append(step_of(batch["x"], optimizer))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if not checkpoint:
                accelerator.save_state(saved / f"step-{len(trained)}")
        if not checkpoint:
            accelerator.save_state(saved / f"epoch-{epoch}")
    accelerator.wait_for_everyone()
    return trained


def scenarios(batching):
    unbroken = train(batching)
    steps = len(unbroken) // EPOCHS
    yield "from 0", unbroken
    stops = {"step-2": 2, f"step-{steps + 2}": steps + 2, f"step-{steps}": steps, "epoch-0": steps}
    for name, done in stops.items():
        yield f"{name}, from {done}", train(batching, name)
        yield f"{name}, skipping, from {done}", train(batching, name, done, skip=True)


def synchronized(batching, skipped):
    accelerator, model, _, loader, _ = prepare(batching, gradient_accumulation_steps=4)
    for _ in accelerator.skip_first_batches(loader, skipped) if skipped else loader:
        with accelerator.accumulate(model):
            yield accelerator.sync_gradients


def main():
    torch.distributed.init_process_group("gloo")
    early = make_loader("plain")
    len(early)
    with pytest.raises(cs.UsageError, match="Make the Accelerator first"):
        Accelerator(cpu=True).prepare(early)
    with pytest.raises(cs.UsageError, match="Until a loader is prepared"):
        loader = make_loader("plain")
        assert (len(list(loader)), len(loader)) == (6, 11)
        list(loader)
    resumed = train("plain", None if IS_DOOMED else f"step-{KILLED_AFTER}")
    seen = {batching: dict(scenarios(batching)) for batching in BATCHINGS}
    seen["plain"][KILLED] = resumed
    seen["torch"] = train("torch")
    seen["synchronized"] = [list(synchronized(*run)) for run in (("plain", 0), ("plain", 1), ("workers", 1))]
    accelerator, _, _, loader, _ = prepare("plain")
    seen["gathered"] = []
    for batch in loader:
        seen["gathered"] += accelerator.gather_for_metrics(batch["x"].tolist(), use_gather_object=True)
    report(accelerator.process_index, seen)
    accelerator.end_training()


if __name__ == "__main__":
    main()
