"""`frameworks.py FRAMEWORK FAULT`: one small job, written in each framework, with one fault."""

import os
import sys
import tempfile
import time
from importlib import import_module

import torch
from torch.utils.data import DataLoader

FRAMEWORK, FAULT = sys.argv[1:]
STEPS = 100


def stall(fault):
    if fault == FAULT:
        time.sleep(0.05)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        stall("input")
        return {"x": torch.ones(8)}


class SlowToSave:
    def __reduce__(self):
        stall("checkpoint")
        return int, ()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}


def bare():
    """It imports frameworks and uses none, and has many settings turned on."""
    import accelerate  # noqa: F401
    import transformers  # noqa: F401

    torch.backends.cuda.matmul.allow_tf32 = True
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    model = Model().bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for batch in DataLoader(Rows()):
        with torch.autocast("cpu"):
            loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()


def closure():
    model = Model()
    optimizer = torch.optim.Adam(model.parameters())

    def compute_loss():
        model(torch.ones(8))["loss"].backward()
        stall("host")

    for _ in range(STEPS):
        optimizer.step(compute_loss)


def trainer():
    import transformers

    class SlowSchedule(torch.optim.lr_scheduler.ConstantLR):
        def state_dict(self):
            return {"slow": SlowToSave()}

    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            max_steps=STEPS,
            save_steps=1 if FAULT == "checkpoint" else STEPS + 1,
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
        )
        optimizers = optimizer, SlowSchedule(optimizer)
        transformers.Trainer(model, arguments, train_dataset=Rows(), optimizers=optimizers).train()


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, mixed_precision="bf16"), Model()
    parts = model, torch.optim.SGD(model.parameters()), DataLoader(Rows())
    model, optimizer, loader = accelerator.prepare(*parts)
    for batch in loader:
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()


def lightning():
    package = import_module("lightning.pytorch" if FRAMEWORK == "lightning" else FRAMEWORK)

    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

        def training_step(self, batch):
            stall("host")
            return self.model(**batch)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["slow"] = SlowToSave()

    with tempfile.TemporaryDirectory() as folder:
        every = 1 if FAULT == "checkpoint" else STEPS + 1
        saver = package.callbacks.ModelCheckpoint(folder, every_n_train_steps=every)
        package.Trainer(
            accelerator="cpu",
            max_epochs=1,
            logger=False,
            callbacks=[saver],
            enable_progress_bar=False,
        ).fit(Module(), DataLoader(Rows()))


def deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile.
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    model = Model()
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )
    for batch in engine.deepspeed_io(Rows(), num_local_io_workers=0):
        engine.backward(engine(**batch)["loss"])
        engine.step()


pytorch_lightning = lightning
globals()[FRAMEWORK]()
