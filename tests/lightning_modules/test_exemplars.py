from dataclasses import replace

import numpy as np
import pytest

from datamodules.dialogue import Dialogue
from datamodules.examples import Examples
from datamodules.exemplars import Exemplar, fitting, shown_to, with_exemplars
from datamodules.queries import examples_of, queries_of
from datamodules.settings import Task
from datamodules.tokens.causal_encoding import encode_split
from lightning_modules.inference.exemplar_pool import ExemplarPool
from retort.experiment import build
from retort_core.errors import UserError
from retrieval.exemplars import ExemplarRetriever, Random, Similar
from tests.lightning_modules.causal_setups import built, prompts
from tests.planted import (
    CLOSE_RESPONSE,
    NEAR_COPY,
    QUESTION,
    RESPONSE,
    REWORDED,
    SAME_RESPONSE,
    planted_corpus,
)
from tests.retort.real_runs import SMALL
from tests.small_models import small_setup

TASK = Task("en", "en")
SHOWN = [Exemplar("0:1", ("Tea?",), "Yes, please."), Exemplar("1:1", ("Is it far?",), "No.")]


class InOrder(ExemplarRetriever):
    """It offers the planted examples first."""

    def index(self, contexts, responses):
        pass

    def search(self, contexts, n):
        return [range(n)] * len(contexts)


@pytest.fixture(scope="module")
def data():
    return small_setup(corpus=planted_corpus())[1]


@pytest.mark.parametrize("retriever", [Similar, InOrder, Random])
def test_a_training_example_gets_no_exemplar_that_gives_its_response_away(data, retriever):
    train = data.examples["train"]
    pool = ExemplarPool(train, retriever, 3, 0.25)
    places = {
        (train.past(row)[-1], train.response(row)): int(train.dialogue[row]) for row in range(len(train))
    }
    *shown, last = pool.add_exemplars(data, "train", train).past(0)
    assert last == QUESTION and len(shown) == 6
    assert not {places[pair] for pair in zip(shown[::2], shown[1::2], strict=True)} & {0, NEAR_COPY, REWORDED}
    assert not any("behind the fish market" in text.lower() for text in shown)
    if retriever is not Random:  # outside training, nothing hides them
        found = {one.id for one in ExemplarPool(train, retriever, 15, 0.25).nearest(TASK, [(QUESTION,)])[0]}
        assert {f"{number}:1" for number in (0, NEAR_COPY, REWORDED, SAME_RESPONSE, CLOSE_RESPONSE)} <= found


def test_a_contexts_exemplars_do_not_depend_on_the_others_and_random_ones_follow_the_seed(data):
    train = data.examples["train"]
    contexts = [train.past(row) for row in range(0, len(train), 7)]
    for retriever in (Similar, Random):
        pool = ExemplarPool(train, retriever, 2, 0.25)
        together = pool.nearest(TASK, contexts)
        assert together == [pool.nearest(TASK, [context])[0] for context in contexts]
        assert ([found[0].context[0] for found in together] == [one[-1] for one in contexts]) == (
            retriever is Similar
        )
    assert together != ExemplarPool(train, type("Other", (Random,), {"seed": 1}), 2, 0.25).nearest(
        TASK, contexts
    )
    assert ExemplarPool(train, Similar, 1, 0.25).nearest(TASK, [(QUESTION,)]) == [
        [("0:1", (QUESTION,), RESPONSE)]
    ]


def test_the_approximate_search_finds_most_exact_results_whatever_else_is_in_its_batch():
    random = np.random.default_rng(0)

    def utterance():
        return " ".join(f"w{rank}" for rank in random.zipf(1.3, random.integers(3, 12)))

    contexts = [tuple(utterance() for _ in range(random.integers(1, 4))) for _ in range(2200)]
    known, queries = contexts[:2000], [*contexts[2000:], ("unseen", "unseen")]
    retriever = Similar()
    retriever.index(known, [""] * len(known))
    exact, approximate = retriever.search(queries, 4), retriever.approximate_search(queries, 4)
    recall = np.mean([row in found for rows, found in zip(exact, approximate, strict=True) for row in rows])
    assert 0.9 <= recall < 1  # below 1, so the index was really pruned
    assert approximate[-1] == exact[-1] == [0, 1, 2, 3]  # a context that shares no word still gets results
    assert approximate[::20] == [retriever.approximate_search([query], 4)[0] for query in queries[::20]]
    assert retriever.approximate_search(queries[:2], 500) == retriever.search(queries[:2], 500)


@pytest.mark.parametrize("found", [[[-1]], [[10**6]], [["0"]], []])
def test_a_retrievers_mistake_is_named(data, found):
    broken = type("Broken", (InOrder,), {"search": lambda *_: found})
    with pytest.raises(UserError, match=r"Broken\.search must return"):
        ExemplarPool(data.examples["train"], broken, 2, 0.25).nearest(TASK, [(QUESTION,)])


@pytest.mark.parametrize("kind", ["encoder-decoder", "gpt2", "llama"])
def test_training_and_replying_read_the_same_exemplars_before_the_context(causal_folders, kind):
    _, data = built(causal_folders[kind]) if kind in causal_folders else build(*SMALL, "data.labels=false")
    talks = [
        Dialogue({"en": ("Hello.", "Hi.", "How are you?", "Well.")}),
        Dialogue(
            {"en": ("Hello.", "Anyone?", "Here.")}, roles=("user", "user", "assistant"), grounding="Be brief."
        ),
    ]
    examples = Examples.cut(talks, [TASK], "all")
    rows = np.arange(len(examples))
    split = encode_split(examples, data.tokenizer, data.settings)
    shown = fitting(split, [SHOWN] * len(rows), data.tokenizer)
    assert [len(own) for own in shown] == [2, 2, 2, 0, 2, 2]
    queries = list(map(shown_to, queries_of(examples, rows), shown))
    plain, trained, asked = (
        encode_split(side, data.tokenizer, data.settings).batch(rows).forward
        for side in (examples, with_exemplars(split, shown), examples_of(queries, TASK))
    )
    assert [ids.tolist() for ids in prompts(trained)] == [ids.tolist() for ids in prompts(asked)]
    assert trained.target.rows() == plain.target.rows()
    (text,) = data.tokenizer.decode([prompts(trained)[-1].tolist()])
    places = [text.index(words) for words in ("Be brief", "Is it far", "No", "Tea", "Yes", "Hello", "Anyone")]
    assert places == sorted(places)


def test_exemplars_give_way_whole_to_the_real_context(data):
    examples, counts = data.examples["test"], set()
    settings, rows = replace(data.settings, source_tokens=60, utterance_tokens=30), np.arange(len(examples))
    plain = encode_split(examples, data.tokenizer, settings)
    shown = fitting(plain, [SHOWN] * len(rows), data.tokenizer)
    opened = encode_split(with_exemplars(plain, shown), data.tokenizer, settings)
    assert (opened.end - opened.response).tolist() == (plain.end - plain.response).tolist()
    for exemplars, with_them, without in zip(shown, opened.lost_turns(), plain.lost_turns(), strict=True):
        assert with_them == without and not (without and exemplars) and exemplars == SHOWN[: len(exemplars)]
        counts.add(len(exemplars))
    assert counts == {0, 1, 2}


def test_a_long_dialogue_is_not_copied_for_each_of_its_examples(data):
    examples = Examples.cut([Dialogue({"en": ("Is it far from here?",) * 2000})], [TASK], "all")
    plain = encode_split(examples, data.tokenizer, data.settings)
    opened = with_exemplars(plain, fitting(plain, [SHOWN] * len(examples), data.tokenizer))
    assert sum(map(len, opened.dialogues)) < 10 * 2000 and opened.past(1998) == examples.past(1998)
