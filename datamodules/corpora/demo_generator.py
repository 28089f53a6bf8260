"""The generator of the demo corpus. Run it with `python -m datamodules.corpora.demo_generator`.

Each held-out dialogue is a copy of a training dialogue, a paraphrase of one, or novel (neither).
"""

import random
from pathlib import Path
from typing import Any

import yaml

from datamodules.audit.audited import held_out_findings
from datamodules.audit.overlap import LEAK_THRESHOLD
from datamodules.corpora.demo import FOLDER
from datamodules.dialogue import ACTS, EMOTIONS, TOPICS, Corpus, Dialogue

LANGUAGES = ("en", "de", "it", "zh")
TRAINING_DIALOGUES = 100
CANDIDATES = 6000  # the dialogues drawn, from which the novel ones and the paraphrases are picked
# Each held-out split repeats this pattern, so that a small data.limit still keeps every kind of dialogue.
PATTERN = ("novel", "copy", "novel", "novel") * 2 + ("paraphrase", "copy", "novel", "novel")
REPEATS = 4


def draw_dialogue(phrases: dict[str, Any], rng: random.Random) -> Dialogue:
    """Draw one exchange from each of three lists in phrases.yaml, and fill in their shared slots."""
    exchanges = [rng.choice(phrases[part]) for part in ("occasions", "errands", "closings")]
    values = {slot: rng.choice(choices) for slot, choices in phrases["slots"].items()}
    utterances = {}
    for column, language in enumerate(LANGUAGES):
        words = {slot: forms[column] for slot, forms in values.items()}
        utterances[language] = tuple(
            template.format(**words) for exchange in exchanges for template in exchange[language]
        )
    acts = [act for exchange in exchanges for act in exchange["acts"]]
    emotions = [emotion for exchange in exchanges for emotion in exchange.get("emotions", ["none", "none"])]
    return Dialogue(
        utterances,
        topic=TOPICS.index(exchanges[0]["topic"]),
        acts=tuple(map(ACTS.index, acts)),
        emotions=tuple(map(EMOTIONS.index, emotions)),
    )


def generate_splits() -> dict[str, list[Dialogue]]:
    """Draw the training split, then pick held-out dialogues by their overlap with it."""
    phrases = yaml.safe_load((FOLDER / "phrases.yaml").read_bytes())
    rng = random.Random(0)
    train = [draw_dialogue(phrases, rng) for _ in range(TRAINING_DIALOGUES)]
    candidates = [draw_dialogue(phrases, rng) for _ in range(CANDIDATES)]
    findings = held_out_findings(Corpus({"train": train, "valid": [], "test": candidates}), LEAK_THRESHOLD)

    clean = [pair for pair in zip(candidates, findings["test"], strict=True) if not pair[1].overlap.leaked]
    novel = [dialogue for dialogue, finding in clean if not finding.is_paraphrase]
    # Copy and paraphrase the first training dialogues, so that the originals survive a small data.limit.
    clean.sort(key=lambda pair: pair[1].similarity.closest or 0)
    paraphrases = [dialogue for dialogue, finding in clean if finding.is_paraphrase]
    pools = {"novel": novel, "paraphrase": paraphrases, "copy": list(train)}

    splits = {"train": train, "dev": [], "test": []}
    for kind in PATTERN * REPEATS:
        for split in ("dev", "test"):
            splits[split].append(pools[kind].pop(0))
    return splits


def format_line(dialogue: Dialogue, language: str) -> str:
    """Format a dialogue as XDailyDialog does, which numbers topics and acts from 1 and emotions from 0."""
    assert dialogue.topic is not None and dialogue.acts and dialogue.emotions
    text = " __eou__ ".join(dialogue.utterances[language])
    acts = " ".join(str(act + 1) for act in dialogue.acts)
    emotions = " ".join(map(str, dialogue.emotions))
    return f"{text}\t{dialogue.topic + 1}\t{acts}\t{emotions}\n"


def write_corpus(folder: Path) -> None:
    for split, dialogues in generate_splits().items():
        for language in LANGUAGES:
            lines = "".join(format_line(dialogue, language) for dialogue in dialogues)
            (folder / f"{language}_{split}_human.txt").write_bytes(lines.encode())


if __name__ == "__main__":
    write_corpus(FOLDER)
