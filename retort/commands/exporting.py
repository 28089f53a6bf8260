"""A run's backbone as an ordinary `transformers` folder, with a model card."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from tokenizers import Tokenizer
from transformers import GenerationConfig, PreTrainedTokenizerFast

from datamodules.tokens.tokenizer import LABEL_TOKENS, DialogueTokenizer, TokenLayout
from evaluation.catalogue import METRICS
from lightning_modules.saving import load_backbone
from lightning_modules.settings import DecodeSettings
from retort.config.composition import read_config
from retort.config.typed import typed_config
from retort.run.folder import RunFolder
from retort_core.errors import UserError
from retort_core.files import atomic_path, read_json

_NON_COMMERCIAL = "CC BY-NC-SA 4.0, which rules out commercial use"
_CORPORA = {
    "demo": "Retort's model-written demo corpus, under the MIT licence",
    "xdailydialog": f"XDailyDialog (Liu et al. 2023), under {_NON_COMMERCIAL}",
    "dailydialog": f"DailyDialog (Li et al. 2017), under {_NON_COMMERCIAL}",
    "opensubtitles": "OpenSubtitles (Lison and Tiedemann 2016), under the terms that OPUS states",
}
_JOINING = (
    "{% set last = namespace(role='start') %}{% for message in messages %}"
    "{{ joints[last.role ~ '>' ~ message.role] ~ lead ~ message.content }}{% set last.role = message.role %}"
    "{% endfor %}{% if add_generation_prompt %}{{ joints[last.role ~ '>assistant'] ~ lead }}{% endif %}"
)


def export_run(run: Path, target: Path) -> None:
    folder = RunFolder.open(run)
    folder.require_stage("test model")
    if folder.has_own_generator:
        raise UserError(
            f"The method of {run} has a generator of its own, which plain transformers could not load. "
            "Reply with TrainedRun or `retort generate`."
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} is not empty. Export to a new folder.")
    config, tokenizer = typed_config(read_config(folder.config)), DialogueTokenizer.load(folder.tokenizer)
    layout, piece = tokenizer.layout, tokenizer.piece
    model = load_backbone(folder.best_checkpoint, tokenizer).model
    prefix = layout.decoder_prefixes.get(config.data.parsed_tasks[0].response, [])
    model.generation_config = _generation_config(config.decode, layout, prefix)
    # Without a template of its own, the tokenizer adds nothing to a source that is written out in full.
    plain = Tokenizer.from_str(tokenizer.definition)
    plain.post_processor = None
    metrics = read_json(folder.metrics)
    pretrained = config.model.pretrained
    card = Environment(
        loader=PackageLoader("retort.reports"),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    text = card.get_template("model_card.md.jinja").render(
        config=config,
        base=Path(pretrained).name if pretrained and Path(pretrained).is_absolute() else pretrained,
        corpus=_CORPORA.get(config.data.name, "a corpus of the trainer's own, whose terms apply"),
        start="".join(map(piece, layout.source_start)),
        labels=LABEL_TOKENS if config.data.labels and layout.labels else {},
        eos=piece(layout.eos),
        tags={
            name: piece(layout.language_tags[name]) if name in layout.language_tags else ""
            for name in config.data.response_languages
        },
        layout=layout,
        ends_at_line_end="\n" in plain.decode([layout.eos]),
        prefixes=layout.decoder_prefixes,
        scores=metrics["systems"]["model"],
        signature=metrics["signature"],
        titles={name: METRICS[name].title for name in ("bleu2", "bleu4", "dist2", "f1_word", "sacrebleu")},
    )
    # Staged inside the folder, which may be the current one or a mount point.
    staged = target / ".export"
    with atomic_path(staged) as temporary, _as_os_errors():
        model.save_pretrained(temporary)
        # A line end is ordinary text, and naming it here would make it a special token.
        added = plain.get_added_tokens_decoder()
        special = {
            role: piece(own)
            for role, own in (("eos_token", layout.eos), ("pad_token", layout.pad))
            if own in added
        }
        special |= {"chat_template": _chat_template(plain, layout)} if layout.joints else {}
        # Converters, such as CTranslate2's, ask for these two.
        named = {"bos_token": "<s>", "unk_token": "<unk>"}
        special |= {role: name for role, name in named.items() if plain.token_to_id(name) is not None}
        PreTrainedTokenizerFast(tokenizer_object=plain, **special).save_pretrained(temporary)
        (temporary / "README.md").write_text(text, "utf-8")
    for file in list(staged.iterdir()):
        file.rename(target / file.name)
    staged.rmdir()


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """safetensors and tokenizers report a failed write as a plain exception."""
    try:
        yield
    except Exception as error:
        if cause := re.search(r"([^:]*) \(os error (\d+)\)", str(error)):
            raise OSError(int(cause[2]), cause[1].strip()) from error
        raise


def _chat_template(tokenizer: Tokenizer, layout: TokenLayout) -> str:
    """It joins the turns as the run did, whether or not the base model had a template."""
    joints = {
        key: tokenizer.decode(ids, skip_special_tokens=False) for key, ids in (layout.joints or {}).items()
    }
    lead = " " * bool(layout.leading_space)
    return f"{{% set joints, lead = {json.dumps([joints, lead], ensure_ascii=False)} %}}{_JOINING}"


def _generation_config(decode: DecodeSettings, layout: TokenLayout, prefix: list[int]) -> GenerationConfig:
    sampling = {"top_k": decode.top_k or 0, "top_p": decode.top_p, "temperature": decode.temperature}
    return GenerationConfig(
        max_new_tokens=decode.max_tokens,
        min_new_tokens=decode.min_tokens,
        no_repeat_ngram_size=decode.no_repeat_ngram,
        num_beams=decode.beams,
        length_penalty=decode.length_penalty if decode.beams > 1 else None,
        do_sample=decode.samples,
        **sampling if decode.samples else {},
        eos_token_id=layout.eos,
        pad_token_id=layout.pad,
        decoder_start_token_id=prefix[0] if prefix else None,
        repetition_penalty=decode.repetition_penalty,
        forced_bos_token_id=prefix[1] if len(prefix) > 1 else None,
    )
