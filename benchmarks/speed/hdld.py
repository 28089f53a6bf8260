"""The speed of HDLD's training step, against the unoptimised reference implementation in the tests."""

import runpy

import numpy as np
import torch

from lightning_modules.methods.hdld.module import HdldOptions
from retort.config.typed import typed_config
from retort.experiment import make_method
from speed.inputs import ROOT, prepared
from speed.measuring import DEVICE, Figures, clock
from speed.training import fit_steps, schedule, speed_of


def compare_hdld(settings: list[str], timed_steps: int) -> Figures:
    values, data = prepared(settings)
    config, method = typed_config(values), make_method(values, data)
    retort = fit_steps(config, method, data, 2 * timed_steps, with_largest=False)

    reference_terms = runpy.run_path(str(ROOT / "tests/lightning_modules/hdld_reference.py"))[
        "reference_terms"
    ]
    split, batch_size = data.train_dataloader().split, config.data.batch_size or 0
    examples, lengths = split.examples, split.lengths(training=True)
    order = np.random.default_rng(0).permutation(len(examples))
    epoch = order[: len(order) - len(order) % batch_size].reshape(-1, batch_size)
    steps = epoch[schedule(lengths[epoch].max(axis=1).sum(axis=1), timed_steps, with_largest=False)]
    optimiser, end_times = torch.optim.AdamW(method.to(DEVICE).train().parameters(), fused=True), []
    for rows in steps:
        pasts_and_futures = []
        for row in rows:
            text, turn = examples.dialogues[examples.dialogue[row]].utterances["en"], examples.turn[row]
            before, after = split.response[row] - split.first[row], split.end[row] - split.response[row]
            pasts_and_futures.append((text[turn - before : turn], text[turn : turn + after], "en", "en"))
        with DEVICE:
            terms = reference_terms(method, HdldOptions(), data.tokenizer, pasts_and_futures)
        torch.stack(list(terms.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(method.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        end_times.append(clock())
    reference = speed_of(end_times, [batch_size] * len(steps), timed_steps)
    ratio = retort["examples_per_second"] / reference["examples_per_second"]
    return {"ratio": ratio, "ours": retort, "baseline": reference}
