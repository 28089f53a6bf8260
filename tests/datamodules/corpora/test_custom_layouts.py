"""Files in the shapes of public corpora. The dialogues are model-written."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules.contexts import Context, read_contexts
from datamodules.corpora import custom
from datamodules.corpora.custom import CustomOptions
from datamodules.corpora.sources import Source
from datamodules.dialogue import ReadRequest
from retort_core.errors import UserError
from tests.datamodules.corpora.containers import CONTAINERS, PAIRS, TALKS, columnar, lines, said, table, turns


def test_only_the_assistant_answers_a_system_prompt_and_an_opening(read_records):
    messages = said(("system", "Be kind."), ("user", "Tea?"), ("assistant", "Please."))
    (dialogue,) = read_records([{"messages": messages}])
    assert dialogue.grounding == "Be kind." and dialogue.response_turns == (1,)


def test_sharegpts_tool_calls_and_results_are_context(read_records, caplog):
    caplog.set_level("INFO")
    spoken = [("human", "Time?"), ("function_call", "clock()"), ("Observation", "nine"), ("gpt", "Nine.")]
    record = {"conversations": said(*spoken, keys=("from", "value")), "system": "Be brief.", "tools": "clock"}
    (dialogue,) = read_records([record])
    assert turns([dialogue]) == [["Be brief.", "Time?", "clock()", "nine", "Nine."]]
    assert dialogue.roles == ("user", "assistant", "tool", "assistant")
    assert dialogue.response_turns == (3,) and "were not read: tools." in caplog.text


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
    assert read_records(rows)[0].response_turns == (1, 3)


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
    dialogues = read_records(task_oriented(), **keys)
    assert turns(dialogues) == TALKS and dialogues[0].response_turns == (1, 3) and not warned()
    assert read_records(task_oriented(), respond_as="SYSTEM", **keys) == dialogues
    assert read_records(task_oriented(), respond_as="user", **keys)[0].response_turns == (2,)


def test_select_reaches_nested_dialogues(read):
    records = [{"about": ["I row.", "I sing."], "log": [talk[:2], talk[2:]]} for talk in TALKS]
    dialogues = read("a.json", json.dumps(records), select="log[]", grounding_key="about")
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
    assert turns(read_records(records, **keys)) == [right] and not warned()
    assert len(read_records(records, label_column="none", **keys)) == 2


def numbered(persona="1 your persona: i row.\n2 partner's persona: i sing.\n"):
    return "".join(f"{persona}3 {a}\t{b}\t\tx|y\n4 {c}\t{d}\n" for a, b, c, d in TALKS)


def keyed():
    return "".join(
        f"text:{a}\tlabels:{b}|or not\ntext:{c}\tlabels:{d}\tepisode_done:True\n" for a, b, c, d in TALKS
    )


def test_parlais_formats(read):
    dialogues = read("a.txt", numbered(), format="convai2")
    assert turns(dialogues) == [["i row.", *talk] for talk in TALKS] and dialogues[0].response_turns == (1, 3)
    assert turns(read("a.txt", keyed(), format="ParlAI")) == TALKS
    (opened,) = read(
        "a.txt", "text:your persona: i row.\\n__SILENCE__\tlabels:Hi __PIPE__ ho\n", format="parlai"
    )
    assert turns([opened]) == [["i row.", "Hi | ho"]] and opened.grounded and opened.response_turns is None
    for file_format in ("convai2", "parlai"):
        with pytest.raises(UserError, match=f"line 2: with data.format={file_format}"):
            read("a.txt", "\nHello\n", format=file_format)


def scenes():
    return [{"Line": text, "Scene": 1, "Episode": n} for n, talk in enumerate(TALKS) for text in talk]


def test_several_columns_make_an_id(read_records):
    assert turns(read_records(scenes(), dialogue_column="episode, scene", text_column="Line")) == TALKS


@pytest.mark.parametrize("between", ["2,c\n2,d\n", "dialogue_id,text\n\n"])
def test_an_id_that_returns_with_a_block_of_rows_is_refused(read, between):
    text = f"dialogue_id,text\n1,a\n1,b\n{between}1,e\n1,f\n"
    with pytest.raises(
        UserError, match=r"line 6: an earlier dialogue's id appears again.*data.turn_column=none"
    ):
        read("a.csv", text)
    assert turns(read("a.csv", text, turn_column="none"))[0] == ["a", "b", "e", "f"]


def test_dialogues_that_run_side_by_side_need_no_setting(read):
    assert turns(read("a.csv", "dialogue_id,text\n1,a\n2,c\n1,b\n2,d\n")) == [["a", "b"], ["c", "d"]]


@pytest.mark.parametrize(
    ("encoding", "pair"), [("gbk", ["几点了", "九点"]), ("cp1252", ["Ça va?", "Très bien"])]
)
def test_a_legacy_encoding_needs_its_name(read, encoding, pair):
    content = ("context,response\n" + ",".join(pair) + "\n").encode(encoding)
    with pytest.raises(UserError, match=f"line 2: .*data.encoding=.*{encoding}"):
        read("a.csv", content)
    assert turns(read("a.csv", content, encoding=encoding)) == [pair]


@pytest.mark.parametrize(
    ("name", "text", "marker"),
    [
        ("a.csv", "context,response\n\na,No_comma_ sir\n", "_comma_"),
        ("a.txt", "\n\na __eou__ __eot__ No, sir", "__eot__"),
    ],
)
def test_another_tools_marker_is_refused_cleaned_or_kept(read, name, text, marker):
    with pytest.raises(UserError, match=f"line 3: the text contains the marker {marker}.*data.markers=clean"):
        read(name, text)
    assert turns(read(name, text, markers="clean")) == [["a", "No, sir"]]
    assert marker in turns(read(name, text, markers="keep"))[0][1]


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
    ("name", "text", "sample", "settings"),
    [
        (
            "a.json",
            json.dumps(task_oriented()),
            "turns: [{'speaker': 'USER', 'utterance': 'Has the post",
            "messages_key=turns",
        ),
        ("a.json", json.dumps({"train": TALKS}), "train: [['Has the post", "select=train"),
        (
            "a.jsonl",
            lines({"q": t[:3], "a": t[3]} for t in TALKS),
            "a: 'That it rains",
            "context_column=q response_column=a",
        ),
        (
            "a.csv",
            table([{"chat": " ||| ".join(talk), "n": 1} for talk in TALKS]),
            "chat: 'Has the",
            "text_column=chat separator=|||",
        ),
        ("a.csv", table(with_moods()), "conv: 'c0'", "dialogue_column=conv text_column=utterance"),
        ("a.txt", table(scenes(), "\t"), "'Line\\tScene", "format=table"),
        ("a.tsv", "".join("\t".join(talk) + "\n" for talk in TALKS), "'Has the post", "separator=tab"),
        ("a.txt", keyed(), "'text:Has the post", "format=parlai"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_refusal_shows_the_fields_and_names_the_settings_that_choose_them(
    read, name, text, sample, settings
):
    with pytest.raises(UserError) as refusal:
        read(name, text)
    chosen = dict(word.split("=") for word in settings.split())
    assert sample in str(refusal.value) and all(f"data.{key}" in str(refusal.value) for key in chosen)
    rest = {
        "messages_key=turns": {"text_column": "utterance"},
        "format=table": {"dialogue_column": "Episode", "text_column": "Line"},
    }
    assert turns(read(name, text, **chosen, **rest.get(settings, {}))) == TALKS


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("select", "a[["),
        ("encoding", "rot13"),
        ("encoding", "klingon"),
        ("format", "xml"),
        ("separator", ""),
        ("pause", "6"),
        ("pause", "0h"),
        ("markers", "drop"),
    ],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(UserError, match=f"data.{key} must be"):
        CustomOptions(**{key: value})


def test_faults_of_select_and_parquet_are_named(read):
    with pytest.raises(UserError, match=r"(?s)data.select=tran matches nothing in any record.*train: "):
        read("a.json", json.dumps({"train": TALKS}), select="tran")
    with pytest.raises(UserError, match=r"line 1: data\.select cannot be applied"):
        read("a.json", json.dumps({"train": 1}), select="length(train)")
    with pytest.raises(UserError, match=r"a\.parquet, row 2: the dialogue_id cell is empty"):
        read("a.parquet", columnar([{"dialogue_id": own, "text": "a"} for own in (1, None)]))
    with pytest.raises(UserError, match="is damaged or is not a Parquet file"):
        read("a.parquet", columnar([{"messages": TALKS[0]}])[:-20])


def test_a_list_that_is_cut_short_is_named(read):
    with pytest.raises(UserError, match=r"(?s)line 3: found no dialogue.*dialog: "):
        read("a.csv", table([{"dialog": TALKS[0]}, {"dialog": str(TALKS[1])[:-5]}]), text_column="dialog")


def test_a_corpus_on_one_line_is_read(read):
    assert len(read("a.json", json.dumps([["word " * 100_000, "Yes."]] * 3))) == 3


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

    expected = [Context(talk) for talk in TALKS]
    assert contexts([{"context": talk} for talk in TALKS]) == expected
    assert contexts([{"context": talk, "response": "Unread."} for talk in TALKS]) == expected
    assert contexts([{"log": talk} for talk in TALKS], select="log") == expected
    assert contexts([{"instruction": "Hum.", "input": "A jig."}]) == [Context(["Hum.\n\nA jig."])]
    assert contexts([{"messages": said(("system", "Be kind."), ("user", "Hi"))}]) == [
        Context(["Hi"], "Be kind.", ("user",))
    ]


WORDS = st.text("aZé你😀 ,;\t\"'\\|:[", min_size=1, max_size=8).map(lambda text: f"<{text}>")


@pytest.mark.parametrize("name", CONTAINERS)
@settings(max_examples=8)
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
    | st.sampled_from(["", "a", "['a']", "a __eou__ b", "system", "A: b", "1/2/2024"]),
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
                    "chosen",
                    "label",
                    "weight",
                    "date",
                    "id",
                    "parent_id",
                    "speaker",
                    "type",
                    "tool_calls",
                ]
            ),
            inner,
            max_size=4,
        )
    ),
    max_leaves=12,
)


@settings(max_examples=150)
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
