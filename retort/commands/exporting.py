"""Exporting a run's model as an ordinary `transformers` folder, with a model card.

"Plain" here means usable with `transformers` alone. "Source" means the model's input, as in "source and
target": the dialogue's context, with any special tokens.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer
from transformers import GenerationConfig, PreTrainedTokenizerFast

from conf.schema import Config
from datamodules.queries import Query, examples_of
from datamodules.settings import Task
from datamodules.tokens.causal_encoding import encode_split
from datamodules.tokens.chat_template import Message, accepted, around_turns
from datamodules.tokens.export_template import export_template
from datamodules.tokens.tokenizer import DialogueTokenizer, TokenLayout
from evaluation.predictions import Prediction
from lightning_modules.saving import load_backbone
from lightning_modules.settings import DecodeSettings
from retort.commands.export_card import language_tag, model_card
from retort.commands.export_datastore import exportable_datastores, write_datastores
from retort.config.values import Values
from retort.launch.other_corpus import is_tested_on_other_corpus
from retort.run.ancestry import origin_of
from retort.run.opening import open_run
from retort.run.run import Run
from retort_core.errors import UserError
from retort_core.files import staging_folder
from retort_core.text import UNKNOWN_WORD

_CHECKED_CONTEXTS = 200
_NO_LIMIT = 1_000_000  # a limit in tokens that is too high to truncate anything


def export_run(path: Path, target: Path, knn: bool = False) -> list[str]:
    """Export the run's model, and its datastores if `knn` is set.

    Return a sentence for each way in which plain `generate` differs from the run.
    """
    run = open_run(path)
    run.require_stage("test model")
    if run.has_own_generator:
        raise UserError(
            f"The method of {path} has a custom generator, which plain transformers cannot load. "
            "Reply with TrainedRun or `retort generate`."
        )
    if is_tested_on_other_corpus(run):
        raise UserError(
            f"{path} tests its model on another corpus, so the model card would name the wrong training data "
            "and licence. Export the run that trained the model."
        )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{target} is not empty. Export to a new folder.")
    stores = exportable_datastores(run) if knn else []
    folder, tokenizer, limits = run.folder, run.tokenizer, run.tokenizer.layout.limits
    config = replace(run.config, data=run.config.data.within(limits), decode=run.config.decode.within(limits))
    labels = _default_labels(run, tokenizer, config)
    layout, plain = tokenizer.layout, _plain_tokenizer(tokenizer, config, labels)
    model = load_backbone(folder.best_checkpoint, tokenizer).model
    prefix = layout.decoder_prefixes.get(config.data.parsed_tasks[0].response, [])
    left_out = _unexportable_settings(config.decode, layout)
    model.generation_config = _generation_config(config.decode, layout, prefix, left_out)
    differences = _differences(config, layout, left_out, knn)
    differences += _template_differences(tokenizer)
    differences += _token_differences(run.predictions("model"), tokenizer, plain, config)
    if any(UNKNOWN_WORD in row.prediction for row in run.predictions("model")):
        differences.append(f"The run's replies keep {UNKNOWN_WORD}, which skip_special_tokens=True removes.")
    card = model_card(run, config, labels, left_out, differences, knn)
    origin = origin_of(run)
    origin.write_into(model.config)
    with staging_folder(target) as staged:
        model.save_pretrained(staged)
        plain.save_pretrained(staged)
        if knn:
            write_datastores(run, stores, staged)
        (staged / "README.md").write_text(card, "utf-8")
    origin.remember(folder.path.resolve())
    return differences


def _default_labels(run: Run, tokenizer: DialogueTokenizer, config: Config) -> str:
    """Return the tokens for the reply's topic, act and emotion that the model gets if the user sets none."""
    # Each kind's first token means "unknown". A model that rarely saw it gets the most common label instead.
    stand_ins = run.training_labels.stand_ins
    kinds = tokenizer.layout.labels if config.data.labels else {}
    return "".join(tokenizer.piece(ids[stand_ins.get(kind, -1) + 1]) for kind, ids in kinds.items())


def _plain_tokenizer(tokenizer: DialogueTokenizer, config: Config, labels: str) -> PreTrainedTokenizerFast:
    layout, plain = tokenizer.layout, Tokenizer.from_str(tokenizer.definition)
    # The model card writes out the whole source, so the tokenizer must add no special tokens.
    plain.post_processor = None
    plain.no_truncation()
    plain.no_padding()
    # Declare a token special only if it is one of the tokenizer's added tokens. The end token of some models
    # is a newline, which must remain ordinary text.
    added = plain.get_added_tokens_decoder()
    roles = {"eos_token": layout.eos, "pad_token": layout.pad}
    special = {role: tokenizer.piece(token) for role, token in roles.items() if token in added}
    # Converters, such as CTranslate2's, ask for these two.
    named = {"bos_token": "<s>", "unk_token": "<unk>"}
    special |= {role: name for role, name in named.items() if plain.token_to_id(name) in added}
    if layout.causal:
        languages = [task.response for task in config.data.parsed_tasks]
        special["chat_template"] = export_template(tokenizer, labels, languages)
    return PreTrainedTokenizerFast(tokenizer_object=plain, **special)


def _unexportable_settings(decode: DecodeSettings, layout: TokenLayout) -> list[str]:
    """Return the names of the decoding settings that must be left out of the generation config.

    A run looks for repetition only within the reply. Plain `generate` also looks at the tokens before the
    reply, so the same setting would give different replies.
    """
    prefix_holds_eos = any(layout.eos in prefix for prefix in layout.decoder_prefixes.values())
    differs = {
        "repetition_penalty": decode.repetition_penalty != 1 and (layout.causal or prefix_holds_eos),
        "no_repeat_ngram": decode.no_repeat_ngram and layout.causal,
    }
    return [name for name in differs if differs[name]]


def _generation_config(
    decode: DecodeSettings, layout: TokenLayout, prefix: list[int], left_out: list[str]
) -> GenerationConfig:
    sampling = {"top_k": decode.top_k or 0, "top_p": decode.top_p, "temperature": decode.temperature}
    return GenerationConfig(
        max_new_tokens=decode.max_tokens,
        min_new_tokens=decode.min_tokens,
        no_repeat_ngram_size=0 if "no_repeat_ngram" in left_out else decode.no_repeat_ngram,
        num_beams=decode.beams,
        length_penalty=decode.length_penalty if decode.beams > 1 else None,
        do_sample=decode.samples,
        **sampling if decode.samples else {},
        eos_token_id=layout.eos,
        pad_token_id=layout.pad,
        decoder_start_token_id=prefix[0] if prefix else None,
        repetition_penalty=1.0 if "repetition_penalty" in left_out else decode.repetition_penalty,
        forced_bos_token_id=prefix[1] if len(prefix) > 1 else None,
    )


def _differences(config: Config, layout: TokenLayout, left_out: list[str], knn: bool) -> list[str]:
    data = config.data
    before_reply = "the prompt" if layout.causal else "the decoder's start token, which is also the end token"
    sentences = [
        f"decode.{name}={getattr(config.decode, name)} is not in the generation config, because transformers "
        f"would also apply the setting to {before_reply}. The model card's code applies the setting to the "
        "reply alone."
        for name in left_out
    ]
    if knn:
        sentences.append("Plain transformers ignores the kNN datastore. Only Retort uses it.")
    elif config.knn.enabled:
        sentences.append("The kNN datastore is not exported.")
    if config.exemplars._target_ or config.exemplars.train:
        sentences.append("The exemplars are not exported.")
    if config.rerank._target_:
        sentences.append(f"The reranker, {config.rerank.name}, is not exported.")
    if config.systems:
        sentences.append(f"These custom systems are not exported: {', '.join(config.systems)}.")
    kept = "only the last utterance" if data.turns == "reversed" else "the latest turns"
    reader = "plain transformers" if knn else "the exported model"
    return [
        *sentences,
        f"Long contexts are not truncated by {reader}. In the run, the model read {kept}, with at most "
        f"{data.source_tokens} tokens in total and {data.utterance_tokens} tokens per turn.",
    ]


def _template_differences(tokenizer: DialogueTokenizer) -> list[str]:
    if not (template := tokenizer.layout.chat_template):
        return []
    chats = [("system", "user"), ("assistant", "user"), ("user", "user"), ("user", "assistant", "tool")]
    refused = [repr(", ".join(roles)) for roles in chats if not around_turns(template, roles)]
    sentences = []
    if refused:
        sentences.append(
            f"The chat template does not accept chats whose roles are {' or '.join(refused)}. The run "
            "rewrote such chats: it gave the role 'user' to turns with an unsupported role, joined "
            "consecutive turns of one role with a blank line, and added an empty 'user' turn if the "
            "assistant spoke first."
        )
    if header := Tokenizer.from_str(tokenizer.definition).decode(tokenizer.template.opening).strip():
        sentences.append(
            f"The exported model's replies start with the header {header!r}. The run removed that header "
            "from its replies, and so does the model card's code."
        )
    return sentences


def _token_differences(
    tested: list[Prediction], tokenizer: DialogueTokenizer, plain: PreTrainedTokenizerFast, config: Config
) -> list[str]:
    """Report how many contexts get different tokens if encoded whole, and not turn by turn as in a run."""
    sample, differing = tested[:: -(-len(tested) // _CHECKED_CONTEXTS)], 0
    limits: Values = {
        "source_tokens": 2 * _NO_LIMIT,
        "future_tokens": _NO_LIMIT,
        "utterance_tokens": _NO_LIMIT,
    }
    untruncated = replace(config.data, turns="all", labels=False, **limits)
    for row in sample:
        examples = examples_of([_query(row)], Task.parse(row.task))
        split = encode_split(examples, tokenizer, untruncated)
        forward = split.batch(np.arange(1)).forward
        ids = forward.source.ids[0].tolist()
        if tokenizer.layout.causal:
            ids += forward.prefix[0].tolist()
        differing += plain.encode(_source(row, tokenizer, plain)) != ids
    if not differing:
        return []
    advice = ""
    if tokenizer.layout.separators:
        advice = " The model card's code encodes each turn by itself, as the run did."
    return [
        f"{differing} of {len(sample)} test contexts get different tokens than in the run if they are "
        f"encoded as one text.{advice}"
    ]


def _query(row: Prediction) -> Query:
    """Turn a test example into a query. A leading system message becomes its persona or system prompt."""
    roles = tuple(message["role"] for message in row.messages)
    if roles[0] == "system" and len(roles) > 1:
        return Query(row.task, tuple(row.context[1:]), row.context[0], roles=roles[1:])
    return Query(row.task, tuple(row.context), roles=roles)


def _source(row: Prediction, tokenizer: DialogueTokenizer, plain: PreTrainedTokenizerFast) -> str:
    """Return the source text as a user of the export would write it, without labels."""
    layout = tokenizer.layout
    if not layout.causal:
        text = "".join(turn + tokenizer.piece(layout.eos) for turn in row.context)
        return (
            "".join(map(tokenizer.piece, layout.source_start)) + text + language_tag(tokenizer, row.language)
        )
    chat = [Message(**message) for message in row.messages]
    chat = accepted(layout.chat_template, chat) if layout.chat_template else chat
    messages = [message._asdict() for message in chat]
    return str(
        plain.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, labels="", language=row.language
        )
    )
