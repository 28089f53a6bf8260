"""Shapes of public data sets and chat exports that are easy to misread. The dialogues are model-written."""

import gzip
import io
import json
import re
import shlex

import pyarrow as pa
import pytest
from pyarrow import ipc

from datamodules.corpora import custom
from datamodules.corpora.custom import CustomOptions
from datamodules.dialogue import ReadRequest
from datamodules.examples import Examples
from datamodules.settings import Task
from retort.config.overrides import expand_sweep
from retort_core.errors import UserError
from tests.datamodules.corpora.containers import TALKS, columnar, lines, table, turns

TALK = TALKS[0]
ANSWERS = [talk[:length] for talk in TALKS for length in (2, 4)]
CHATGPT = (
    "{messages: mapping.*.{id:id,parent_id:parent,role:message.author.role,content:message.content.parts}}"
)


def learnt(dialogues):
    """Return each example's past, followed by its response."""
    examples = Examples.cut(dialogues, [Task("en", "en")], "all")
    return [[*examples.past(row), examples.response(row)] for row in range(len(examples))]


def read_root(root, for_testing=False, **settings):
    return custom.read(ReadRequest(root, ("en",), for_testing=for_testing), CustomOptions(**settings)).splits


def read_whole(root, **settings):
    return read_root(root, for_testing=True, **settings)["test"]


def offered_selections(read_records, records):
    with pytest.raises(
        UserError, match=r"(line|row) \d: the response field it's said holds a list"
    ) as refusal:
        read_records(records, context_column="asked", response_column="it's said")
    words = re.findall(r": ('data\.select=.*)", str(refusal.value))
    return [shlex.split(word)[0].removeprefix("data.select=") for word in words]


@pytest.mark.parametrize("spelt", [list, json.dumps])
def test_a_list_of_replies_is_refused_with_a_selection_that_reads_it(read_records, spelt):
    records = [{"asked": spelt(talk[::2]), "it's said": spelt(talk[1::2])} for talk in TALKS]
    assert learnt(read_records(records, select=offered_selections(read_records, records)[0])) == ANSWERS


def test_candidates_are_refused_with_a_selection_that_takes_the_last(read_records):
    records = [{"asked": pair[:-1], "it's said": ["Figs are ripe.", pair[-1]]} for pair in ANSWERS]
    assert learnt(read_records(records, select=offered_selections(read_records, records)[1])) == ANSWERS


def test_replies_may_be_text_that_looks_like_a_list(read_records):
    quoting = [{"asked": f"List {n}.", "it's said": f'["a", "{n}"]'} for n in range(2)]
    expected = [list(record.values()) for record in quoting]
    assert turns(read_records(quoting, select=offered_selections(read_records, quoting)[2])) == expected
    among_others = [{"context": asked, "response": said} for asked, said in [expected[0], TALK[:2], TALK[2:]]]
    assert turns(read_records(among_others))[0] == expected[0]


def test_a_list_of_speakers_beside_the_texts(read_records):
    records = [{"lines": TALK, "cast": ["Ann", "Ann", "Bo", "Bo"]}]
    (dialogue,) = read_records(records, messages_key="lines", speaker_column="cast")
    assert turns([dialogue]) == [[" ".join(TALK[:2]), " ".join(TALK[2:])]]
    with pytest.raises(UserError, match="cast lists 2 speakers for 4 messages"):
        read_records([records[0] | {"cast": ["Ann", "Bo"]}], messages_key="lines", speaker_column="cast")


def test_a_list_of_speakers_says_who_responds(read_records):
    records = [{"about": ["I knit."], "lines": talk, "speaker": ["One", "Two"] * 2} for talk in TALKS]
    dialogues = read_records(records, messages_key="lines", grounding_key="about", respond_as="two")
    assert learnt(dialogues) == [["I knit.", *pair] for pair in ANSWERS]


def test_a_list_of_times_beside_the_texts(read_records):
    records = [{"messages": [TALK[at] for at in (0, 2, 1, 3)], "sent": [0, 2, 1, 3]}]
    assert turns(read_records(records, time_column="sent")) == [TALK]


@pytest.mark.parametrize(
    "setting",
    ["speaker_column", "turn_column", "text_column", "context_column", "dialogue_column", "id_column"],
)
def test_a_column_that_the_user_names_is_never_ignored(write, setting):
    root = write({"a.jsonl": lines({"messages": [f"q{n}", f"a{n}"]} for n in range(3))})
    with pytest.raises(UserError, match=rf"data\.{setting} is who, but"):
        read_root(root, **{setting: "who"})


def test_a_named_column_that_the_layout_cannot_use_is_refused(write):
    root = write(
        {"a.csv": table([{"context": f"q{n}", "response": f"a{n}", "who": "Ann"} for n in range(3)])}
    )
    with pytest.raises(UserError, match=r"data\.speaker_column is who, but"):
        read_root(root, speaker_column="who")


def arrow(talks, writer=ipc.new_stream):
    saved, rows = io.BytesIO(), pa.table({"messages": talks})
    with writer(saved, rows.schema) as stream:
        stream.write_table(rows, max_chunksize=1)
    return saved.getvalue()


def test_a_folder_that_datasets_saved(write, warned):
    files = {"dataset_dict.json": '{"splits": ["train", "validation", "test"]}'}
    for split, shards in {
        "train": [TALKS, [TALK[:2]]],
        "validation": [[TALK[1:]]],
        "test": [[TALK[2:]]],
    }.items():
        files |= {
            f"{split}/data-0000{n}-of-0000{len(shards)}.arrow": arrow(one) for n, one in enumerate(shards)
        }
        files |= {f"{split}/state.json": '{"_fingerprint": "f0"}', f"{split}/dataset_info.json": "{}"}
    splits = read_root(write(files | {"train/cache-9c1d.arrow": arrow(TALKS)}))
    assert list(map(turns, splits.values())) == [[*TALKS, TALK[:2]], [TALK[1:]], [TALK[2:]]]
    assert not warned()


@pytest.mark.parametrize("writer", [ipc.new_stream, ipc.new_file])
def test_an_arrow_file_is_read_whole_or_refused(read, writer):
    assert turns(read("a.arrow", arrow(TALKS, writer))) == TALKS
    with pytest.raises(UserError, match=r"a\.arrow is damaged or is not an Arrow file"):
        read("a.arrow", arrow(TALKS, writer)[:-40])


def test_a_glob_chooses_among_a_data_sets_files(write):
    names = [f"{split}_{kind}" for split in ("train", "valid", "test") for kind in ("chat", "raw")]
    root = write({f"set [1]/{name}.parquet": columnar([{"messages": ["Hi", name]}]) for name in names})
    splits = read_root(root / "set [1]" / "*_chat.*")
    assert list(map(turns, splits.values())) == [[["Hi", f"{split}_chat"]] for split in splits]
    with pytest.raises(UserError, match="matches no file"):
        read_root(root / "*.csv")


def test_a_glob_with_a_comma_is_no_sweep(write):
    pattern = str(write({"a,b/1.txt": ""}) / "a,b" / "*.txt")
    assert expand_sweep({"data.root": pattern}) == [({"data.root": pattern}, "")]


def test_files_are_joined_in_natural_order_and_a_dialogue_may_span_them(write):
    rows = [{"dialogue_id": 1, "text": text} for text in TALK]
    files = {"part1.csv": table(rows[:1]), "part2.jsonl": lines(rows[1:3]), "part10.csv": table(rows[3:])}
    assert turns(read_whole(write(files) / "part*")) == [TALK]
    logs = {f"{number}.log": " __eou__ ".join(talk) for number, talk in zip((9, 10), TALKS, strict=True)}
    assert turns(read_whole(write(logs) / "*.log")) == TALKS


def test_a_chat_goes_on_past_midnight_and_channels_stay_apart(write):
    files = {}
    for channel, talk in zip(("house", "yard"), TALKS, strict=True):
        sent = [
            {"user": "AB"[at % 2], "ts": f"{1709251080 + 60 * at}.5", "text": said}
            for at, said in enumerate(talk)
        ]
        files |= {
            f"{channel}/02-29.json": json.dumps(sent[:2]),
            f"{channel}/03-01.json": json.dumps(sent[2:]),
        }
    settings = {"speaker_column": "user", "time_column": "ts", "pause": "1h"}
    assert turns(read_whole(write(files) / "*" / "*.json", **settings)) == TALKS


def test_faults_in_joined_files_name_their_own_file_and_line(write, warned):
    root = write({"1.jsonl": lines(TALKS), "2.jsonl": lines([TALK, ["a", "", "b"]])})
    read_whole(root / "*.jsonl")
    assert warned() == [f"{root / '2.jsonl'}, line 2: messages with no text were left out."]
    with pytest.raises(UserError, match=r"/3\.jsonl, line 1: expected text"):
        read_whole(write({"3.jsonl": '["a", true]'}) / "*.jsonl")


@pytest.mark.parametrize(
    ("other", "content", "message"),
    [
        ("test.jsonl", lines(TALKS), "also matches files with no split in their names"),
        ("a.jsonl.gz", gzip.compress(lines(TALKS).encode()), "Both .* could be the file to read"),
        ("b.txt", "a __eou__ b", "cannot be read together"),
    ],
    ids=["split", "twin", "format"],
)
def test_an_unclear_glob_is_refused(write, other, content, message):
    with pytest.raises(UserError, match=message):
        read_root(write({"a.jsonl": lines(TALKS), other: content}) / "*")


def test_a_node_without_text_passes_its_replies_to_its_parent(read):
    def node(name, parent, role, *parts):
        content = {"parts": parts} if parts else {"content_type": "thoughts"}
        return {
            "id": name,
            "parent": parent,
            "message": role and {"author": {"role": role}, "content": content},
        }

    nodes = [
        node("top", None, None),
        node("q1", "top", "user", TALK[0]),
        node("hidden", "q1", "system", ""),
        node("a1", "hidden", "assistant", TALK[1]),
        node("q2", "a1", "user", TALK[2]),
        node("think", "q2", "assistant"),
        node("recap", "think", "assistant"),
        node("a2", "recap", "assistant", TALK[3]),
        node("retry", "think", "assistant", "Not much."),
    ]
    export = json.dumps([{"mapping": {one["id"]: one for one in nodes}}])
    assert learnt(read("a.json", export, select=CHATGPT)) == [TALK[:2], TALK, [*TALK[:3], "Not much."]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", lines([["a", "b"], ["c", "d"], ["e", "f\0"]])),
        ("a.jsonl", lines([["a", "b"], ["c", "d"], ["e", "f \ud83d"]])),
        ("a.jsonl", lines([["a", "b"], ["c", "d"], {"system": "\ude00", "messages": ["e", "f"]}])),
        ("a.csv", "context,response\na,b\nc\0,d\ne,f\n"),
        ("a.txt", "a __eou__ b\nc __eou__ d\ne __eou__ \0f\n"),
    ],
    ids=["nul", "half an emoji", "grounding", "table", "text"],
)
def test_a_broken_character_is_taken_out_with_a_warning(read, warned, name, text):
    assert turns(read(name, text)) == [["a", "b"], ["c", "d"], ["e", "f"]]
    (warning,) = warned()
    assert f"{name}, line 3: a NUL or an incomplete Unicode character" in warning


@pytest.mark.parametrize("text", ["a __eou__ b\nc __eou__ d\n", "да\tнет\nда\tнет\n"])
def test_utf_16_without_a_mark_is_not_repaired(read, text):
    with pytest.raises(UserError, match="line 1: these bytes are not UTF-8"):
        read("a.txt", text.encode("utf-16-le"))


def timed(*times):
    return table([{"dialogue_id": 1, "date": time, "text": TALK[at]} for at, time in enumerate(times)])


def test_a_time_zone_that_is_only_a_name_never_reorders_turns(read):
    clocks_go_back = timed("2023-10-29 02:55 CEST", "2023-10-29 02:05 CET")
    with pytest.raises(UserError, match=r"line 2: .*time zone CEST and CET.*data\.time_column=none"):
        read("a.csv", clocks_go_back)
    assert turns(read("a.csv", timed("2023-10-28 20:00 CEST", "2023-10-29 08:00 CET"))) == [TALK[:2]]
    assert turns(read("a.csv", timed("2023-10-29 09:00 CET", "2023-10-29 08:00 CET"))) == [TALK[1::-1]]


def test_an_offset_after_gmt_counts_as_it_is_written(read):
    assert turns(read("a.csv", timed("Oct 29 2023 02:55 GMT+0200", "Oct 29 2023 02:05 GMT+0100"))) == [
        TALK[:2]
    ]
