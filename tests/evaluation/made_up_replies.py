"""Seeded nonsense dialogues, with systems whose quality and variety are known."""

import numpy as np

from evaluation.predictions import Prediction

VOCABULARY = 400


def sentence(random, length, skew=1.3):
    """Zipf-distributed words; a larger skew gives less variety."""
    return [f"w{rank % VOCABULARY}" for rank in random.zipf(skew, length)]


def made_up_predictions(dialogues, seed, *, quality=0.5, skew=1.3, task="en-en", leaked_every=3):
    """Replies that keep about `quality` of their reference's words. Only the replies depend on `seed`.

    How well a system does varies by dialogue, so the replies within one dialogue are not independent.
    """
    corpus, system = np.random.default_rng(0), np.random.default_rng([1, seed])
    predictions = []
    for dialogue in range(dialogues):
        turns = [sentence(corpus, corpus.integers(4, 12)) for _ in range(corpus.integers(3, 7))]
        kept = system.beta(4 * quality, 4 * (1 - quality))
        leaked = bool(leaked_every) and dialogue % leaked_every == 0
        for turn in range(1, len(turns)):
            noise = sentence(system, len(turns[turn]), skew)
            reply = [
                word if system.random() < kept else other
                for word, other in zip(turns[turn], noise, strict=True)
            ]
            predictions.append(
                Prediction(
                    id=f"{dialogue}:{turn}",
                    task=task,
                    context=[" ".join(words) for words in turns[:turn]],
                    reference=" ".join(turns[turn]),
                    prediction=" ".join(reply[: len(reply) - system.integers(2)]),
                    leaked=leaked,
                    novel=not leaked and dialogue % 4 != 1,
                )
            )
    return predictions
