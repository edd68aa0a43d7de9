"""Hugging Face's Trainer, under torchrun."""

from functools import partial

import torch
import transformers

from tests.loading.jobs import (
    BATCHINGS,
    EPOCHS,
    IS_DOOMED,
    KILLED,
    KILLED_AFTER,
    folder,
    make_loader,
    report,
    step_of,
    torch_loader,
)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.trained = []

    def forward(self, x):
        self.trained.append(step_of(x, self.optimizer_of()))
        return {"loss": self.layer(x.float()).tanh().sum()}


def to_model_inputs(samples):
    return {"x": torch.stack([torch.from_numpy(sample["x"]) for sample in samples])}


def train(batching, checkpoint=None, prepared=True, **options):
    loader = (torch_loader if batching == "torch" else partial(make_loader, batching))(
        collate_fn=to_model_inputs
    )

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return self.accelerator.prepare(loader) if prepared else loader

    arguments = transformers.TrainingArguments(
        folder() / batching,
        use_cpu=True,
        ddp_backend="gloo",
        report_to="none",
        disable_tqdm=True,
        num_train_epochs=EPOCHS,
        **{"save_strategy": "no"} | options,
    )
    model = Model()
    if checkpoint:
        checkpoint = str(folder() / batching / f"checkpoint-{checkpoint}")
    trainer = Trainer(model, arguments)
    model.optimizer_of = lambda: trainer.optimizer
    trainer.train(resume_from_checkpoint=checkpoint)
    trainer.accelerator.wait_for_everyone()
    return model.trained


def scenarios(batching):
    unbroken = train(batching, save_strategy="steps", save_steps=1)
    steps = len(unbroken) // EPOCHS
    yield "from 0", unbroken
    for done in (2, steps, steps + 2):
        yield f"from {done}", train(batching, done)
    yield f"not prepared, from {steps + 2}", train(batching, steps + 2, prepared=False)
    train(batching, save_strategy="epoch")
    yield f"between epochs, from {2 * steps}", train(batching, 2 * steps)


def main():
    # In case Trainer loads the optimizer onto the device of a CPU rank, which is "cpu:0".
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
    )
    if IS_DOOMED:
        train("plain", save_strategy="steps", save_steps=KILLED_AFTER)
    resumed = train("plain", KILLED_AFTER)
    seen = {batching: dict(scenarios(batching)) for batching in BATCHINGS}
    seen["plain"][KILLED] = resumed
    seen["torch"] = train("torch")
    report(torch.distributed.get_rank(), seen)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
