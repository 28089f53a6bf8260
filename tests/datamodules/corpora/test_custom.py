import csv
import gzip
import io
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.corpora import custom
from datamodules.corpora.custom import CustomOptions
from datamodules.corpora.faults import MAX_TURNS
from datamodules.corpora.sources import Source
from datamodules.dialogue import Dialogue, ReadRequest
from retort_core.errors import UserError


def as_eou(dialogues):
    return "".join(" __eou__ ".join(turns) + " __eou__\n" for turns in dialogues)


def as_lists(dialogues):
    return "".join(json.dumps(turns, ensure_ascii=False) + "\n" for turns in dialogues)


def chat(*messages):
    return {"messages": [{"role": role, "content": content} for role, content in messages]}


def chats(dialogues):
    return [chat(*(("AB"[turn % 2], text) for turn, text in enumerate(turns))) for turns in dialogues]


def as_table(dialogues, delimiter):
    saved = io.StringIO()
    writer = csv.writer(saved, delimiter=delimiter, lineterminator="\n")
    writer.writerows([["Our chats"], [], ["Dialogue ID", "Speaker", "TEXT "]])
    for number, turns in enumerate(dialogues):
        writer.writerows([number, "AB"[turn % 2], text] for turn, text in enumerate(turns))
    return saved.getvalue()


def shared(turns):
    return {"Conversations": [{"from": ("human", "gpt")[n % 2], "value": own} for n, own in enumerate(turns)]}


def as_cells(cells):
    saved = io.StringIO()
    csv.writer(saved, lineterminator="\n").writerows([["n", "Messages"], *enumerate(cells)])
    return saved.getvalue()


FORMATS = [
    ("chats.txt", as_eou),
    ("chats.jsonl", as_lists),
    ("chats.txt", as_lists),
    ("chats.JSONL", lambda dialogues: as_lists(chats(dialogues))),
    ("chats.json", lambda dialogues: json.dumps(chats(dialogues), indent=2)),
    ("chats.json", json.dumps),
    ("chats.csv", lambda dialogues: as_table(dialogues, ",")),
    ("chats.csv", lambda dialogues: as_table(dialogues, ";")),
    ("chats.txt", lambda dialogues: as_table(dialogues, "\t")),
    ("chats.json", lambda dialogues: json.dumps([shared(turns) for turns in dialogues])),
    ("chats.csv", lambda dialogues: as_cells(json.dumps(shared(own)["Conversations"]) for own in dialogues)),
    ("chats.csv", lambda dialogues: as_cells(map(repr, dialogues))),
    ("chats.csv", lambda dialogues: as_cells(str(np.array(own, dtype=object)) for own in dialogues)),
    ("chats.csv", lambda dialogues: as_cells(str(np.array(own["messages"])) for own in chats(dialogues))),
]
UTTERANCE = st.text("aZé你😀 ,;\t\"'\\]\u2028\xa0", min_size=1, max_size=10).map(str.strip).filter(bool)


@pytest.fixture
def read_text(write):
    def read(name, text, **settings):
        return custom.read_file(Source(write({name: text}) / name), CustomOptions(**settings))

    return read


def turns_of(dialogues):
    return [list(dialogue.utterances["en"]) for dialogue in dialogues]


@pytest.mark.parametrize(("name", "save"), FORMATS)
@settings(max_examples=8)
@given(
    dialogues=st.lists(st.lists(UTTERANCE, min_size=2, max_size=4), min_size=1, max_size=4),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "  \n\n"]),
    gzipped=st.booleans(),
)
def test_every_format_however_saved_gives_the_dialogues(
    tmp_path_factory, name, save, dialogues, encoding, end, gzipped
):
    content = save(dialogues).replace("\n", end).encode(encoding)
    path = tmp_path_factory.getbasetemp() / f"données (1) {name}{'.gz' * gzipped}"
    path.write_bytes(gzip.compress(content) if gzipped else content)
    read = custom.read_file(Source(path), CustomOptions(language="FR", respond_as="any"))
    assert [replace(each, roles=None) for each in read] == [
        Dialogue({"fr": tuple(each)}) for each in dialogues
    ]


def test_messages_merge_and_system_messages_are_never_responses(read_text):
    record = chat(
        ("system", "Be brief."),
        ("user", "Hi."),
        ("User ", "Anyone?"),
        ("agent", "Yes."),
        ("system", "Transferred."),
        ("tool", "{}"),
        ("Agent", "Still here."),
    )
    (everyone,) = read_text("a.jsonl", json.dumps(record))
    (agent,) = read_text("a.jsonl", json.dumps(record), respond_as="AGENT")
    assert turns_of([agent]) == [["Hi. Anyone?", "Yes.", "Transferred.", "{}", "Still here."]]
    assert (everyone.response_turns, agent.response_turns) == ((1, 4), (1, 4))
    assert agent.grounding == "Be brief." and agent.roles == ("user", "agent", "system", "tool", "agent")


def test_rows_are_grouped_by_id_and_ordered_by_turn(read_text):
    text = "call,n,who,said\n7,10,agent,last\n8,1,a,x\n7,2,client,first\n8,2,agent,y\n7,9,client,more\n"
    columns = {"dialogue_column": "call", "turn_column": "n", "speaker_column": "who", "text_column": "said"}
    dialogues = read_text("a.csv", text, respond_as="agent", **columns)
    assert turns_of(dialogues) == [["first more", "last"], ["x", "y"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "Q,A\na __eou__ b,c\nd,e\nlonely,\n"),
        ("a.txt", "Q\tA\na __eou__ b\tc\nd\te\n\tlonely\n"),
        ("a.jsonl", '\n{"q": ["a", "b"], "a": "c"}\n{"q": "d", "a": "e"}\n{"q": "lonely", "a": null}'),
    ],
)
def test_a_pair_teaches_only_its_response(read_text, warned, name, text):
    longer, shorter = read_text(name, text, context_column="q", response_column="a")
    assert longer == Dialogue({"en": ("a", "b", "c")}, response_turns=(2,))
    assert shorter == Dialogue({"en": ("d", "e")})
    (warning,) = warned()
    assert "line 4: pairs with no context or no response" in warning


def test_other_json_shapes(read_text):
    shared = {"conversations": [{"from": "human", "value": "How many?"}, {"from": "gpt", "value": 42}]}
    keys = {"messages_key": "conversations", "speaker_column": "from", "text_column": "value"}
    assert turns_of(read_text("a.json", json.dumps(shared, indent=1), **keys)) == [["How many?", "42"]]
    rows = [{"dialogue_id": 1, "text": "a"}, {"Dialogue ID": "1", "Text": "b"}]
    assert turns_of(read_text("a.jsonl", as_lists(rows))) == [["a", "b"]]


@pytest.mark.parametrize(
    ("name", "text", "warning"),
    [
        ("a.txt", "My chats\na __eou__ b\n", "line 1: left out"),
        ("a.txt", "\na __eou__ __eou__ b\n", "line 2: empty utterances"),
        ("a.csv", "dialogue_id,text\n1,a\n1,\n1,b\n", "line 3: messages with no text"),
        ("a.jsonl", json.dumps(chat(("u", "a"), ("x", None), ("v", "b"))), "line 1: messages with no text"),
        (
            "a.jsonl",
            json.dumps(chat(("u", [{"text": "a"}, {"image": "x"}]), ("v", "b"))),
            "line 1: parts that are not text",
        ),
    ],
)
def test_whatever_is_left_out_is_reported(read_text, warned, name, text, warning):
    assert turns_of(read_text(name, text)) == [["a", "b"]]
    (logged,) = warned()
    assert f"{name}, {warning}" in logged


def test_text_that_starts_with_a_bracket_is_not_json(read_text):
    assert turns_of(read_text("a.txt", "[laughs] Hi __eou__ Hello")) == [["[laughs] Hi", "Hello"]]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.jsonl", '["a", "b"]\n\n["a", "b"', {}, "line 3: not valid JSON"),
        ("a.json", '[\n["a", "b"],\n["a", true]\n]', {}, "line 3: expected text, not True"),
        ("a.json", '[\n["a", "b"],\n', {}, "not valid JSON"),
        ("a.jsonl", "[" * 100_000, {}, "line 1: this JSON is nested too deeply"),
        ("a.jsonl", '{"dialog": ["a", "b"]}', {}, r"line 1: .*dialog: .*data.messages_key"),
        ("a.jsonl", '[{"role": "user"}]', {}, "line 1: this message has no text.*role: 'user'"),
        ("a.jsonl", '["a", "b"]', {"respond_as": "agent"}, "line 1: data.respond_as is set"),
        ("a.txt", "a __eou__ b", {"respond_as": "agent"}, "names no speaker"),
        ("a.csv", as_table([["a", "b"]], ","), {"respond_as": "bb"}, r"are a, b\. Did you mean b\?"),
        ("a.csv", "dialogue_id,text\n1,a\n", {"speaker_column": "who"}, "no who .data.speaker_column"),
        ("a.csv", "id,utterance\n1,a\n", {}, r"utterance: 'a'.*data\.text_column"),
        ("a.csv", "dialogue_id,text\n1,a\n,b\n", {}, "line 3: the dialogue_id cell is empty"),
        ("a.csv", "dialogue_id,turn,text\n1,NaN,a\n", {}, "line 2: the turn cell must be a number"),
        ("a.csv", "dialogue_id,turn,text\n1,1,a\n1,2,b\n1,1,c\n", {}, "line 4: dialogue 1 already has"),
        ("a.csv", "dialogue_id,text\n", {}, "holds no dialogues"),
        ("a.txt", "", {}, "holds no dialogues"),
        ("a.txt", "Hello, you.\nHi.\n", {}, "has no __eou__"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_faults_name_the_file_and_cause(read_text, name, text, options, message):
    with pytest.raises(UserError, match=f"(?s){name}.*{message}"):
        read_text(name, text, **options)


@pytest.mark.parametrize(("name", "save"), [FORMATS[0], FORMATS[1], FORMATS[6]])
def test_the_limit_on_turns(read_text, name, save):
    assert len(read_text(name, save([["a"] * MAX_TURNS]))[0]) == MAX_TURNS
    with pytest.raises(UserError, match=r"line \d: 1,001 turns in one dialogue; the limit is 1,000"):
        read_text(name, save([["a"] * (MAX_TURNS + 1)]))


def read_root(root, language="en"):
    return custom.read(ReadRequest(root, (language,)), CustomOptions())


def test_a_folder_of_splits_is_used_as_it_is(write, warned):
    files = {"Train.txt": "a __eou__ b", "chats_dev.jsonl": '["a", "b"]', "test.csv": "context,response\nc,d"}
    corpus = read_root(write(files | {"README.txt": "About", "._test.csv": b"\0", "latest.csv": ""}))
    assert [turns_of(split) for split in corpus.splits.values()] == [[["a", "b"]], [["a", "b"]], [["c", "d"]]]
    assert not corpus.notes
    (warning,) = warned()
    assert warning.startswith("Retort reads one file for each") and "latest.csv" in warning


def test_one_file_is_split_whether_named_zipped_or_alone_in_a_folder(write, zipped):
    text = as_eou([f"q{index}", f"a{index}"] for index in range(10))
    root = write({"chats.dat": text, "chats.zip": zipped({"chats.txt": text}), "folder/chats.txt": text})
    named, archived, alone = (read_root(root / name) for name in ("chats.dat", "chats.zip", "folder"))
    assert named == archived == alone
    assert [len(split) for split in named.splits.values()] == [7, 2, 1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.txt", "train.csv"], "Both .* could be the file to read"),
        (["may.txt", "june.txt"], "none has train, valid or test in its name"),
        (["chats.xlsx"], r"holds no file that ends in \.txt"),
    ],
)
def test_unclear_folders_are_refused(write, names, message):
    with pytest.raises(UserError, match=message):
        read_root(write(dict.fromkeys(names, "a __eou__ b")))


def test_bad_settings_name_their_key(tmp_path):
    with pytest.raises(UserError, match=r"needs data\.root"):
        read_root(None)
    with pytest.raises(UserError, match=r"asks for fr.*data\.language"):
        read_root(tmp_path, "fr")
    for key, value in [("language", "fr-CA"), ("respond_as", " "), ("text_column", "dialogue_id")]:
        with pytest.raises(UserError, match=f"data.{key} must be"):
            CustomOptions(**{key: value})
