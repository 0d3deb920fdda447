"""Jobs inside Lightning."""

import json
import subprocess
import time
import zlib
from pathlib import Path

import lightning
import numpy as np
import torch
from clock import RANKS, note
from common import (
    BATCH,
    FIXED,
    Texts,
    classifier,
    clock,
    download,
    loader,
    loss_of,
    options,
    post,
    rng,
)
from lightning.pytorch.callbacks import Callback, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.text import CharErrorRate


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = classifier()

    def forward(self, batch):
        return self.model(batch["input_ids"])

    def training_step(self, batch):
        loss = loss_of(self(batch), batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", loss_of(self(batch), batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


class Timed(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = clock.tick()

    def on_predict_batch_end(self, *_):
        clock.tick()


class Tracker(Logger):
    name, version = "tracker", 0

    def log_hyperparams(self, params):
        pass

    @lightning.pytorch.utilities.rank_zero_only
    def log_metrics(self, metrics, step=None):
        post(metrics)  # fault: remote_logger first_rank_logs


def build(*callbacks, **settings):
    return lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp" if RANKS > 1 else "auto",
        max_epochs=-1,
        num_sanity_val_steps=0,
        callbacks=[*callbacks, Timed()],
        **settings,
    )


def after_each_step(hook):
    return LambdaCallback(on_train_batch_end=lambda trainer, module, *_: hook(module))


def worker_restarts():
    def open_index(worker):
        time.sleep(0.8)  # fault: worker_restarts

    settings = {"num_workers": 2, "persistent_workers": FIXED}  # fault: worker_restarts
    data = loader(12, worker_init_fn=open_index, **settings)  # fault: worker_restarts
    build(enable_checkpointing=False).fit(Classifier(), data)


def remote_logger():
    build(logger=Tracker(), log_every_n_steps=150 if FIXED else 1).fit(Classifier(), loader())


def first_rank_logs():
    remote_logger()


def memory_query():
    def log_memory(module):
        if not FIXED or clock.every(100):
            slow_nvidia_smi = ["sh", "-c", "sleep 0.07; echo 1024"]
            used = subprocess.check_output(slow_nvidia_smi)  # fault: memory_query
            module.log("memory", float(used))

    build(after_each_step(log_memory)).fit(Classifier(), loader())


def detect_anomaly():
    build(detect_anomaly=not FIXED).fit(Classifier(), loader())  # fault: detect_anomaly


def short_epochs():
    module = Classifier()
    module.register_buffer("frozen_backbone", torch.randn(24_000_000))
    saving = ModelCheckpoint(every_n_epochs=65 if FIXED else 1)  # fault: short_epochs
    build(saving).fit(module, loader(3))  # fault: short_epochs


def validation_loader():
    held_out = Texts(16, download)
    if FIXED:
        held_out = [held_out[index] for index in range(len(held_out))]
    trainer = build(val_check_interval=12, enable_checkpointing=False)
    trainer.fit(Classifier(), loader(), DataLoader(held_out, BATCH))


def metric_each_step():
    class Transcriber(Classifier):
        def __init__(self):
            super().__init__()
            self.errors = CharErrorRate()

        def training_step(self, batch):
            if not FIXED or clock.every(100):
                texts = [str(row) for row in batch["input_ids"].tolist()]
                self.log("errors", self.errors(texts, texts[::-1]))  # fault: metric_each_step
            return super().training_step(batch)

    build().fit(Transcriber(), loader())


def suppress(starts):
    """Non-maximum suppression of spans of length 1, which are sorted by their scores."""
    kept = []
    for start in starts:
        if all(abs(start - other) > 1 for other in kept):  # fault: suppression postprocessing
            kept.append(start)
    return kept


def detect(logits):
    candidates = 30 if FIXED else 1100  # The fix drops weak candidates first.
    return suppress((rng.random(candidates) * 5000 + logits.max().item()).tolist())


def suppression():
    class Detector(Classifier):
        def validation_step(self, batch):
            self.log("detections", float(len(detect(self(batch)))))

    trainer = build(val_check_interval=15, enable_checkpointing=False)
    trainer.fit(Detector(), loader(), loader(16))


def postprocessing():
    class Detector(Classifier):
        def predict_step(self, batch):
            return detect(self(batch))

    trainer, module, data = build(), Detector(), DataLoader(Texts(80), 2 * BATCH)
    while not clock.done:
        trainer.predict(module, data)


def gan_previews():
    def network(inputs, outputs):
        hidden = nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
        return nn.Sequential(*hidden, nn.Linear(256, outputs))

    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator, self.critic = network(64, 256), network(256, 1)

        def training_step(self, real):
            fake = self.generator(torch.randn(*real.shape[:2], 64))
            of_generator, of_critic = self.optimizers()
            self.descend(of_generator, self.surprise(fake, 1))
            self.descend(of_critic, self.surprise(real, 1) + self.surprise(fake.detach(), -1))
            if not FIXED or clock.every(200):
                grid = fake.detach().numpy().repeat(10, axis=2).tobytes()
                Path("preview.png").write_bytes(zlib.compress(grid))  # fault: gan_previews

        def surprise(self, images, sign):
            return nn.functional.softplus(-sign * self.critic(images)).mean()

        def descend(self, optimizer, loss):
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.Adam(n.parameters(), 1e-5) for n in (self.generator, self.critic)]

    images = list(torch.randn(BATCH, 48, 256)) * 400
    build().fit(Gan(), DataLoader(images, BATCH))


def balanced_sampler():
    data = Texts()
    labels = rng.integers(1000, size=100_000).tolist()
    by_class = [np.flatnonzero(array == c) for array in [np.array(labels)] for c in range(1000)]

    def members(label):
        if FIXED:
            return by_class[label]
        return np.flatnonzero(np.array(labels) == label)  # fault: balanced_sampler

    class Balanced:
        def __len__(self):
            return len(data)

        def __iter__(self):
            for label in rng.integers(1000, size=len(data)):
                yield members(label)[0] % len(data)

    build().fit(Classifier(), DataLoader(data, BATCH, sampler=Balanced(), num_workers=1))


def resampling():
    volume = rng.random(400_000, dtype=np.float32)

    def deform(voxels):
        grid = np.arange(len(voxels))
        return np.interp(grid + np.sin(grid), grid, voxels)  # fault: resampling

    def augment(sample):
        patch = deform(volume[:1000]) if FIXED else deform(volume)[:1000]  # The fix crops first.
        return sample | {"patch": patch}

    build().fit(Classifier(), loader(prepare=augment, num_workers=1, persistent_workers=True))


def growing_history():
    history = []

    def plot(module):
        history.append(rng.random(2500).tolist())
        with open("curves.json", "a" if FIXED else "w") as file:
            file.write(json.dumps(history[-1] if FIXED else history))  # fault: growing_history

    build(after_each_step(plot)).fit(Classifier(), loader())


def kept_outputs():
    outputs = []

    class Segmenter(Classifier):
        def training_step(self, batch):
            logits = self(batch)
            masks = logits.detach().repeat(1, 4000)  # fault: kept_outputs
            outputs.append(masks.mean().item() if FIXED else masks)  # fault: kept_outputs
            return loss_of(logits, batch)

    note("fault")
    build().fit(Segmenter(), loader(2000))


def first_rank_syncs():
    def log_norm(module):
        if clock.every(50) and module.global_rank == 0:
            note("fault")
            settings = {"rank_zero_only": True} if FIXED else {"sync_dist": True}
            norm = module.model.head.weight.detach().norm()
            module.log("norm", norm, **settings)  # fault: first_rank_syncs

    build(after_each_step(log_norm)).fit(Classifier(), loader(2000))


if __name__ == "__main__":
    globals()[options.name]()
