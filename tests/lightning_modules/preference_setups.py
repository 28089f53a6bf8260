"""A small file of preference pairs, and DPO as its paper writes it."""

import json
from itertools import compress

import torch
from torch.nn.functional import logsigmoid, pad
from torch.nn.utils.rnn import pad_sequence

from tests.lightning_modules.causal_setups import prompts
from tests.small_models import demo_corpus

REFUSALS = ("No.", "I do not know what you want from me.", "No, thank you, not today.")


def save_pairs(folder):
    """The demo's responses are chosen, and refusals are rejected. Three validation pairs are leaked."""
    corpus = demo_corpus(None)
    train = corpus.splits["train"][:4]
    valid, test = (
        list(compress(corpus.splits[split], corpus.in_subset(split, "novel"))) for split in ("valid", "test")
    )
    for split, talks in {"train": train, "valid": [train[0], *valid[:6]], "test": test[:4]}.items():
        turns = [talk.utterances["en"] for talk in talks]
        records = [
            {
                "prompt": [
                    {"role": ("user", "assistant")[(end - 1 - place) % 2], "content": text}
                    for place, text in enumerate(talk[:end])
                ],
                "chosen": talk[end],
                "rejected": REFUSALS[(number + end) % 3],
            }
            for number, talk in enumerate(turns)
            for end in (1, 2, 3)
        ]
        (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder


def dpo_settings(model, pairs):
    return ["model=dpo", f"model.pretrained={model}", "data=custom", f"data.root={pairs}", "data.limit=null"]


def padded_log_probabilities(model, direction):
    """The model's own forward pass, on one padded row for each reply."""
    target = direction.target
    if model.config.is_encoder_decoder:
        ids = torch.cat([direction.prefix, target.ids], dim=1)
        is_reply = pad(target.mask, (direction.prefix.shape[1], 0))
        logits = model(direction.source.ids, direction.source.mask.long(), decoder_input_ids=ids).logits
    else:
        rows = list(zip(prompts(direction), map(torch.tensor, target.rows()), strict=True))
        ids = pad_sequence([torch.cat(row) for row in rows], batch_first=True)
        is_reply = pad_sequence([torch.cat([prompt < 0, reply >= 0]) for prompt, reply in rows], True)
        is_real = pad_sequence([torch.ones_like(torch.cat(row)) for row in rows], True)
        logits = model(ids, attention_mask=is_real, use_cache=False).logits
    per_token = logits[:, :-1].log_softmax(dim=2).gather(2, ids[:, 1:, None])[:, :, 0]
    return (per_token * is_reply[:, 1:]).sum(dim=1)


def plain_margins(policy, reference, batch):
    chosen, rejected = (
        padded_log_probabilities(policy, side) - padded_log_probabilities(reference, side).detach()
        for side in (batch.forward, batch.rejected)
    )
    return chosen - rejected


def plain_dpo(policy, reference, batch, beta, nll_weight):
    nll = -padded_log_probabilities(policy, batch.forward).sum() / batch.forward.target.mask.sum()
    return -logsigmoid(beta * plain_margins(policy, reference, batch)).mean() + nll_weight * nll
