"""The speed of HDLD's training step, against the padded and dense reference version in the tests."""

import runpy

import numpy as np
import torch

from lightning_modules.methods.hdld.module import HdldOptions
from retort.config.typed import typed_config
from retort.experiment import make_method
from speed.inputs import ROOT, prepared
from speed.measuring import DEVICE, Figures, clock
from speed.training import fit_steps, schedule, speed_of


def compare_hdld(settings: list[str], count: int) -> Figures:
    values, data = prepared(settings)
    config, method = typed_config(values), make_method(values, data)
    retort = fit_steps(config, method, data, 2 * count, with_largest=False)

    reference_terms = runpy.run_path(str(ROOT / "tests/lightning_modules/hdld_reference.py"))[
        "reference_terms"
    ]
    split, size = data.train_dataloader().split, config.data.batch_size or 0
    examples, lengths = split.examples, split.lengths(training=True)
    order = np.random.default_rng(0).permutation(len(examples))
    epoch = order[: len(order) - len(order) % size].reshape(-1, size)
    steps = epoch[schedule(lengths[epoch].max(axis=1).sum(axis=1), count, with_largest=False)]
    optimiser, ends = torch.optim.AdamW(method.to(DEVICE).train().parameters(), fused=True), []
    for rows in steps:
        cuts = []
        for row in rows:
            text, turn = examples.dialogues[examples.dialogue[row]].utterances["en"], examples.turn[row]
            before, after = split.response[row] - split.first[row], split.end[row] - split.response[row]
            cuts.append((text[turn - before : turn], text[turn : turn + after], "en", "en"))
        with DEVICE:
            terms = reference_terms(method, HdldOptions(), data.tokenizer, cuts)
        torch.stack(list(terms.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(method.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        ends.append(clock())
    reference = speed_of(ends, [size] * len(steps), count)
    ratio = retort["examples_per_second"] / reference["examples_per_second"]
    return {"ratio": ratio, "ours": retort, "baseline": reference}
