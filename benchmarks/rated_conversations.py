"""Print one part of the rated conversations of Ji et al. (2022), as records for `retort agreement`.

Usage: `python benchmarks/rated_conversations.py design` or `... held_out`. `chat_quality` was designed on the
first part. The second is a third of each system's conversations, and is only for testing a finished design.
The conversations must be under $RETORT_CORPORA.
"""

import argparse
import gzip
import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from speed.inputs import corpora_folder

Record = dict[str, Any]


def text_digest(record: Record) -> str:
    return hashlib.sha256(json.dumps([turn["content"] for turn in record["messages"]]).encode()).hexdigest()


def parts(file: Path) -> dict[str, list[Record]]:
    """Split the conversations by a hash of their text, so that neither ratings nor file order matter."""
    records = sorted(map(json.loads, gzip.decompress(file.read_bytes()).splitlines()), key=text_digest)
    design, held_out = [], []
    for system in sorted({record["system"] for record in records}):
        of_system = [record for record in records if record["system"] == system]
        held_out += of_system[: len(of_system) // 3]
        design += of_system[len(of_system) // 3 :]
    return {"design": design, "held_out": held_out}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["design", "held_out"])
    part = parser.parse_args().part
    if not (file := corpora_folder() / "rated-conversations" / "ji.jsonl.gz").is_file():
        sys.exit("$RETORT_CORPORA must hold rated-conversations: see CONTRIBUTING.md.")
    for record in parts(file)[part]:
        print(json.dumps({"set": part, **{key: record[key] for key in ("system", "rating", "messages")}}))
