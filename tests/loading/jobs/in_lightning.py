"""Lightning, with its own launcher. The second argument is the number of processes."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from tests.loading.jobs import BATCHINGS, EPOCHS, folder, make_loader, report


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.trained = []
        self.validated = []

    def training_step(self, batch):
        self.trained.append(batch["x"].tolist())
        return self.layer(batch["x"].float()).tanh().sum()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append(batch["x"].tolist())

    def predict_step(self, batch):
        return batch["x"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class WithHooks(Model):
    def train_dataloader(self):
        return make_loader("plain")

    def predict_dataloader(self):
        return make_loader("plain", shuffle=False, batch_size=1, drop_last=True)


def trainer(callbacks=(), **options):
    return lightning.Trainer(
        accelerator="cpu",
        devices=int(sys.argv[2]),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(callbacks),
        callbacks=list(callbacks),
        default_root_dir=folder(),
        **options,
    )


def fit(batching, checkpoint=None, validate=False, **options):
    model = Model()
    validation = make_loader("plain", shuffle=False) if validate else None
    trainer(**options).fit(model, make_loader(batching), validation, ckpt_path=checkpoint)
    return model


def scenarios(batching):
    saved = folder() / batching
    callbacks = [
        ModelCheckpoint(
            saved, "step-{step}", every_n_train_steps=1, save_top_k=-1, auto_insert_metric_name=False
        ),
        ModelCheckpoint(saved, "epoch-{epoch}", save_top_k=-1, auto_insert_metric_name=False),
    ]
    unbroken = fit(batching, callbacks=callbacks, max_epochs=EPOCHS).trained
    steps = len(unbroken) // EPOCHS
    yield "from 0", unbroken
    stops = {"step-2": 2, f"step-{steps + 2}": steps + 2, f"step-{steps}": steps, "epoch-0": steps}
    if batching != "plain":
        stops = {f"step-{steps + 2}": steps + 2, f"step-{steps}": steps}
    for name, done in stops.items():
        checkpoint = saved / f"{name}.ckpt"
        yield f"{name}, by epochs, from {done}", fit(batching, checkpoint, max_epochs=EPOCHS).trained
        if batching != "workers":
            yield (
                f"{name}, by steps, from {done}",
                fit(batching, checkpoint, max_steps=EPOCHS * steps).trained,
            )
    last = ModelCheckpoint(saved, "stopped")
    fit(batching, callbacks=[last], max_steps=steps + 2)
    resumed = fit(batching, saved / "stopped.ckpt", max_steps=EPOCHS * steps)
    yield f"stopped by max_steps, from {steps + 2}", resumed.trained
    if batching == "plain":
        saved = folder() / "validated"
        callbacks = [ModelCheckpoint(saved, "{epoch}", save_top_k=-1, save_on_train_epoch_end=False)]
        fit(batching, validate=True, callbacks=callbacks, max_epochs=1)
        resumed = fit(batching, saved / "epoch=0.ckpt", validate=True, max_epochs=EPOCHS)
        yield f"after validation, from {steps}", resumed.trained


def main():
    seen = {batching: dict(scenarios(batching)) for batching in BATCHINGS}
    hooked = WithHooks()
    last = trainer(max_epochs=EPOCHS)
    last.fit(hooked)
    seen["plain"]["made in a hook, from 0"] = hooked.trained
    seen["validated"] = fit("plain", validate=True, max_epochs=2).validated
    seen["predicted"] = trainer().predict(Model(), make_loader("plain", shuffle=False))
    seen["predicted in a hook"] = trainer().predict(WithHooks())
    report(last.global_rank, seen)


if __name__ == "__main__":
    main()
