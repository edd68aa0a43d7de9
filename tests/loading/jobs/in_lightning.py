"""Lightning, with its own launcher. The second argument is the number of processes."""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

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


class Model(lightning.LightningModule):
    def __init__(self, steps=None):
        """Without `steps`, it asks the trainer, which then sets up the loaders before the checkpoint."""
        super().__init__()
        self.steps = steps
        self.layer = torch.nn.Linear(3, 1)
        self.trained = []
        self.validated = []

    def training_step(self, batch):
        if isinstance(batch, list):
            batch = {"x": torch.cat([own["x"] for own in batch])}
        self.trained.append(step_of(batch["x"], self.optimizers().optimizer))
        return self.layer(batch["x"].float()).tanh().sum()

    def validation_step(self, batch):
        if not self.trainer.sanity_checking:
            self.validated.append(batch["x"].tolist())

    def predict_step(self, batch):
        return batch["x"].tolist()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedule = falling(optimizer, self.steps or self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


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


def loaders(batching):
    if batching == "two":
        return [make_loader("plain"), make_loader("plain", epoch_size=16)]
    return torch_loader() if batching == "torch" else make_loader(batching)


def savers(saved):
    each = {"save_top_k": -1, "auto_insert_metric_name": False}
    return [
        ModelCheckpoint(saved, "step-{step}", every_n_train_steps=1, **each),
        ModelCheckpoint(saved, "epoch-{epoch}", **each),
    ]


def fit(batching, checkpoint=None, validate=False, steps=None, **options):
    model = Model(steps)
    validation = make_loader("plain", shuffle=False) if validate else None
    trainer(**options).fit(model, loaders(batching), validation, ckpt_path=checkpoint)
    return model


def scenarios(batching):
    saved = folder() / batching
    callbacks = savers(saved)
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
                fit(batching, checkpoint, steps=EPOCHS * steps, max_steps=EPOCHS * steps).trained,
            )
    last = ModelCheckpoint(saved, "stopped")
    fit(batching, callbacks=[last], steps=EPOCHS * steps, max_steps=steps + 2)
    resumed = fit(batching, saved / "stopped.ckpt", max_steps=EPOCHS * steps)
    yield f"stopped by max_steps, from {steps + 2}", resumed.trained
    if batching == "plain":
        saved = folder() / "validated"
        callbacks = [ModelCheckpoint(saved, "{epoch}", save_top_k=-1, save_on_train_epoch_end=False)]
        fit(batching, validate=True, callbacks=callbacks, steps=EPOCHS * steps, max_epochs=1)
        resumed = fit(batching, saved / "epoch=0.ckpt", validate=True, max_epochs=EPOCHS)
        yield f"after validation, from {steps}", resumed.trained


def resumes(name, batching, stops, **options):
    """An unbroken run, the rest of which each resumed one must be."""
    unbroken = fit(batching, callbacks=savers(folder() / name), max_epochs=EPOCHS, **options).trained
    for stop, done in stops.items():
        resumed = fit(batching, folder() / name / f"{stop}.ckpt", max_epochs=EPOCHS, **options).trained
        assert resumed == unbroken[done:], (name, stop)
    return unbroken


def after_a_change():
    """The first steps of an epoch, and the rest once those samples are gone, which `len` does not count."""
    done = fit("plain", callbacks=savers(folder() / "changed"), max_epochs=1).trained[:3]
    gone = {int(key) for step in range(3) for key in make_loader("plain").keys_at(step)}
    model = Model()
    loader = make_loader("plain", [n for n in range(41) if n not in gone], allow_changes=True)
    trainer(max_epochs=1).fit(model, loader, ckpt_path=folder() / "changed/step-3.ckpt")
    return done + model.trained


def after_a_new_budget():
    """The epoch after one that was resumed with a smaller budget, and so had fewer batches than this."""
    model = Model(steps=100)
    loader = make_loader("cost", max_cost=20, allow_changes=True)
    trainer(max_epochs=2).fit(model, loader, ckpt_path=folder() / "cost/step-2.ckpt")
    return model.trained[-len(loader) :]


def main():
    if IS_DOOMED:
        fit("plain", callbacks=savers(folder() / "killed"), max_epochs=EPOCHS)
    resumed = fit("plain", folder() / f"killed/step-{KILLED_AFTER}.ckpt", max_epochs=EPOCHS).trained
    seen = {batching: dict(scenarios(batching)) for batching in BATCHINGS}
    seen["plain"][KILLED] = resumed
    hooked = WithHooks()
    last = trainer(max_epochs=EPOCHS)
    last.fit(hooked)
    seen["plain"]["made in a hook, from 0"] = hooked.trained
    seen["torch"] = fit("torch", max_epochs=EPOCHS).trained
    seen["limited"] = resumes(
        "limited", "plain", {"step-3": 3, "step-4": 4, "epoch-0": 3}, limit_train_batches=3
    )
    steps = len(make_loader("plain"))
    seen["two"] = resumes("two", "two", {f"step-{n}": n for n in (2, steps, steps + 3)} | {"epoch-0": steps})
    seen["changed"] = after_a_change()
    seen["new budget"] = after_a_new_budget()
    seen["validated"] = fit("plain", validate=True, max_epochs=2).validated
    seen["predicted"] = trainer().predict(Model(), make_loader("plain", shuffle=False))
    seen["predicted in a hook"] = trainer().predict(WithHooks())
    report(last.global_rank, seen)


if __name__ == "__main__":
    main()
