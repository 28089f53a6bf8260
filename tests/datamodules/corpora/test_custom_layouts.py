"""Files in the shapes of public corpora. The dialogues are model-written."""

import csv
import gzip
import io
import json
import shlex

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from datamodules.contexts import read_contexts
from datamodules.corpora import custom
from datamodules.corpora.custom import CustomOptions
from datamodules.corpora.sources import Source
from datamodules.dialogue import ReadRequest
from retort_core.errors import UserError

TALKS = [
    ["Has the post come?", "Only a card, from Ines.", "What does she say?", "That it rains in Porto."],
    ["The gate squeaks again.", "Did you oil the hinge?", "Last winter, I think.", "Then it is due."],
]
PAIRS = [talk[:2] for talk in TALKS]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def table(records, delimiter=","):
    saved = io.StringIO()
    writer = csv.DictWriter(saved, list(records[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(records)
    return saved.getvalue()


def columnar(records):
    saved = io.BytesIO()
    parquet.write_table(pa.Table.from_pylist(records), saved)
    return saved.getvalue()


CONTAINERS = {
    "a.jsonl": lines,
    "a.JSON": lambda records: json.dumps(records, indent=1),
    "a.ndjson.gz": lambda records: gzip.compress(lines(records).encode()),
    "a.csv": table,
    "a.tsv": lambda records: table(records, "\t"),
    "a.parquet": columnar,
}


@pytest.fixture
def read(write):
    def read(name, content, **settings):
        return custom.read_file(Source(write({name: content}) / name), CustomOptions(**settings))

    return read


@pytest.fixture(params=CONTAINERS)
def read_records(request, read):
    return lambda records, **settings: read(request.param, CONTAINERS[request.param](records), **settings)


def turns(dialogues):
    return [list(dialogue.utterances["en"]) for dialogue in dialogues]


def said(*messages, keys=("role", "content")):
    return [dict(zip(keys, message, strict=True)) for message in messages]


def test_only_the_assistant_answers_a_system_prompt_and_an_opening(read_records):
    messages = said(("system", "Be kind."), ("user", "Tea?"), ("assistant", "Please."))
    (dialogue,) = read_records([{"messages": messages}])
    assert dialogue.has_persona and dialogue.response_turns == (2,)


def test_sharegpts_tool_calls_and_results_are_context(read_records, caplog):
    caplog.set_level("INFO")
    spoken = [("human", "Time?"), ("function_call", "clock()"), ("Observation", "nine"), ("gpt", "Nine.")]
    record = {"conversations": said(*spoken, keys=("from", "value")), "system": "Be brief.", "tools": "clock"}
    (dialogue,) = read_records([record])
    assert turns([dialogue]) == [["Be brief.", "Time?", "clock()", "nine", "Nine."]]
    assert dialogue.response_turns == (4,) and "were not read: tools." in caplog.text


def test_openais_tool_call_without_text_is_context(read):
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "clock"}]}
    messages = [*said(("user", "Time?")), call, *said(("tool", "nine"), ("assistant", "Nine."))]
    (dialogue,) = read("a.jsonl", lines([{"messages": messages}]))
    assert "clock" in dialogue.utterances["en"][1] and dialogue.response_turns == (3,)


def test_a_role_column_reads_as_the_same_chat_in_json(read, read_records):
    messages = said(
        ("system", "S"), ("user", "a"), ("user", "b"), ("assistant", "c"), ("tool", "d"), ("assistant", "e")
    )
    rows = [{"Dialogue ID": 1, "Role": own["role"], "text": own["content"]} for own in messages]
    assert read_records(rows) == read("chat.jsonl", lines([{"messages": messages}]))
    assert read_records(rows)[0].response_turns == (2, 4)


@pytest.mark.parametrize("key", ["text", "value", "content"])
def test_a_messages_parts_are_its_text(read_records, key):
    records = [
        {"messages": [{"content": [{"type": "Input_Text", key: text}]} for text in talk]} for talk in TALKS
    ]
    assert turns(read_records(records)) == TALKS


def test_alpacas_input_follows_its_instruction(read_records):
    records = [
        {
            "instruction": "Negate.",
            "input": "It works.",
            "output": "It fails.",
            "history": [["Hi.", "Hello."]],
        },
        {"instruction": "Greet me.", "input": "", "output": "Good day.", "history": []},
    ]
    dialogues = read_records(records)
    assert turns(dialogues) == [
        ["Hi.", "Hello.", "Negate.\n\nIt works.", "It fails."],
        ["Greet me.", "Good day."],
    ]
    assert dialogues[0].response_turns == (3,)


def test_numbered_context_columns_count_back_in_time(read_records):
    talk = [f"turn {number}" for number in range(14)]
    older = {f"Context/{number}": text for number, text in enumerate(reversed(talk[:-2]))}
    (dialogue,) = read_records([{"response": talk[-1], "context": talk[-2], **older}])
    assert turns([dialogue]) == [talk] and dialogue.response_turns == (13,)


def test_a_list_is_turns_in_a_dialogues_or_a_contexts_field(read_records):
    assert (
        turns(read_records([{"dialog": talk, "act": [1, 2]} for talk in TALKS], text_column="dialog"))
        == TALKS
    )
    assert turns(read_records([{"dialogue_id": n, "text": talk} for n, talk in enumerate(TALKS)])) == TALKS
    assert turns(read_records([{"context": talk[:-1], "response": talk[-1]} for talk in TALKS])) == TALKS


@pytest.mark.parametrize("text", ["[laughs]", "[1, 2]", "['tis so]", '["a"] is a list', "[__import__('os')]"])
def test_brackets_in_an_utterance_stay_text(read_records, text):
    assert turns(read_records([{"context": text, "response": '["ok"]'}])) == [[text, '["ok"]']]


def task_oriented():
    sides = ("USER", "SYSTEM")
    return [
        {
            "dialogue_id": f"d{n}",
            "turns": [{"speaker": sides[i % 2], "utterance": own} for i, own in enumerate(talk)],
        }
        for n, talk in enumerate(TALKS)
    ]


def test_system_may_be_the_side_that_answers(read_records, warned):
    keys = {"messages_key": "turns", "text_column": "utterance"}
    dialogues = read_records(task_oriented(), respond_as="SYSTEM", **keys)
    assert turns(dialogues) == TALKS and dialogues[0].response_turns == (1, 3) and not warned()
    read_records(task_oriented(), **keys)
    assert "set data.respond_as=system" in warned()[0]


def test_select_reaches_nested_dialogues(read):
    records = [{"about": ["I row.", "I sing."], "log": [talk[:2], talk[2:]]} for talk in TALKS]
    dialogues = read("a.json", json.dumps(records), select="log[]", persona_key="about")
    assert turns(dialogues) == [["I row. I sing.", *talk] for talk in TALKS]
    nested = {"data": {"train": TALKS, "test": PAIRS}}
    assert turns(read("a.json", json.dumps(nested, indent=1), select="data.train")) == TALKS
    by_id = {f"d{n}": {"log": [{"text": text} for text in talk]} for n, talk in enumerate(TALKS)}
    assert turns(read("a.json", json.dumps(by_id), select="*.log")) == TALKS


@pytest.mark.parametrize(
    ("name", "written"), [("tab", "\t"), ("|||", " ||| "), ("</S>", "</s>"), (r"\t", "\t")]
)
@pytest.mark.parametrize("file", ["a.tsv", "a.txt"])
def test_another_separator_divides_lines(read, file, name, written):
    assert turns(read(file, "".join(written.join(talk) + "\n" for talk in TALKS), separator=name)) == TALKS


def test_ubuntus_markers_go_and_its_labels_can_choose_pairs(read_records, warned):
    context = "no sound __eou__ since noon __eou__ __eot__ muted? __eou__ __eot__ "
    records = [
        {"Context": context, "Utterance": "no __eou__ I looked __eou__", "Label": 1.0},
        {"Context": context, "Utterance": "try figs __eou__", "Label": 0.0},
    ]
    keys = {"response_column": "Utterance", "separator": "__eot__"}
    right = ["no sound since noon", "muted?", "no I looked"]
    assert turns(read_records(records, **keys))[0] == right
    (warning,) = warned()
    assert "Label is not read" in warning
    select = shlex.split(warning.partition("set data.select=")[2].rstrip("."))[0]
    assert turns(read_records(records, select=select, **keys)) == [right]


def numbered(persona="1 your persona: i row.\n2 partner's persona: i sing.\n"):
    return "".join(f"{persona}3 {a}\t{b}\t\tx|y\n4 {c}\t{d}\n" for a, b, c, d in TALKS)


def keyed():
    return "".join(
        f"text:{a}\tlabels:{b}|or not\ntext:{c}\tlabels:{d}\tepisode_done:True\n" for a, b, c, d in TALKS
    )


def test_parlais_formats(read):
    dialogues = read("a.txt", numbered(), format="convai2")
    assert turns(dialogues) == [["i row.", *talk] for talk in TALKS] and dialogues[0].response_turns == (
        2,
        3,
        4,
    )
    assert turns(read("a.txt", keyed(), format="ParlAI")) == TALKS
    (opened,) = read(
        "a.txt", "text:your persona: i row.\\n__SILENCE__\tlabels:Hi __PIPE__ ho\n", format="parlai"
    )
    assert turns([opened]) == [["i row.", "Hi | ho"]] and opened.has_persona
    for file_format in ("convai2", "parlai"):
        with pytest.raises(UserError, match=f"line 2: with data.format={file_format}"):
            read("a.txt", "\nHello\n", format=file_format)


def scenes():
    return [{"Line": text, "Scene": 1, "Episode": n} for n, talk in enumerate(TALKS) for text in talk]


def test_several_columns_make_an_id(read_records):
    assert turns(read_records(scenes(), dialogue_column="episode, scene", text_column="Line")) == TALKS


@pytest.mark.parametrize("between", ["2,c\n2,d\n", "dialogue_id,text\n\n"])
def test_an_id_that_returns_is_reported(read, warned, between):
    read("a.csv", f"dialogue_id,text\n1,a\n1,b\n{between}1,e\n1,f\n")
    (warning,) = warned()
    assert "line 6: an earlier dialogue's id returns" in warning


@pytest.mark.parametrize(
    ("encoding", "pair"), [("gbk", ["几点了", "九点"]), ("cp1252", ["Ça va?", "Très bien"])]
)
def test_a_legacy_encoding_needs_its_name(read, encoding, pair):
    content = ("context,response\n" + ",".join(pair) + "\n").encode(encoding)
    with pytest.raises(UserError, match=f"line 2: .*data.encoding={encoding}"):
        read("a.csv", content)
    assert turns(read("a.csv", content, encoding=encoding)) == [pair]


@pytest.mark.parametrize(
    ("name", "text", "marker"),
    [
        ("a.csv", "context,response\na,b\nc,No_comma_ sir\n", "_comma_"),
        ("a.txt", "\n\na __eou__ __eot__ b", "__eot__"),
    ],
)
def test_another_tools_marker_is_reported(read, warned, name, text, marker):
    read(name, text)
    assert f"line 3: the text holds {marker}" in warned()[0]


def with_moods():
    return [
        {
            "conv": f"c{n}",
            "context": "calm",
            "prompt": "A day at home.",
            "speaker_idx": i % 2,
            "utterance": text,
        }
        for n, talk in enumerate(TALKS)
        for i, text in enumerate(talk)
    ]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.json", json.dumps(task_oriented(), indent=1), TALKS),
        (
            "a.json",
            json.dumps([{"persona": ["I row."], "dialogue": [own[:2], own[2:]]} for own in TALKS]),
            TALKS,
        ),
        ("a.json", json.dumps({"train": TALKS, "test": [["a", "b"]]}), TALKS),
        ("a.jsonl", lines({"q": q, "a": a, "topic": "home"} for q, a in PAIRS), PAIRS),
        ("a.csv", table([{"dialog": talk, "act": [1, 2]} for talk in TALKS]), TALKS),
        ("a.csv", table([{"chat": " ||| ".join(talk), "n": 1} for talk in TALKS]), TALKS),
        ("a.csv", table(with_moods()), TALKS),
        ("a.csv", table(scenes()), TALKS),
        ("a.txt", table(scenes(), "\t"), TALKS),
        ("a.tsv", "".join("\t".join(pair) + "\n" for pair in PAIRS), PAIRS),
        ("a.txt", numbered(persona="").replace("3 ", "1 "), TALKS),
        ("a.txt", keyed(), TALKS),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_refusals_hint_reads_the_file(read, warned, name, text, expected):
    with pytest.raises(UserError, match="Try: ") as refusal:
        read(name, text)
    assert not warned()
    words = shlex.split(str(refusal.value).partition("Try: ")[2])
    assert (
        turns(read(name, text, **dict(word.removeprefix("data.").split("=", 1) for word in words)))
        == expected
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [("select", "a[["), ("encoding", "rot13"), ("encoding", "klingon"), ("format", "xml"), ("separator", "")],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(UserError, match=f"data.{key} must be"):
        CustomOptions(**{key: value})


def test_faults_of_select_and_parquet_are_named(read):
    with pytest.raises(UserError, match=r"data.select=tran finds nothing in it. Try: data.select=train"):
        read("a.json", json.dumps({"train": TALKS}), select="tran")
    with pytest.raises(UserError, match=r"line 1: data\.select cannot be applied"):
        read("a.json", json.dumps({"train": 1}), select="length(train)")
    with pytest.raises(UserError, match=r"a\.parquet, row 2: the dialogue_id cell is empty"):
        read("a.parquet", columnar([{"dialogue_id": own, "text": "a"} for own in (1, None)]))
    with pytest.raises(UserError, match="not a whole Parquet file"):
        read("a.parquet", columnar([{"messages": TALKS[0]}])[:-20])


def test_a_list_that_is_cut_short_is_named(read):
    with pytest.raises(UserError, match="line 3: dialog is neither a list nor divided"):
        read("a.csv", table([{"dialog": TALKS[0]}, {"dialog": str(TALKS[1])[:-5]}]), text_column="dialog")


def test_a_corpus_on_one_line_is_read(read):
    assert len(read("a.json", json.dumps(TALKS * 6_000))) == 12_000


@pytest.mark.parametrize(
    "names",
    [
        [
            "data/train-00000-of-00002",
            "data/train-00001-of-00002",
            "data/validation-00000-of-00001",
            "data/test-00000-of-00001",
        ],
        ["train_sft-00000-of-00002-9f3a", "train_sft-00001-of-00002-07bc", "dev", "Test"],
        ["default/train/0000", "default/train/0001", "default/validation/0000", "default/test/0000"],
    ],
)
def test_a_data_sets_folder_is_read_shard_by_shard(write, warned, names):
    files = {f"{name}.parquet": columnar([{"messages": ["Hi", str(n)]}]) for n, name in enumerate(names)}
    root = write(files | {"README.md": "About", "dataset_infos.json": "{}"})
    corpus = custom.read(ReadRequest(root, ("en",)), CustomOptions())
    assert [[own[1] for own in turns(split)] for split in corpus.splits.values()] == [
        ["0", "1"],
        ["2"],
        ["3"],
    ]
    assert not warned()


def test_a_missing_shard_is_refused(write):
    root = write({f"{name}.jsonl": lines(TALKS) for name in ("train-00000-of-00002", "test-00000-of-00001")})
    with pytest.raises(UserError, match=r"train-00000-of-00002\.jsonl is one of 2 parts"):
        custom.read(ReadRequest(root, ("en",)), CustomOptions())


@pytest.mark.parametrize("name", CONTAINERS)
def test_contexts_come_in_the_forms_of_a_corpus(write, name):
    def contexts(records, **settings):
        return read_contexts(write({name: CONTAINERS[name](records)}) / name, CustomOptions(**settings))

    expected = [(talk, None) for talk in TALKS]
    assert contexts([{"context": talk} for talk in TALKS]) == expected
    assert contexts([{"context": talk, "response": "Unread."} for talk in TALKS]) == expected
    assert contexts([{"log": talk} for talk in TALKS], select="log") == expected
    assert contexts([{"instruction": "Hum.", "input": "A jig."}]) == [(["Hum.\n\nA jig."], None)]
    assert contexts([{"messages": said(("system", "Be kind."), ("user", "Hi"))}]) == [(["Hi"], "Be kind.")]


WORDS = st.text("aZé你😀 ,;\t\"'\\|:[", min_size=1, max_size=8).map(lambda text: f"<{text}>")


@pytest.mark.parametrize("name", CONTAINERS)
@settings(max_examples=15)
@given(
    talks=st.lists(st.lists(WORDS, min_size=2, max_size=4), min_size=1, max_size=3), shape=st.integers(0, 2)
)
def test_any_text_survives_each_shape_in_each_container(tmp_path_factory, name, talks, shape):
    records = [
        [{"messages": said(*(("ab"[n % 2], text) for n, text in enumerate(talk)))} for talk in talks],
        [{"context": talk[:-1], "response": talk[-1]} for talk in talks],
        [{"dialogue_id": n, "text": text} for n, talk in enumerate(talks) for text in talk],
    ][shape]
    path, content = tmp_path_factory.getbasetemp() / name, CONTAINERS[name](records)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    assert turns(custom.read_file(Source(path), CustomOptions())) == talks


ANY_JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["", "a", "['a']", "a __eou__ b"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                [
                    "messages",
                    "text",
                    "role",
                    "dialogue_id",
                    "turn",
                    "context",
                    "response",
                    "instruction",
                    "output",
                    "history",
                    "system",
                    "x",
                ]
            ),
            inner,
            max_size=4,
        )
    ),
    max_leaves=12,
)


@settings(max_examples=300)
@given(records=st.lists(ANY_JSON, min_size=1, max_size=2))
def test_any_json_is_read_or_refused_by_name(tmp_path_factory, records):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_text(lines(records))
    try:
        assert all(
            text.strip() for talk in turns(custom.read_file(Source(path), CustomOptions())) for text in talk
        )
    except UserError as error:
        assert "any.jsonl" in str(error)
