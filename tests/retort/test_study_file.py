"""Reading a study's file."""

from pathlib import Path

import pytest

from retort.studies.schema import shipped_studies
from retort.studies.spec import Study
from retort_core.errors import UserError

ROWS = "rows: {A: , B: }\n"


def read(folder, text, name="study.yaml", **typed):
    (folder / name).write_text(text)
    return Study.read(str(folder / name), typed)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "rows must be at least one row, not empty."),
        ("- A", "the study must be keys with values, not ['A']."),
        (ROWS + "claim: []", "the study has no key `claim`. Did you mean claims?"),
        ("rows: [A, B]", "rows must be keys with values, not ['A', 'B']."),
        ("rows: {A: hdld}", "the row A must be keys with values, not hdld."),
        ("rows: {' ': }", "a name in rows must be one value, not empty."),
        ("rows: {A: {system: [knn]}}", "system of the row A must be one value, not ['knn']."),
        (
            "rows: {A: {a: {b: [[1]]}}}",
            "a.b of the row A must be one value or a list of values, not [['1']].",
        ),
        ("rows: {A: {each: [a]}}", "each of the row A must be keys with values, not ['a']."),
        (ROWS + "settings: &all {a: *all}", "settings contains itself."),
        (ROWS + "slurm: {a.b: 1, a: {b: 2}}", "slurm gives a.b twice."),
        (
            ROWS + "seeds: [0, -1]",
            "seeds must be a list, such as [0, 1, 2], of whole numbers from 0, not ['0', '-1'].",
        ),
        (ROWS + "baseline:", "baseline must be one value, not empty."),
        (ROWS + "baseline: a b", "baseline must be one of A, B, not a b."),
        (ROWS + "claims: [A beats B]", "claim 1 must be keys with values, not A beats B."),
        (ROWS + "claims: {better: A, in: bleu2}", "claim 1 lacks `than`."),
        (
            ROWS + "claims: {better: A, than: B, in: []}",
            "in of claim 1 must be one or more values, not empty.",
        ),
        (ROWS + "claims: {better: A, then: B}", "claim 1 has no key `then`. Did you mean than?"),
        (ROWS + "claims: {better: A, than: [B, A], in: x}", "claim 1 compares A with itself."),
        (
            ROWS + "claims: [&c {better: A, than: B, in: x}, {<<: *c, subset: [all, nove]}]",
            "subset of claim 2 must be one of all, clean, novel, leaked, not nove. Did you mean novel?",
        ),
        (
            ROWS + "claims: {better: A, than: B, in: x, same_within: inf}",
            "same_within of claim 1 must be a number above 0, in the metric's units, not inf.",
        ),
        (ROWS + "exhibits: {T: }", "the exhibit T lacks `kind`."),
        (
            ROWS + "exhibits: {T: {kind: corpus, samples: 3}}",
            "the exhibit T has no key `samples`. It takes kind, rows, task.",
        ),
        (
            ROWS + "exhibits: {T: {kind: ratings, raters: 1.5}}",
            "raters of the exhibit T must be a whole number from 1, not 1.5.",
        ),
        (
            ROWS + "exhibits: {T: {kind: table, rows: C}}",
            "a row of the exhibit T must be one of A, B, not C.",
        ),
        (
            ROWS + "exhibits: {T: {kind: curve, labels: [x, y, y]}}",
            "the exhibit T needs a different label for each of its 2 rows.",
        ),
    ],
)
def test_a_mistake_gets_one_plain_message_with_its_file_and_key(tmp_path, text, message):
    with pytest.raises(UserError) as caught:
        read(tmp_path, text)
    assert str(caught.value) == f"{tmp_path / 'study.yaml'}: {message}"


def test_a_file_adds_to_the_settings_that_it_extends_and_replaces_other_keys(tmp_path):
    base = "settings: {a: {b: 1, c: 2}}\nseeds: [3, 4]\nclaims: {better: A, than: B, in: x}\n"
    read(tmp_path, ROWS + base, "base.yaml")
    study = read(tmp_path, "extends: base.yaml\nsettings: {a.c: 1:3}\nrows: {C: {d: [x, y], e: }}\nclaims:")
    assert (study.name, study.seeds, study.claims, study.baseline) == ("study", [3, 4], [], "C")
    assert [row.variants for row in study.rows] == [
        {"": {"a.b": "1", "a.c": "1:3", "d": "[x,y]", "e": "null"}}
    ]
    (tmp_path / "base.yaml").write_text("seeds: 3")
    with pytest.raises(UserError, match=r"base\.yaml: seeds must be a list"):
        Study.read(str(tmp_path / "study.yaml"), {})


def test_a_row_replaces_each_and_the_command_line_has_the_last_word(tmp_path):
    text = (
        "each: {a: [1, [2, 3]]}\nrows: {A: , B: {each: }, C: {a: 4, b: 5, replies: r.txt}}\nslurm: {time: 1}"
    )
    study = read(tmp_path, text, b="6", seeds="7,8", **{"slurm.time": "2"})
    assert [row.variants for row in study.rows] == [
        {"a=1": {"a": "1", "b": "6"}, "a=[2,3]": {"a": "[2,3]", "b": "6"}},
        {"": {"b": "6"}},
        {"": {"a": "4", "b": "6"}},
    ]
    assert (study.seeds, study.slurm, study.rows[2].replies) == ([7, 8], {"time": "2"}, [Path("r.txt")])
    with pytest.raises(UserError, match=r"^seeds must be different numbers"):
        read(tmp_path, text, seeds="1,1")


def test_exhibits_have_the_documented_defaults(tmp_path):
    study = read(tmp_path, ROWS + "exhibits: {One: {kind: ratings}, Two: {kind: replies, rows: B}}")
    assert [(one.rows, one.samples, one.subset) for one in study.exhibits.values()] == [
        (["A", "B"], 100, "novel"),
        (["B"], 5, "novel"),
    ]


@pytest.mark.parametrize("name", shipped_studies())
def test_a_shipped_study_has_rows_and_claims(name):
    study = Study.read(name, {})
    assert len(study.rows) > 2 and study.claims
