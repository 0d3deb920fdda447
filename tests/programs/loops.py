"""Kinds of training loop. Name one. On SIGUSR2 it stops, prints its count of steps, and idles."""
# ruff: noqa: B007

import signal
import sys
import tempfile
import threading
import time

import loop
import torch
from torch.utils.data import DataLoader, IterableDataset

SCRATCH = tempfile.TemporaryDirectory()
signal.signal(signal.SIGUSR2, lambda *_: loop.flags.add("stop"))


def idle(steps):
    print("made", steps, "steps")
    time.sleep(600)


def accumulation():
    optimizer, source = torch.optim.SGD(loop.model.parameters(), lr=0.01), loop.batches()
    for step in loop.steps():
        for _ in range(4):
            loop.model(next(source)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    idle(step + 1)


def two_optimizers():
    first, second = (torch.optim.SGD(loop.model[n].parameters(), lr=0.01) for n in (0, -1))
    source = loop.batches()
    for step in loop.steps():
        loop.learn(loop.model, first, next(source))
        loop.learn(loop.model, second, next(source))
    idle(step + 1)


def critic_twice():
    """Three iterations count twice, while the agent learns the pattern."""
    critic, actor = (torch.optim.SGD(loop.model[n].parameters(), lr=0.01) for n in (0, -1))
    source = loop.batches()
    for step in loop.steps():
        batch = next(source)
        for optimizer in (critic, critic, actor):
            loop.learn(loop.model, optimizer, batch)
    idle(step + 1 + 3)


def closure():
    optimizer, source = torch.optim.LBFGS(loop.model.parameters(), 0.01, 3), loop.batches()

    def loss():
        optimizer.zero_grad()
        (value := loop.model(batch).square().mean()).backward()
        return value

    for step in loop.steps():
        batch = next(source)
        optimizer.step(loss)
    idle(step + 1)


def a_call_for_each_group():
    """As DeepSpeed's ZeRO stages 1 and 2 do."""
    optimizer = torch.optim.AdamW([{"params": [weight]} for weight in loop.model.parameters()])
    groups, source = optimizer.param_groups, loop.batches()
    for step in loop.steps():
        loop.model(next(source)).square().mean().backward()
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
    idle(step + 1)


def other_parameters_in_each_step():
    weights, source = list(loop.model.parameters()), loop.batches()
    optimizer = torch.optim.SGD(weights)
    for step in loop.steps():
        optimizer.param_groups[0]["params"] = [weights[step % len(weights)]]
        loop.learn(loop.model, optimizer, next(source))
    idle(step + 1)


def a_call_for_each_parameter_without_autograd():
    """Stage 3 puts each piece into the group in turn."""
    weights, source = list(loop.model.parameters()), loop.batches()
    optimizer = torch.optim.SGD(weights)
    for step in loop.steps():
        scale = next(source).mean()
        for weight in weights:
            weight.grad = torch.full_like(weight, scale)
            optimizer.param_groups[0]["params"] = [weight]
            optimizer.step()
    idle(step + 1)


def short_epochs():
    optimizer, steps = torch.optim.SGD(loop.model.parameters(), lr=0.01), loop.steps()
    loader = DataLoader(torch.ones(10, 16), num_workers=1, persistent_workers=True)
    while True:
        for batch, _ in zip(loader, steps, strict=False):
            loop.learn(loop.model, optimizer, batch)


class Stream(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(16)


def iterable_dataset():
    optimizer = torch.optim.SGD(loop.model.parameters(), lr=0.01)
    for step, batch in zip(loop.steps(), DataLoader(Stream(), num_workers=1), strict=False):
        loop.learn(loop.model, optimizer, batch)
    idle(step + 1)


def second_thread():
    thread = threading.Thread(target=accumulation)
    thread.start()
    thread.join()


def inference():
    import underrun

    source = loop.batches()
    for step in loop.steps():
        with torch.inference_mode():
            loop.model.eval()(next(source))
        underrun.step(samples=4)
    idle(step + 1)


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = loop.model

        def training_step(self, batch):
            time.sleep(0.01)
            self.trainer.should_stop = "stop" in loop.flags
            return self.network(batch[0]).square().mean()

        def validation_step(self, batch):
            self.network(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = lightning.Trainer(
        default_root_dir=SCRATCH.name, max_epochs=-1, limit_train_batches=100, limit_val_batches=5,
        accelerator="cpu", logger=False, enable_progress_bar=False,
    )  # fmt: skip
    trainer.fit(Module(), DataLoader(loop.rows), DataLoader(loop.rows))
    idle(trainer.global_step)


def hugging_face_trainer():
    import transformers

    class Pace(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            time.sleep(0.01)
            control.should_training_stop = "stop" in loop.flags

    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 8, "vocab_size": 16}
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 64
    arguments = transformers.TrainingArguments(
        SCRATCH.name, max_steps=10**6, eval_strategy="steps", eval_steps=50, save_steps=50,
        gradient_accumulation_steps=2, use_cpu=True, disable_tqdm=True, report_to="none",
    )  # fmt: skip
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows, callbacks=[Pace()]
    )
    trainer.train()
    idle(trainer.state.global_step)


def accelerate():
    from accelerate import Accelerator
    from safetensors.torch import save_file

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    optimizer = torch.optim.SGD(loop.model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(loop.model, optimizer, DataLoader(loop.rows))
    steps = 0
    for _, (batch,) in zip(loop.steps(), loader, strict=False):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
        steps += accelerator.sync_gradients
        save_file(model.state_dict(), f"{SCRATCH.name}/model.safetensors")
    idle(steps)


def fsdp():
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group(
        "gloo", f"file://{SCRATCH.name}/store", rank=0, world_size=1
    )
    model = fully_shard(loop.model, mesh=init_device_mesh("cpu", (1,)))
    optimizer, source = torch.optim.SGD(model.parameters(), lr=0.01), loop.batches()
    for step in loop.steps():
        loop.learn(model, optimizer, next(source))
        if step % 20 == 0:
            checkpoint.save(model.state_dict(), checkpoint_id=f"{SCRATCH.name}/{step}")
    idle(step + 1)


globals()[sys.argv[1]]()
