"""Jobs that call transformers' `generate`, and have no optimizer."""

import gc

import torch
import transformers
from common import FIXED, clock, options, rng

VOCABULARY, PROMPTS = 8000, 16


def serve(after_request=lambda: None, **settings):
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=384, n_layer=2, n_head=6, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config).eval()
    settings |= {"min_new_tokens": 12, "max_new_tokens": 12, "pad_token_id": 0}
    while not clock.tick():
        prompts = torch.randint(1, VOCABULARY, (PROMPTS, 8))
        model.generate(prompts, **settings)  # one step
        after_request()


def logit_bias():
    biases = dict.fromkeys(range(10, 20), -5.0)

    def bias(tokens, scores):
        for row in scores.numpy():
            for token in biases if FIXED else range(VOCABULARY):  # fault: logit_bias
                row[token] += biases.get(token, 0)  # fault: logit_bias
        return scores

    serve(logits_processor=[bias])


def stop_text():
    pieces = [f"w{token}_" for token in range(VOCABULARY)]
    conversation = rng.integers(VOCABULARY, size=30_000).tolist()

    def says_stop(row):
        tokens = row[-4:] if FIXED else conversation + row  # fault: stop_text
        return "STOP" in "".join([pieces[t].replace("_", " ") for t in tokens])  # fault: stop_text

    def stop(tokens, scores, **_):
        return torch.tensor([says_stop(row) for row in tokens.tolist()])

    serve(stopping_criteria=[stop])


def collecting_extensions():
    def clean_up():
        for _extension in range(0 if FIXED else 2):
            gc.collect()  # fault: collecting_extensions

    serve(after_request=clean_up)


if __name__ == "__main__":
    globals()[options.name]()
