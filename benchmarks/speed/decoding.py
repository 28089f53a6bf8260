"""Replies to a run's first test examples: Retort's, `generate`'s and CTranslate2's."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities import move_data_to_device
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList

from datamodules.batch import Batch
from datamodules.datamodule import DialogueData, Sampling
from lightning_modules.saving import load_backbone
from lightning_modules.settings import DecodeSettings
from retort.commands.exporting import export_run
from retort.run.folder import RunFolder
from retort.run.run import Run
from retrieval.datastore import Datastore
from retrieval.indexing import open_search
from retrieval.mixing import Interpolation, Weighing
from retrieval.retriever import Retriever
from speed.measuring import DEVICE, Figures, timed

Replies = dict[int, list[int]]  # by example

PAPER = Interpolation(k=16, weight=0.2, temperature=10)
_STOCK_BATCH_SIZE = 32


class DenseKnn(LogitsProcessor):
    """kNN-Chat as it is usually written: every row is searched, and mixed over the whole vocabulary."""

    def __init__(self, search: Callable[[Tensor], Sequence[Tensor]], keys: list[Tensor]) -> None:
        """`search` gives the distances and the tokens of the neighbours of the latest `keys`."""
        self.search, self.keys = search, keys

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        distances, tokens, *_ = self.search(self.keys[0][:, -1])
        knn = torch.zeros_like(scores).scatter_add_(
            1, tokens, torch.softmax(-distances / PAPER.temperature, dim=1)
        )
        return (PAPER.weight * knn + (1 - PAPER.weight) * scores.softmax(dim=1)).log()


class Decoders:
    """Each way to decode gives its replies and the seconds that they took. Loading is never timed."""

    def __init__(self, run: RunFolder, examples: int, beams: int = 1) -> None:
        opened = Run.open(run.path)
        opened.values["data"]["test_examples"] = None
        self.run, self.config = run, opened.config
        sampling = Sampling(decoded_together=self.config.decode.batch_size)
        self.data = DialogueData.of(opened.corpus, opened.tokenizer, self.config.data, 0, sampling)
        self.backbone = load_backbone(run.best_checkpoint, self.data.tokenizer).to(DEVICE)
        self.store = Datastore(run.datastores / "en")
        self.test = self.data.encoded("test")
        self.rows = np.arange(min(examples, len(self.test.examples)))
        self.decode = DecodeSettings(beams=beams, max_tokens=self.config.decode.max_tokens).within(
            opened.tokenizer.layout.limits
        )
        self.knn_seconds = 0.0
        self.held_out_keys(2)  # a warm-up

    @torch.inference_mode()
    def held_out_keys(self, examples: int) -> Tensor:
        batches = self.data.batches("valid", self.data.divided.sample("valid", examples))
        directions = (move_data_to_device(batch.forward, DEVICE) for batch in batches)
        return torch.cat([self.backbone.target_states(direction).cpu() for direction in directions])

    def ours(self, weighing: Weighing | None) -> tuple[Replies, float]:
        """With the run's own index. `knn_seconds` then holds the time spent on search and mixing."""
        self.knn_seconds = 0.0
        retriever = Retriever(self.store, open_search(self.store, self.config.knn, DEVICE), weighing or PAPER)

        def mixer(logits: Tensor, keys: Tensor) -> Tensor:
            mixed, seconds = timed(lambda: retriever(logits, keys))
            self.knn_seconds += seconds
            return mixed

        def reply(batch: Batch) -> list[list[int]]:
            found = self.backbone.search(batch.forward, self.decode, 1, mixer if weighing else None)
            return [best.ids for (best,) in found]

        return _timed_replies(self.data.contexts("test", self.rows), reply)

    def stock(self, by_length: bool, index: Any = None) -> tuple[Replies, float]:
        """With `index`, mixed at the paper's settings."""
        layout, rows = self.backbone.layout, self.rows
        if by_length:
            rows = np.argsort(-self.test.lengths()[rows, 0], kind="stable")
        self.backbone.model.generation_config = GenerationConfig(
            max_new_tokens=self.decode.max_tokens,
            num_beams=self.decode.beams,
            eos_token_id=layout.eos,
            pad_token_id=layout.pad,
            decoder_start_token_id=layout.decoder_prefixes["en"][0],
        )
        keys: list[Tensor] = []

        def keep(_: Any, inputs: tuple[Tensor]) -> None:
            keys[:] = inputs

        def search(queries: Tensor) -> list[Tensor]:
            distances, entries = map(torch.from_numpy, index.search(queries.cpu().numpy(), PAPER.k))
            return [distances.to(DEVICE), self.store.token_tensor[entries].long().to(DEVICE)]

        with self.backbone.model.lm_head.register_forward_pre_hook(keep):
            mixture = [] if index is None else [DenseKnn(search, keys)]

            def reply(batch: Batch) -> list[list[int]]:
                source, prefix = batch.forward.source, batch.forward.prefix
                ids = self.backbone.model.generate(
                    input_ids=source.ids,
                    attention_mask=source.mask,
                    decoder_input_ids=prefix,
                    logits_processor=LogitsProcessorList(mixture),
                )
                ended = ([*row, layout.eos] for row in ids[:, prefix.shape[1] :].tolist())
                return [row[: row.index(layout.eos)] for row in ended]

            parts = np.split(rows, range(_STOCK_BATCH_SIZE, len(rows), _STOCK_BATCH_SIZE))
            return _timed_replies(map(self.test.batch, parts), reply)

    def ctranslate2(self, scratch: Path) -> tuple[Replies, float]:
        import ctranslate2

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
                max_batch_size=_STOCK_BATCH_SIZE,  # it sorts by length itself
                beam_size=self.decode.beams,
                max_decoding_length=len(forced) + self.decode.reply_limit(),
            )
        )
        replies = ([ids[piece] for piece in result.hypotheses[0][len(forced) :]] for result in results)
        return dict(enumerate(replies)), seconds


@torch.inference_mode()
def _timed_replies(
    batches: Iterable[Batch], reply: Callable[[Batch], list[list[int]]]
) -> tuple[Replies, float]:
    return timed(
        lambda: {
            row: ids
            for batch in batches
            for row, ids in zip(batch.rows.tolist(), reply(move_data_to_device(batch, DEVICE)), strict=True)
        }
    )


def described(replies: Replies, seconds: float, like: Replies | None = None) -> Figures:
    """With `like`, also the share of replies that have exactly its tokens."""
    figures = {
        "replies": len(replies),
        "seconds": seconds,
        "replies_per_second": len(replies) / seconds,
        "tokens_per_reply": float(np.mean([len(reply) for reply in replies.values()])),
    }
    if like is not None:
        figures["same_tokens_as_generate"] = float(np.mean([replies[row] == like[row] for row in like]))
    return figures
