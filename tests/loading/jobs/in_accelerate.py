"""Accelerate, under torchrun."""

import torch
from accelerate import Accelerator

from tests.loading.jobs import BATCHINGS, EPOCHS, folder, make_loader, report


def prepare(batching, **options):
    loader = make_loader(batching)
    accelerator = Accelerator(cpu=True, **options)
    model = torch.nn.Linear(3, 1)
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)


def train(batching, checkpoint=None, done=0, skip=False):
    accelerator, model, optimizer, loader = prepare(batching)
    saved = folder() / batching
    if checkpoint:
        accelerator.load_state(saved / checkpoint)
    first_epoch, skipped = divmod(done, len(loader)) if skip else (loader.epoch, 0)
    trained = []
    for epoch in range(first_epoch, EPOCHS):
        batches = loader
        if skip and epoch == first_epoch:
            batches = accelerator.skip_first_batches(loader, skipped)
        for batch in batches:
            accelerator.backward(model(batch["x"].float()).tanh().sum())
            optimizer.step()
            optimizer.zero_grad()
            trained.append(batch["x"].tolist())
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


def main():
    seen = {batching: dict(scenarios(batching)) for batching in BATCHINGS}
    accelerator, model, _, loader = prepare("plain", gradient_accumulation_steps=4)
    seen["synchronized"] = []
    seen["gathered"] = []
    for batch in loader:
        with accelerator.accumulate(model):
            seen["synchronized"].append(accelerator.sync_gradients)
        seen["gathered"] += accelerator.gather_for_metrics(batch["x"].tolist(), use_gather_object=True)
    report(accelerator.process_index, seen)
    accelerator.end_training()


if __name__ == "__main__":
    main()
