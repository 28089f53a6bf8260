"""Decoding speed on a run's first test examples, with Retort, transformers' `generate` and CTranslate2."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData, EvaluationSettings
from lightning_modules.knn.generator import Retriever, keyed
from lightning_modules.settings import DecodeSettings
from retort.commands.exporting import export_run
from retort.pipeline.devices import place_on
from retort.pipeline.loaded_model import loaded_model
from retort.pipeline.systems.plan import planned_systems
from retort.run.folder import RunFolder
from retort.run.opening import open_run
from retrieval.datastore import Datastore
from retrieval.indexing import open_search
from retrieval.interpolation import Interpolation, InterpolationOptions
from retrieval.mixing import Mixer, placed
from retrieval.neighbours import Neighbours
from retrieval.search import found_neighbours
from speed.measuring import DEVICE, Figures, timed

Replies = dict[int, list[int]]  # each reply's token ids, by the example's index

PAPER = Interpolation(InterpolationOptions(k=16, weight=0.2, temperature=10))  # the kNN-Chat paper's settings
STOCK_BATCH_SIZE = 32
_FORCED_REPLY_TOKENS = 16


class DenseKnn(LogitsProcessor):
    """The usual kNN-Chat, which searches for every row of a batch and builds a vocabulary-sized mixture."""

    def __init__(self, search: Callable[[Tensor], Neighbours], keys: list[Tensor]) -> None:
        """`keys` holds the latest step's keys, and `search` returns their neighbours."""
        self.search, self.keys = search, keys

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        neighbours = self.search(self.keys[0][:, -1])
        knn = torch.zeros_like(scores).scatter_add_(
            1, neighbours.tokens, torch.softmax(-neighbours.distances / PAPER.temperature, dim=1)
        )
        return (PAPER.weight * knn + (1 - PAPER.weight) * scores.softmax(dim=1)).log()


class Decoders:
    """Several ways to decode. Each returns its replies and its time in seconds, excluding loading."""

    def __init__(self, run: RunFolder, examples: int, beams: int = 1) -> None:
        self.opened = opened = open_run(run.path)
        opened.values["data"]["test_examples"] = None
        place_on(opened, DEVICE)
        self.run, self.config = run, opened.config
        evaluation_settings = EvaluationSettings(decoded_together=self.config.decode.batch_size)
        self.data = DialogueData.of(opened.corpus, opened.tokenizer, self.config.data, 0, evaluation_settings)
        self.backbone, self.key_layer = keyed(loaded_model(opened).generator, self.config.knn.key_layer)
        self.store = Datastore(run.datastores / "en")
        self.test = self.data.encoded("test")
        self.rows = np.arange(min(examples, len(self.test.examples)))
        self.decode = DecodeSettings(beams=beams, max_tokens=self.config.decode.max_tokens).within(
            opened.tokenizer.layout.limits
        )
        self.knn_seconds = 0.0
        warm_up = move_data_to_device(self.test.batch(self.rows[:4]).forward, DEVICE)
        self.backbone.search(warm_up, replace(self.decode, max_tokens=2))

    def tuned_mixer(self) -> Mixer:
        knn: Any = planned_systems(self.opened)["knn"]
        return placed(knn.tuned_mixer("en"), DEVICE)

    @torch.inference_mode()
    def held_out_keys(self, examples: int) -> Tensor:
        batches = self.data.batches("valid", self.data.divided.sample("valid", examples))
        directions = (move_data_to_device(batch.forward, DEVICE) for batch in batches)
        states = (self.backbone.token_states(direction, self.key_layer).keys for direction in directions)
        return torch.cat([self.store.transformed(part).cpu() for part in states])

    def ours(self, mixer: Mixer | None) -> tuple[Replies, float]:
        """Decode with Retort and the run's index. `knn_seconds` gets the time spent on search and mixing."""
        self.knn_seconds = 0.0
        retriever = Retriever(self.store, open_search(self.store, self.config.knn, DEVICE), mixer or PAPER)

        def mix(logits: Tensor, keys: Tensor) -> Tensor:
            mixed, seconds = timed(lambda: retriever(logits, keys))
            self.knn_seconds += seconds
            return mixed

        def reply(batch: Batch) -> list[list[int]]:
            hypotheses = self.backbone.search(
                batch.forward, self.decode, 1, mix if mixer else None, self.key_layer
            )
            return [best.ids for (best,) in hypotheses]

        return timed_replies(self.data.contexts("test", self.rows), reply)

    def stock(self, by_length: bool, index: Any = None) -> tuple[Replies, float]:
        """Decode with `generate`. With an `index`, mix in kNN at the paper's settings."""
        backbone: Any = self.backbone
        model, layout, rows = backbone.model, backbone.layout, self.rows
        if by_length:
            rows = np.argsort(-self.test.lengths()[rows, 0], kind="stable")
        model.generation_config = GenerationConfig(
            max_new_tokens=self.decode.max_tokens,
            num_beams=self.decode.beams,
            eos_token_id=layout.eos,
            pad_token_id=layout.pad,
            decoder_start_token_id=layout.decoder_prefixes["en"][0],
        )
        keys: list[Tensor] = []

        def capture_keys(_: Any, inputs: tuple[Tensor]) -> None:
            keys[:] = inputs

        def search(states: Tensor) -> Neighbours:
            results = index.search(self.store.transformed(states).cpu().numpy(), PAPER.k)
            distances, entries = (torch.from_numpy(part).to(DEVICE) for part in results)
            return found_neighbours(self.store, distances, entries, PAPER.k)

        key_module = model.lm_head if self.key_layer == "final" else backbone.last_feed_forward()
        with key_module.register_forward_pre_hook(capture_keys):
            mixture = [] if index is None else [DenseKnn(search, keys)]

            def reply(batch: Batch) -> list[list[int]]:
                source, prefix = batch.forward.source, batch.forward.prefix
                ids = model.generate(
                    input_ids=source.ids,
                    attention_mask=source.mask,
                    decoder_input_ids=prefix,
                    logits_processor=LogitsProcessorList(mixture),
                )
                ended = ([*row, layout.eos] for row in ids[:, prefix.shape[1] :].tolist())
                return [row[: row.index(layout.eos)] for row in ended]

            parts = np.split(rows, range(STOCK_BATCH_SIZE, len(rows), STOCK_BATCH_SIZE))
            return timed_replies(map(self.test.batch, parts), reply)

    def against_ctranslate2(self, scratch: Path) -> Figures:
        """Compare with CTranslate2, without kNN.

        The two end their beams differently, so all replies are forced to the same length.
        """
        import ctranslate2

        decode, self.decode = (
            self.decode,
            replace(self.decode, min_tokens=_FORCED_REPLY_TOKENS, max_tokens=_FORCED_REPLY_TOKENS),
        )
        retort, self.decode = self.ours(None), decode

        export_run(self.run.path, scratch / "plain")
        converted = ctranslate2.converters.TransformersConverter(str(scratch / "plain"))
        translator = ctranslate2.Translator(
            converted.convert(str(scratch / "converted")),
            DEVICE.type,
            compute_type="float32",
            intra_threads=torch.get_num_threads(),
        )
        tokenizer = self.data.tokenizer
        ids = {tokenizer.piece(token): token for token in range(len(tokenizer))}
        sources = [self.test.batch(row).forward.source.tokens.tolist() for row in self.rows[:, None]]
        forced = list(map(tokenizer.piece, tokenizer.layout.decoder_prefixes["en"][1:]))
        results, seconds = timed(
            lambda: translator.translate_batch(
                [list(map(tokenizer.piece, source)) for source in sources],
                [forced] * len(sources),
                max_batch_size=STOCK_BATCH_SIZE,  # CTranslate2 sorts by length itself
                beam_size=self.decode.beams,
                min_decoding_length=len(forced) + _FORCED_REPLY_TOKENS,
                max_decoding_length=len(forced) + _FORCED_REPLY_TOKENS,
            )
        )
        replies = ([ids[piece] for piece in result.hypotheses[0][len(forced) :]] for result in results)
        baseline = described(dict(enumerate(replies)), seconds)
        return {"ratio": seconds / retort[1], "ours": described(*retort), "baseline": baseline}


@torch.inference_mode()
def timed_replies(
    batches: Iterable[Batch], reply: Callable[[Batch], list[list[int]]]
) -> tuple[Replies, float]:
    return timed(
        lambda: {
            row: ids
            for batch in batches
            for row, ids in zip(batch.rows.tolist(), reply(move_data_to_device(batch, DEVICE)), strict=True)
        }
    )


def described(replies: Replies, seconds: float, expected: Replies | None = None) -> Figures:
    """Return the decoding speed. Add the share of replies that equal `expected`, if it is given."""
    figures = {
        "replies": len(replies),
        "seconds": seconds,
        "replies_per_second": len(replies) / seconds,
        "tokens_per_reply": float(np.mean([len(reply) for reply in replies.values()])),
    }
    if expected is not None:
        figures["same_tokens_as_generate"] = float(
            np.mean([replies[row] == expected[row] for row in expected])
        )
    return figures
