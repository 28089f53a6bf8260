"""The benchmarks, one for each public method of `Suite`. A measurement that several share is made only once.

"Stock" means the baseline that Retort is compared with, which is built from plain transformers or FAISS.
"""

from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from retort.run.folder import RunFolder
from retrieval.index_choice import KEYS_PER_CENTROID
from retrieval.mixing import Mixer
from speed import causal
from speed.conversations import compare_conversations
from speed.decoding import PAPER, Decoders, described
from speed.dpo import SETTINGS as DPO_SETTINGS
from speed.dpo import TokenPair, require_trl, retort_dpo, token_pairs, trl_dpo
from speed.exemplars import time_exemplar_search
from speed.hdld import compare_hdld
from speed.inputs import barely_tuned_gpt, corpus_root, fine_tuned_bart, random_mbart_large
from speed.measuring import Figures, in_own_process
from speed.search import compare_exact, compare_indexes, stock_index
from speed.serving import compare_serving
from speed.study_plan import time_plan
from speed.time_to_quality import compare_time_to_quality
from speed.training import retort_training, stock_training

_PAPER_TOKEN_LIMITS = ("data.utterance_tokens=128", "data.source_tokens=256", "data.future_tokens=128")
_DAILYDIALOG_EPOCH_STEPS = 648  # 41,434 examples in batches of 64


def _speed_comparison(retort: Figures, baseline: Figures, rate: str) -> Figures:
    return {"ratio": retort[rate] / baseline[rate], "ours": retort, "baseline": baseline}


class Suite:
    def __init__(self, work: Path, run: Path | None, quick: bool) -> None:
        self.work, self.run, self.quick = work, run, quick
        self.steps = 1 if quick else 3

    @cached_property
    def _mbart(self) -> list[str]:
        # Build the model in a subprocess. Later subprocesses would inherit this process's peak memory figure.
        model = f"model.pretrained={in_own_process(random_mbart_large, self.work)}"
        return [
            "data=xdailydialog",
            *corpus_root("xdailydialog-3lang"),
            "model=mbart",
            model,
            *_PAPER_TOKEN_LIMITS,
        ]

    @cached_property
    def _retort_training(self) -> Figures:
        return in_own_process(retort_training, self._mbart, self.steps, not self.quick)

    def train(self) -> Figures:
        stock = in_own_process(stock_training, self._mbart, self.steps, not self.quick, False)
        trimming = [*self._mbart, "model.trim_vocabulary=true"]
        trimmed = in_own_process(retort_training, trimming, self.steps, not self.quick)
        trimmed["ratio"] = trimmed["examples_per_second"] / stock["examples_per_second"]
        trimmed["memory_ratio"] = trimmed["peak_gb"] / stock["peak_gb"]
        return _speed_comparison(self._retort_training, stock, "examples_per_second") | {
            "memory_ratio": self._retort_training["peak_gb"] / stock["peak_gb"],
            "trimmed": trimmed,
        }

    def train_sorted(self) -> Figures:
        """Compare with stock training on batches that are grouped by length."""
        stock = in_own_process(stock_training, self._mbart, self.steps, False, True)
        del stock["peak_gb"]  # not a true peak, since the largest batch was not run
        return _speed_comparison(self._retort_training, stock, "examples_per_second")

    def time_to_quality(self) -> Figures:
        settings = ["experiment=hdld_dailydialog_small", "model=transformer", *corpus_root("dailydialog")]
        return compare_time_to_quality(settings, 20 if self.quick else _DAILYDIALOG_EPOCH_STEPS)

    def hdld(self) -> Figures:
        settings = [
            "data=dailydialog",
            *corpus_root("dailydialog"),
            "model=hdld",
            "data.batch_size=128",
            *_PAPER_TOKEN_LIMITS,
        ]
        return in_own_process(compare_hdld, settings, 1 if self.quick else 2)

    @cached_property
    def _retort_gpt_training(self) -> Figures:
        return in_own_process(causal.retort_training, 2 * self.steps)

    def gpt_train(self) -> Figures:
        stock = in_own_process(causal.stock_training, 2 * self.steps, False)
        return _speed_comparison(self._retort_gpt_training, stock, "responses_per_second")

    def gpt_train_whole(self) -> Figures:
        """Compare with stock training on whole dialogues, instead of one response per sequence."""
        stock = in_own_process(causal.stock_training, 2 * self.steps, True)
        return _speed_comparison(self._retort_gpt_training, stock, "responses_per_second")

    @cached_property
    def _retort_dpo(self) -> Figures:
        return in_own_process(retort_dpo, DPO_SETTINGS, self.steps)

    @cached_property
    def _token_pairs(self) -> list[TokenPair]:
        return in_own_process(token_pairs, DPO_SETTINGS)

    def _against_trl(self, reply_logits_only: bool) -> Figures:
        require_trl()
        trl = in_own_process(trl_dpo, DPO_SETTINGS, self._token_pairs, self.steps, reply_logits_only)
        memory_ratio = self._retort_dpo["peak_gb"] / trl["peak_gb"]
        return _speed_comparison(self._retort_dpo, trl, "pairs_per_second") | {"memory_ratio": memory_ratio}

    def dpo(self) -> Figures:
        return self._against_trl(reply_logits_only=False)

    def dpo_reply_logits(self) -> Figures:
        """Compare with a patched TRL that computes logits only for the replies, as TRL does on a GPU."""
        return self._against_trl(reply_logits_only=True)

    def gpt_decode(self) -> Figures:
        return in_own_process(causal.compare_decoding, 64 if self.quick else 256)

    def candidates(self) -> Figures:
        return in_own_process(causal.compare_candidates, self.steps)

    def conversations(self) -> Figures:
        run = RunFolder.open(self.run) if self.run else barely_tuned_gpt(self.work)
        return in_own_process(compare_conversations, run, *((20, 10, 2) if self.quick else (200, 10, 8)))

    @cached_property
    def _decoders(self) -> Decoders:
        return Decoders(self._bart_run, 96 if self.quick else 384)

    @cached_property
    def _bart_run(self) -> RunFolder:
        return RunFolder.open(self.run) if self.run else fine_tuned_bart(self.work, self.quick)

    def _list_count(self, wanted: int) -> int:
        """Return `wanted` as the number of IVF lists, or fewer if there are too few keys to train them."""
        return min(wanted, len(self._decoders.store) // KEYS_PER_CENTROID)

    def _retort_decoding(self, decoders: Decoders, mixer: Mixer) -> Figures:
        replies, seconds = decoders.ours(mixer)
        knn = {
            "k": mixer.k,
            "weight": getattr(mixer, "weight", None),
            "keys": len(decoders.store),
            "knn_share": decoders.knn_seconds / seconds,
        }
        return described(replies, seconds) | knn

    def decode(self) -> Figures:
        # The suffix "np" makes FAISS skip polysemous training, which would change no search result.
        factory = f"IVF{self._list_count(4096)},PQ64np"
        stock = described(*self._decoders.stock(False, stock_index(self._decoders.store, factory)))
        return _speed_comparison(
            self._retort_decoding(self._decoders, PAPER), stock | {"factory": factory}, "replies_per_second"
        )

    def decode_sorted(self) -> Figures:
        return self._against_plain_decoding(self._decoders)

    def decode_beam(self) -> Figures:
        return self._against_plain_decoding(Decoders(self._bart_run, 32 if self.quick else 128, beams=5))

    def _against_plain_decoding(self, decoders: Decoders) -> Figures:
        expected, seconds = decoders.stock(by_length=True)
        retort = self._retort_decoding(decoders, decoders.tuned_mixer())
        figures = _speed_comparison(retort, described(expected, seconds), "replies_per_second")
        figures["ours_without_knn"] = described(*decoders.ours(None), expected)
        if find_spec("ctranslate2") is not None:
            with TemporaryDirectory() as scratch:
                figures["ctranslate2"] = decoders.against_ctranslate2(Path(scratch))
        return figures

    def serve(self) -> Figures:
        return compare_serving(barely_tuned_gpt(self.work), 16 if self.quick else 48)

    @cached_property
    def _indexes(self) -> dict[str, Figures]:
        queries = self._decoders.held_out_keys(32 if self.quick else 128)
        with TemporaryDirectory() as scratch:
            return compare_indexes(
                self._decoders.store, queries, f"IVF{self._list_count(1024)},PQ64", Path(scratch)
            )

    def search(self) -> Figures:
        return self._indexes["search"]

    def exact(self) -> Figures:
        return compare_exact(self._decoders.store, self._decoders.held_out_keys(32 if self.quick else 128))

    def index(self) -> Figures:
        return self._indexes["index"]

    def exemplars(self) -> Figures:
        figures = {"dailydialog": in_own_process(time_exemplar_search)}
        return figures if self.quick else figures | {"large": in_own_process(time_exemplar_search, 55_000)}

    def study_plan(self) -> Figures:
        return time_plan(rates=2 if self.quick else 25)
