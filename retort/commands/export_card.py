"""The model card of an export: its README.md, with the metadata that the Hugging Face Hub reads."""

from pathlib import Path
from typing import NamedTuple

from huggingface_hub import ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from conf.schema import Config
from datamodules.settings import SPLIT_TITLES
from datamodules.tokens.tokenizer import LABEL_TOKENS, DialogueTokenizer
from evaluation.scores.catalogue import METRICS
from retort.commands.export_datastore import TRAINING_TEXT_NOTICE
from retort.run.run import Run
from retort_core.text import NEEDLESS_SPACE, SPACED_APOSTROPHE


class _Corpus(NamedTuple):
    description: str
    license: str  # the Hub's identifier
    dataset: str  # the Hub's id, or else a plain name


_NON_COMMERCIAL = "CC BY-NC-SA 4.0, which rules out commercial use"
_CORPORA = {
    "demo": _Corpus("Retort's model-written demo corpus, under the MIT licence", "mit", "retort-demo"),
    "xdailydialog": _Corpus(
        f"XDailyDialog (Liu et al. 2023), under {_NON_COMMERCIAL}", "cc-by-nc-sa-4.0", "xdailydialog"
    ),
    "dailydialog": _Corpus(
        f"DailyDialog (Li et al. 2017), under {_NON_COMMERCIAL}",
        "cc-by-nc-sa-4.0",
        "li2017dailydialog/daily_dialog",
    ),
    "opensubtitles": _Corpus(
        "OpenSubtitles (Lison and Tiedemann 2016), under the terms that OPUS states",
        "other",
        "Helsinki-NLP/open_subtitles",
    ),
}
_CUSTOM_CORPUS = _Corpus("a custom corpus, whose terms apply", "unknown", "custom")
_DPO = "lightning_modules.methods.dpo.Dpo"
_SHOWN_METRICS = ("bleu2", "bleu4", "dist2", "f1_word", "sacrebleu")


def model_card(
    run: Run, config: Config, default_labels: str, left_out: list[str], differences: list[str], knn: bool
) -> str:
    """Return the text of the model card.

    Args:
        run: The exported run.
        config: The run's config, with its length limits filled in.
        default_labels: The label tokens that the model gets if the user sets none.
        left_out: The decoding settings that the generation config omits. The card's sample code applies them.
        differences: The ways in which the export differs from the run.
        knn: Whether the export includes the datastore.
    """
    tokenizer, metrics, pretrained = run.tokenizer, run.scores(), config.model.pretrained
    layout, corpus = tokenizer.layout, _CORPORA.get(config.data.name, _CUSTOM_CORPUS)
    has_additions = knn and bool(run.record["data"].get("added_dialogues"))
    templates = Environment(
        loader=PackageLoader("retort.reports"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return templates.get_template("model_card.md.jinja").render(
        metadata=_hub_metadata(config, corpus, knn, has_additions).to_yaml(),
        config=config,
        base=Path(pretrained).name if pretrained and Path(pretrained).is_absolute() else pretrained,
        corpus=corpus.description,
        has_reference_model=run.record.get("has_reference_model"),
        dpo=run.values["model"] if config.model._target_ == _DPO else None,
        knn=knn,
        training_text_notice=TRAINING_TEXT_NOTICE,
        has_additions=has_additions,
        start="".join(map(tokenizer.piece, layout.source_start)),
        labels=LABEL_TOKENS if config.data.labels and layout.labels else {},
        default_labels=default_labels,
        eos=tokenizer.piece(layout.eos),
        tags={language: language_tag(tokenizer, language) for language in config.data.response_languages},
        layout=layout,
        opening=tokenizer.template.opening if layout.chat_template else [],
        ends_at_line_end=tokenizer.ends_at_line_end,
        apostrophe=SPACED_APOSTROPHE.pattern,
        needless_space=NEEDLESS_SPACE.pattern,
        prefixes=layout.decoder_prefixes,
        rules=left_out,
        differences=differences,
        split=SPLIT_TITLES[config.data.evaluate_on],
        scores={system: metrics["systems"][system] for system in (("model", "knn") if knn else ("model",))},
        signature=metrics["signature"],
        titles={name: METRICS[name].title for name in _SHOWN_METRICS},
    )


def language_tag(tokenizer: DialogueTokenizer, language: str) -> str:
    """Return the token that asks for a reply in this language, or "" if the model has none."""
    tags = tokenizer.layout.language_tags
    return tokenizer.piece(tags[language]) if language in tags else ""


def _hub_metadata(config: Config, corpus: _Corpus, knn: bool, has_additions: bool) -> ModelCardData:
    pretrained = config.model.pretrained
    # A base model, preference pairs or added dialogues may have stricter terms, which rule out MIT.
    has_further_terms = bool(pretrained or config.data.preferences) or has_additions
    tags = {"dialogue": True, "retort": True, "dpo": config.model._target_ == _DPO, "knn-chat": knn}
    return ModelCardData(
        library_name="transformers",
        pipeline_tag="text-generation",
        license="other" if corpus.license == "mit" and has_further_terms else corpus.license,
        base_model=pretrained if pretrained and not Path(pretrained).is_absolute() else None,
        datasets=[corpus.dataset],
        language=list(config.data.languages),
        tags=[tag for tag, applies in tags.items() if applies],
    )
