"""What is learnt from a chat, and in which order it was said. The dialogues are model-written."""

import io
import json
import random
import uuid
from datetime import datetime, timedelta

import pyarrow as pa
import pytest
from pyarrow import parquet

from datamodules.contexts import read_contexts
from datamodules.corpora import custom
from datamodules.corpora.custom import CustomOptions
from datamodules.corpora.custom.trees import MAX_SHARED_TURNS
from datamodules.corpora.custom.values import list_in
from datamodules.corpora.faults import MAX_TURNS
from datamodules.dialogue import ReadRequest
from datamodules.examples import Examples
from datamodules.settings import Task
from retort_core.errors import UserError
from tests.datamodules.corpora.containers import TALKS, lines, said, table, turns

TALK = TALKS[0]


def learnt(dialogues):
    """Each example's past, followed by its response."""
    examples = Examples.cut(dialogues, [Task("en", "en")], "all")
    return [[*examples.past(row), examples.response(row)] for row in range(len(examples))]


def chat(talk=TALK, sides=("user", "assistant"), **columns):
    return [
        {"role": sides[at % 2], "content": text} | {name: values[at] for name, values in columns.items()}
        for at, text in enumerate(talk)
    ]


@pytest.mark.parametrize(
    "sides", [("user", "assistant"), ("human", "GPT"), ("Ann", "bot"), ("user", "model"), ("human", "ai")]
)
def test_only_the_assistant_responds_wherever_its_turns_stand(read, sides):
    text = lines([{"messages": chat(sides=sides)}, {"messages": chat(sides=sides[::-1])}])
    assert learnt(read("a.jsonl", text)) == [TALK[:2], TALK, TALK[:3]]
    assert len(learnt(read("a.jsonl", text, respond_as="Any"))) == 6


@pytest.mark.parametrize("mask", [{"weight": [1, 0, None, 1]}, {"loss_mask": [False, False, False, True]}])
def test_a_masked_message_is_only_context(read_records, mask):
    assert learnt(read_records([{"messages": chat(**mask)}])) == [TALK]
    assert learnt(read_records([{"messages": chat(), **mask}])) == [TALK]
    assert learnt(read_records(chat(dialogue_id="dddd", **mask))) == [TALK]


def transcript(talk):
    return "".join(f"\n\n{('Human', 'Assistant')[at % 2]}: {text}" for at, text in enumerate(talk))


@pytest.mark.parametrize(
    "record",
    [
        lambda talk: {"conversations": chat(talk[:3]), "chosen": chat(talk)[3]},
        lambda talk: {"prompt": chat(talk[:3]), "chosen": chat(talk)[3:]},
        lambda talk: {"prompt": chat(talk[:3]), "chosen": talk[3]},
        lambda talk: {"prompt": talk[0], "chosen": chat(talk), "messages": chat(talk)},
        lambda talk: {"prompt": talk[0], "chosen": chat(talk)},
        lambda talk: {"chosen": chat(talk)},
        lambda talk: {"chosen": transcript(talk)},
        lambda talk: {"prompt": transcript([*talk[:3], ""]), "chosen": f" {talk[3]}"},
    ],
)
def test_a_preference_teaches_the_last_turn_of_chosen(read_records, record):
    (dialogue,) = read_records([record(TALK) | {"rejected": record([*TALK[:3], "No."])["chosen"]}])
    assert learnt([dialogue]) == [TALK] and dialogue.roles == ("user", "assistant") * 2


def test_a_preference_with_nothing_chosen_teaches_nothing(read_records):
    records = [{"messages": chat(TALK[:3]), "chosen": text, "rejected": "No."} for text in ("", TALK[3])]
    assert learnt(read_records(records)) == [TALK]


def test_labels_leave_out_wrong_pairs_unless_they_may_be_classes(read_records):
    def pairs(*labels):
        return [{"prompt": "Well?", "completion": str(label), "label": label} for label in labels]

    assert turns(read_records(pairs(True, False))) == [["Well?", "True"]]
    assert len(read_records(pairs("joy", "fear"))) == 2
    with pytest.raises(UserError, match=r"has both the values 0 and '?2.*data.label_column=none"):
        read_records(pairs(0, 1, 2))
    assert len(read_records(pairs(0, 1, 2), label_column="label")) == 2


def test_a_chat_labelled_false_is_left_out_but_a_number_may_be_its_class(read_records):
    def chats(*labels):
        return [{"messages": chat(talk), "label": label} for talk, label in zip(TALKS, labels, strict=True)]

    assert turns(read_records(chats(True, False))) == [TALK]
    assert turns(read_records(chats(1, 0), label_column="label")) == [TALK]
    assert turns(read_records(chats(1, 0))) == TALKS
    assert turns(read_records(chats(True, False), label_column="none")) == TALKS


@pytest.mark.parametrize("result", [{"hour": 9}, [{"hour": 9}]])
def test_a_tools_result_may_be_data(read, result):
    messages = said(("user", "Time?"), ("tool", result), ("assistant", "Nine."))
    assert learnt(read("a.jsonl", lines([messages]))) == [["Time?", json.dumps(result), "Nine."]]


def test_an_exports_senders_and_its_messages_with_no_text(read, warned):
    sent = said(("Ann", "Tea?"), ("Ann", "Or milk?"), ("Bo", "Tea."), keys=("sender_name", "content"))
    export = {"messages": [{"sender_name": "Bo", "photos": [{"uri": "cup.jpg"}]}, *sent]}
    assert learnt(read("a.json", json.dumps(export))) == [["Tea? Or milk?", "Tea."]]
    assert "messages with no text were left out" in warned()[0]
    assert learnt(read("a.json", json.dumps(export | {"loss_mask": [1, 1, 1, 0]}))) == []
    rows = [message | {"dialogue_id": 1} for message in export["messages"][::-1]]
    assert learnt(read("a.jsonl", lines(rows))) == [["Tea.", "Or milk? Tea?"]]
    assert turns(read("a.json", json.dumps([{"sender": "Bo", "text": "a __eou__ b"}]))) == [["a", "b"]]


def test_a_speaker_may_be_an_object_and_parts_may_have_another_name(read_records):
    messages = [{"author": {"role": each["role"]}, "parts": [{"text": each["content"]}]} for each in chat()]
    dialogues = read_records([{"messages": messages}], speaker_column="author", text_column="parts")
    assert learnt(dialogues) == [TALK[:2], TALK]


@pytest.mark.parametrize("name", ["assistant", "agent"])
def test_a_tool_call_stays_between_its_messages_text_and_its_result(read_records, name):
    calls = [None, [{"name": "clock"}], None, None]
    spoken = said(("user", "Time?"), (name, "I will look."), ("tool", "nine"), (name, "Nine."))
    messages = [message | {"tool_calls": call} for message, call in zip(spoken, calls, strict=True)]
    whole = ["Time?", "I will look.", '[{"name": "clock"}]', "nine", "Nine."]
    assert learnt(read_records([{"messages": messages}])) == [whole[:2], whole]
    assert learnt(read_records([message | {"dialogue_id": 1} for message in messages])) == [whole[:2], whole]


def test_tool_use_among_a_messages_parts(read_records):
    def text(words):
        return {"type": "text", "text": words}

    messages = said(
        ("user", [text("Time?")]),
        ("assistant", [text("I will look."), {"type": "tool_use", "name": "clock"}]),
        ("user", [{"type": "tool_result", "content": "nine"}]),
        ("assistant", [text("Nine.")]),
    )
    (dialogue,) = read_records([{"messages": messages}])
    assert dialogue.roles == ("user", "assistant", "assistant", "tool", "assistant")
    assert dialogue.response_turns == (1, 4) and dialogue.utterances["en"][3] == "nine"


def test_spans_are_joined_as_they_are(read_records):
    def spans(*texts):
        return [{"type": ("plain", "bold")[at % 2], "text": text} for at, text in enumerate(texts)]

    messages = chat([spans("Has it come?"), spans("Only a ", "card", ", no more.")], "AB")
    expected = [["Has it come?", "Only a card, no more."]]
    assert turns(read_records([{"messages": messages}])) == expected
    assert turns(read_records([message | {"dialogue_id": 1} for message in messages])) == expected


def test_messages_may_be_a_struct_of_lists(read_records):
    columns = {"role": ["user", "assistant"] * 2, "content": TALK}
    assert (
        read_records([{"messages": columns}])
        == read_records([columns])
        == read_records([{"messages": chat()}])
    )


def test_grounding_is_no_turn_and_is_not_what_the_first_turn_answers(read_records):
    whole = [{"About": ["I keep bees.", "I row."], "messages": TALK}]
    rows = [
        {"dialogue_id": 1, "text": text, "about": "I keep bees. I row." * (text == TALK[0])} for text in TALK
    ]
    for records in (whole, rows):
        (dialogue,) = read_records(records, grounding_key="about")
        assert dialogue.grounding == "I keep bees. I row." and dialogue.utterances["en"] == tuple(TALK)
        assert dialogue.response_turns == (1, 2, 3)
    with pytest.raises(UserError, match=r"data\.grounding_key is profile"):
        read_records(whole, grounding_key="profile")


def test_a_document_follows_the_system_prompt(read_records):
    record = {"system": "Be kind.", "page": "Porto is wet.", "messages": chat()}
    assert read_records([record], grounding_key="page")[0].grounding == "Be kind.\n\nPorto is wet."


def script(talk, names=("#Person1#", "Dr. Lee")):
    return [f"{names[at % 2]}: {text}" for at, text in enumerate(talk)]


def test_names_before_a_colon_are_speakers(read_records, read):
    scripts = [script(talk) for talk in TALKS]
    texts = [{"text": "\n".join(turns)} for turns in scripts]
    assert turns(read_records(texts, separator="newline")) == TALKS
    assert (
        turns(
            read_records([text | {"dialogue_id": at} for at, text in enumerate(texts)], separator="newline")
        )
        == TALKS
    )
    assert turns(read_records([{"context": turns[:3], "response": turns[3]} for turns in scripts])) == TALKS
    assert turns(read("a.txt", "\n".join(map(" __eou__ ".join, scripts)))) == TALKS
    strangers = [{"messages": scripts[0]}, {"messages": script(TALK[:2], ("Cy", "Di"))}]
    assert turns(read_records(strangers)) == [TALK, TALK[:2]]
    assert learnt(read_records([{"messages": script(TALK, ("User", "Bot"))}])) == [TALK[:2], TALK]
    assert turns(read_records([{"messages": scripts[0]}], speaker_column="none")) == scripts[:1]


def test_a_line_with_no_name_goes_on_with_its_turn(read):
    texts = ["\n".join(script(talk)) for talk in (*TALKS, ["One,\nand two.", "Three."])]
    dialogues = read("a.jsonl", lines({"text": text} for text in texts), separator="newline")
    assert turns(dialogues) == [*TALKS, ["One, and two.", "Three."]]


@pytest.mark.parametrize(
    "talk",
    [
        ["Note: it rains.", "So it does."],
        ["At 10:30?", "At 11:00."],
        ["Re: tea", "Re: more tea"],
        ["First: eat.", "Second: nap.", "Third: go.", "Last: stop."],
    ],
)
def test_other_colons_stay_text(read, talk):
    assert turns(read("a.jsonl", lines([talk]))) == [talk]


def test_the_first_word_of_an_instruction_is_no_name(write):
    asked = ["Translate: tea", "Spell: tea", "Translate: milk", "Spell: milk"]
    contexts = read_contexts(write({"a.txt": "\n".join(asked)}) / "a.txt")
    assert [context.turns for context in contexts] == [[text] for text in asked]


START = datetime(2024, 3, 12, 23, 58)
TIMES = {
    "timestamp": lambda time: time.isoformat() + "+02:00",
    "timestamp_ms": lambda time: int((time - datetime(1970, 1, 1)).total_seconds() * 1000),
    "Date": lambda time: time.strftime("%d/%m/%Y %H:%M"),
    "created_at": lambda time: time.strftime("%b %d, %Y %I:%M %p"),
}


def timed(column="timestamp", with_ids=True, spell=None, start=START):
    """Each talk passes midnight, and the second is two days after the first."""
    return [
        ({"dialogue_id": day} if with_ids else {})
        | {
            "speaker": "AB"[at % 2],
            column: (spell or TIMES[column])(start + timedelta(2 * day, 60 * at)),
            "text": text,
        }
        for day, talk in enumerate(TALKS)
        for at, text in enumerate(talk)
    ]


@pytest.mark.parametrize("column", TIMES)
def test_times_order_the_messages_and_pauses_divide_them(read_records, column):
    assert turns(read_records(timed(column)[::-1])) == TALKS[::-1]
    assert turns(read_records([{"messages": timed(column, False)[3::-1]}])) == [TALK]
    log = random.Random(0).sample(timed(column, False), 8)
    assert turns(read_records(log, pause="30m")) == TALKS
    with pytest.raises(UserError, match=r"data\.pause=6h"):
        read_records(log)


@pytest.mark.parametrize("digits", ["%Y%m%d%H%M", "%Y%m%d%H%M%S"])
def test_a_date_in_digits_alone_is_no_unix_time(read, digits):
    rows = timed(with_ids=False, spell=lambda time: time.strftime(digits))
    assert turns(read("a.csv", table(rows[::-1]), pause="30m")) == TALKS


def test_a_date_and_a_time_may_have_a_column_each(read):
    rows = [
        {"dialogue_id": 1, "date": "3/3/24", "time": f"9:0{at}", "text": text} for at, text in enumerate(TALK)
    ]
    assert turns(read("a.csv", table(rows[::-1]))) == [TALK]


def test_another_column_or_none_may_order_them(read):
    rows = timed("sent", spell=str)[::-1]
    assert turns(read("a.csv", table(rows), time_column="sent")) == TALKS[::-1]
    assert turns(read("a.csv", table(timed()[::-1]), time_column="none"))[1] == TALK[::-1]
    with pytest.raises(UserError, match=r"data\.pause is set, but no message"):
        read("a.csv", table(rows), pause="1h")


@pytest.mark.parametrize("step", [1, -1])
def test_equal_times_keep_the_files_direction(read, step):
    rows = timed(spell=lambda time: str(time.date()))
    rows[4:] = [row | {"timestamp": "2024-03-20"} for row in rows[4:]]
    assert turns(read("a.csv", table(rows[::step]))) == TALKS[::step]


def test_a_date_is_ambiguous_only_if_nothing_settles_it_and_the_order_depends_on_it(read):
    def dated(*dates, **settings):
        rows = [{"dialogue_id": at // 2, "date": date, "text": "abcd"[at]} for at, date in enumerate(dates)]
        return turns(read("a.csv", table(rows), **settings))[0]

    assert dated("03/04/2024", "03/05/2024") == ["a", "b"]
    assert dated("03/04/2024", "04/03/2024", "13/04/2024", "14/04/2024") == ["b", "a"]
    assert dated("03/04/2024", "04/03/2024", "04/13/2024", "04/14/2024") == ["a", "b"]
    assert dated("03/04/2024", "04/03/2024", day_first=True) == ["b", "a"]
    assert dated("2024/03/04", "2024/04/03", day_first=True) == dated("23:59", "23:59:30") == ["a", "b"]
    for dates, message in [
        (("03/04/2024", "04/03/2024"), "line 2: the date '03/04/2024' is ambiguous.*data.day_first"),
        (("13/04/2024", "04/14/2024"), "line 2 has the day first, and line 3"),
        (("23:59", "00:01"), "line 2: .*no full date"),
        (("2024-03-04", "soon"), "line 3: 'soon' is not a time.*data.time_column=none"),
    ]:
        with pytest.raises(UserError, match=message):
            dated(*dates)


def tree_rows(parents, column="parent_id"):
    return [{"id": at, column: parent, "text": f"m{at}"} for at, parent in enumerate(parents)]


def path_to(at, parents):
    return [*(path_to(parents[at], parents) if parents[at] is not None else []), f"m{at}"]


@pytest.mark.parametrize("column", ["parent_id", "reply-to"])
def test_each_message_of_a_tree_is_one_example_after_its_ancestors(read_records, column):
    draw = random.Random(1)
    parents = [None, None, *(draw.randrange(at) for at in range(2, 40))]
    rows = draw.sample(tree_rows(parents, column), 40)
    assert sorted(learnt(read_records(rows))) == sorted(path_to(at, parents) for at in range(2, 40))


@pytest.mark.parametrize("save", [lines, json.dumps])
def test_json_may_leave_a_roots_parent_out(read, save):
    rows = [
        {key: value for key, value in row.items() if value is not None}
        for row in tree_rows([None, 0, None, 2])
    ]
    assert turns(read("a.json", save(rows))) == [["m0", "m1"], ["m2", "m3"]]
    with pytest.raises(UserError, match="line 1: found no dialogue"):
        read("a.jsonl", lines(rows[::2]))


def test_a_parents_id_may_say_its_kind_as_reddits_do(read_records):
    rows = tree_rows(["t3_post", "t1_0", "t1_1", "t1_0"])
    assert learnt(read_records(rows)) == [["m0", "m1"], ["m0", "m1", "m2"], ["m0", "m3"]]


def test_a_trees_roles_grounding_and_deleted_messages(read, warned):
    spoken = [
        ("system", "Be kind."),
        ("user", "a"),
        ("assistant", "b"),
        ("user", "c"),
        ("assistant", "d"),
        ("assistant", ""),
        ("user", "e"),
        ("assistant", "f"),
    ]
    rows = [
        row | {"role": role, "text": text}
        for row, (role, text) in zip(tree_rows([None, 0, 1, 2, 3, 1, 5, 6]), spoken, strict=True)
    ]
    expected = [["Be kind.", "a", "b"], ["Be kind.", "a", "b", "c", "d"], ["Be kind.", "a", "e", "f"]]
    assert (
        learnt(read("a.jsonl", lines(rows)))
        == learnt(read("a.jsonl", lines([{"messages": rows}])))
        == expected
    )
    assert "line 6: messages with no text" in warned()[0]


def test_a_tree_stays_in_one_split(write):
    draw, rows = random.Random(2), []
    for tree in range(20):
        for at in range(6):
            words = " ".join(f"w{draw.randrange(10**6)}" for _ in range(20 if at else 0))
            rows.append(
                {"id": f"{tree}.{at}x", "reply_to": f"{tree}.0x" if at else None, "text": f"{tree} {words}"}
            )
    corpus = custom.read(ReadRequest(write({"a.jsonl": lines(rows)}), ("en",)), CustomOptions())
    roots = [{talk[0] for talk in turns(split)} for split in corpus.splits.values()]
    assert list(map(len, roots)) == [16, 2, 2] and sum(map(len, corpus.splits.values())) == 100


def test_a_deep_trees_dialogues_hold_a_bounded_number_of_turns_for_each_message(read):
    depth = MAX_TURNS + 200
    parents = [None, *range(depth - 1), *range(0, depth, 4)]
    dialogues = read("a.jsonl", lines(tree_rows(parents)))
    assert max(map(len, dialogues)) <= MAX_TURNS
    assert sum(map(len, dialogues)) <= len(parents) + MAX_SHARED_TURNS * len(dialogues)
    ends = sorted(example[-2:] for example in learnt(dialogues))
    assert ends == sorted([f"m{parent}", f"m{at}"] for at, parent in enumerate(parents) if at)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (tree_rows([None, 0, 3, 2]), "line 3: .*forms a cycle"),
        (tree_rows([None, 0]) * 2, "line 3: an earlier message has the id 0"),
        (tree_rows([None, "Ann"]), "line 2: no message has the id.*data.id_column"),
        ([row | {"dialogue_id": 1} for row in tree_rows([None] * 5 + [0])], "data.parent_column=none"),
    ],
)
def test_messages_that_make_no_tree_are_refused(read, rows, message):
    with pytest.raises(UserError, match=message):
        read("a.jsonl", lines(rows))


def test_a_slip_in_quoting_is_refused_with_the_setting_that_gets_past_it(read):
    swallowed, spilt = (
        'dialogue_id,text\n1,"It is\n1,six foot"\n1,Tall.\n',
        "dialogue_id,text,\n1,a,\n1,No, sir\n",
    )
    for text, line in ((swallowed, 2), (spilt, 3)):
        with pytest.raises(UserError, match=f"line {line}: .*data.quotes=true"):
            read("a.csv", text)
    assert turns(read("a.csv", swallowed, quotes=False)) == [['"It is', 'six foot"', "Tall."]]
    assert turns(read("a.csv", spilt, quotes=True)) == [["a", "No"]]


def test_long_turns_and_cells_that_only_look_like_lists(read_records):
    talk = ['["' + '\\"' * 63_000, "word " * 300_000 + "end"]
    assert turns(read_records([{"context": talk[0], "response": talk[1]}])) == [talk]


def test_a_list_as_pandas_prints_a_parquet_files_cell():
    cell = "[{'text': array(['a', \"b'\"], dtype=object), 'n': None}\n"
    cell += " {'text': array([], dtype=object), 'n': 1e-05}]"
    assert list_in(cell) == [{"text": ["a", "b'"], "n": None}, {"text": [], "n": 1e-05}]


def saved(columns, **options):
    parquet.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "ids",
    [
        pa.array([uuid.UUID(int=at // 4).bytes for at in range(8)], pa.uuid()),
        pa.array([at // 4 + 0.5 for at in range(8)]),
        pa.array([str(at // 4) for at in range(8)]).dictionary_encode(),
    ],
)
@pytest.mark.parametrize(
    "options",
    [{"row_group_size": 3}, {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}],
)
def test_parquets_own_types(read, ids, options):
    columns = {
        "dialogue_id": ids,
        "text": [text for talk in TALKS for text in talk[::-1]],
        "created_at": pa.array(
            [17 * 10**17 - at * 10**9 + 1 for at in range(8)], pa.timestamp("ns", "Asia/Tokyo")
        ),
        "expires": pa.array([[2**53]] * 8, pa.list_(pa.timestamp("ms"))),
        "day": pa.array(range(8), pa.date32()),
        "tags": pa.array([[("mood", "calm")]] * 8, pa.map_(pa.string(), pa.string())),
    }
    assert turns(read("a.parquet", saved(columns, **options))) == TALKS


@pytest.mark.parametrize("shape", ["a long text", "a long list", "many rows"])
def test_a_parquet_bomb_is_refused(read, shape):
    count, length = (3_000_000, 1) if shape == "many rows" else (6_700, 1_000_000)
    texts = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), ["a" * length])
    columns = (
        {"messages": pa.ListArray.from_arrays([0, count], texts)}
        if shape == "a long list"
        else {"context": texts, "response": texts}
    )
    with pytest.raises(UserError, match=r"a\.parquet unpacks to more than the limit"):
        read("a.parquet", saved(columns, compression="zstd", store_schema=False))
