"""Jobs inside Hugging Face's Trainer."""

import gc
import itertools
import json
import statistics
import threading
import time

import numpy as np
import torch
import transformers
from clock import note
from common import (
    BATCH,
    FIXED,
    LENGTH,
    WIDTH,
    Texts,
    clock,
    download,
    options,
    raise_recompile_limit,
    rng,
)
from models import CLASSES, VOCABULARY
from torch.utils.data import IterableDataset, default_collate
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments


class Timed(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = clock.tick()


def bert():
    config = transformers.BertConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=4 * WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_labels=CLASSES,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    return transformers.BertForSequenceClassification(config)


def build(data=None, model=None, callbacks=(), kind=Trainer, arguments=None, **parts):
    usual = {
        "use_cpu": True,
        "max_steps": 100_000,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "logging_steps": 50,
        "remove_unused_columns": False,
    }
    return kind(
        model or bert(),
        TrainingArguments("output", **usual | (arguments or {})),
        train_dataset=Texts() if data is None else data,
        callbacks=[*callbacks, Timed],
        **{"data_collator": default_collate} | parts,
    )


def padded_masks():
    causal = torch.ones(1, 256, 256, dtype=torch.bool).tril()

    def collate(samples):
        if FIXED:
            masks = torch.stack([causal for _ in samples])
        else:
            masks = torch.tensor([causal.tolist() for _ in samples])  # fault: padded_masks
        return default_collate(samples) | {"attention_mask": masks[..., :LENGTH, :LENGTH]}

    build(data_collator=collate).train()


def late_tokenizing():
    text = "".join(rng.choice(list("abcdefgh "), 20_000))

    def tokenize(sample):
        starts = range(len(text))
        ids = [hash(text[i : i + 3]) % VOCABULARY for i in starts]  # fault: late_tokenizing
        return sample | {"input_ids": torch.tensor(ids[:LENGTH])}

    data = Texts(prepare=None if FIXED else tokenize)  # The fixed job's corpus is stored as tokens.
    build(data, arguments={"dataloader_num_workers": 1}).train()


def remote_samples():
    build(Texts(prepare=download), arguments={"dataloader_num_workers": 4 if FIXED else 0}).train()


def collecting_callback():
    class FreeMemory(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if not FIXED:
                gc.collect()  # fault: collecting_callback
            if clock.every(10):
                torch.cuda.empty_cache()

    build(callbacks=[FreeMemory]).train()


def error_rate():
    def distance(a, b):
        row = list(range(len(b) + 1))
        for i, x in enumerate(a, 1):
            above, row = row, [i]
            for j, y in enumerate(b):  # fault: error_rate
                cost = min(row[j] + 1, above[j + 1] + 1, above[j] + (x != y))  # fault: error_rate
                row.append(cost)  # fault: error_rate
        return row[-1]

    def distances(a, b):
        columns = np.arange(b.shape[1] + 1, dtype=np.int16)
        rows = np.tile(columns, (len(a), 1))
        for x in a.T:
            rows[:, 1:] = np.minimum(rows[:, 1:] + 1, rows[:, :-1] + (x[:, None] != b))
            rows[:, 0] += 1
            rows = np.minimum.accumulate(rows - columns, axis=1) + columns
        return rows[:, -1]

    def compute_metrics(prediction):
        said, meant = rng.integers(30, size=(2, len(prediction.label_ids), 350))
        errors = distances(said, meant) if FIXED else map(distance, said.tolist(), meant.tolist())
        return {"errors": int(sum(errors))}

    arguments = {"eval_strategy": "steps", "eval_steps": 25}
    build(arguments=arguments, eval_dataset=Texts(2), compute_metrics=compute_metrics).train()


def save_steps():
    model = bert()
    model.register_buffer("frozen_backbone", torch.randn(16_000_000))
    arguments = {"save_steps": 150 if FIXED else 1, "save_total_limit": 1}  # fault: save_steps
    build(model=model, arguments=arguments).train()  # fault: save_steps


def skipped_batches():
    data, text = Texts(), "word " * 300

    class Stream(IterableDataset):
        def __iter__(self):
            for sample in itertools.cycle(data.samples):
                ids = [hash(word) % VOCABULARY for word in text.split()]  # fault: skipped_batches
                yield sample | {"input_ids": np.array(ids[:LENGTH])}  # fault: skipped_batches

    model, state = bert(), TrainerState(global_step=13_000, train_batch_size=BATCH)
    model.save_pretrained("checkpoint")
    state.save_to_json("checkpoint/trainer_state.json")
    trainer = build(Stream(), model, arguments={"ignore_data_skip": FIXED})
    trainer.train(resume_from_checkpoint="checkpoint")


def gradient_histograms():
    model, histograms = bert(), {}

    def watch(parameter):
        if not FIXED or clock.every(200):
            values = parameter.grad.numpy().ravel()
            histograms[parameter] = np.histogram(values, "auto")  # fault: gradient_histograms
            histograms[parameter] += (statistics.fmean(values),)  # fault: gradient_histograms

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(watch)
    build(model=model).train()


def dynamic_padding():
    raise_recompile_limit()

    @torch.compile(backend="aot_eager", dynamic=False)
    def weighted_loss(logits, labels, mask):  # fault: dynamic_padding
        return torch.nn.functional.cross_entropy(logits, labels) * mask.mean()

    def collate(samples):
        longest = 512 if FIXED else rng.integers(LENGTH, 512)  # fault: dynamic_padding
        return default_collate(samples) | {"mask": torch.ones(BATCH, longest)}

    class Weighted(Trainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(inputs["input_ids"]).logits
            return weighted_loss(logits, inputs["labels"], inputs["mask"])  # fault: dynamic_padding

    build(kind=Weighted, data_collator=collate).train()


def writer_thread():
    events = [{"step": step, "value": rng.random()} for step in range(2000)]

    def write_events():
        while True:
            pending = events[-10:] if FIXED else events  # The fix writes only what is new.
            with open("events.json", "a" if FIXED else "w") as file:
                file.write(json.dumps(pending, indent=1))  # fault: writer_thread
            time.sleep(0.2 if FIXED else 0.002)

    threading.Thread(target=write_events, name="event-writer", daemon=True).start()
    build().train()


def reloaded_shard():
    np.savez_compressed("shard", tokens=rng.integers(VOCABULARY, size=(2000, LENGTH)))
    cached = np.load("shard.npz")["tokens"]

    def read(sample):
        tokens = cached if FIXED else np.load("shard.npz")["tokens"]  # fault: reloaded_shard
        return {"input_ids": tokens[sample["labels"]]}

    class TimedPrediction(TrainerCallback):
        def on_prediction_step(self, *_, **__):
            clock.tick()

    trainer, data = build(callbacks=[TimedPrediction]), Texts(40, read)
    while not clock.done:
        trainer.predict(data)


def inherited_lock():
    decoder = threading.Lock()

    def decode(sample):
        with decoder:  # fault: inherited_lock
            return sample

    def render_preview():
        with decoder:
            time.sleep(0.5)

    class Preview(TrainerCallback):
        """Holds the lock while the next epoch's workers are forked."""

        def on_epoch_end(self, *_, **__):
            threading.Thread(target=render_preview).start()
            note("fault")

    arguments = {"dataloader_num_workers": 2, "dataloader_persistent_workers": FIXED}
    build(Texts(80, decode), callbacks=[Preview], arguments=arguments).train()


if __name__ == "__main__":
    globals()[options.name]()
