"""The same records in each kind of file. The dialogues are model-written."""

import csv
import gzip
import io
import json

import pyarrow as pa
from pyarrow import parquet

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


def turns(dialogues):
    return [list(dialogue.texts("en")) for dialogue in dialogues]


def said(*messages, keys=("role", "content")):
    return [dict(zip(keys, message, strict=True)) for message in messages]
