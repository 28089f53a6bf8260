"""The time of `retort study --plan` for a large study, from the start of the command to its end."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from speed.measuring import Figures, timed

_METHODS = ("transformer", "adalabel", "hdld", "d2gpo")
_KNN = ("none", "tuned")
_SEEDS = [0, 1, 2, 3, 4]


def time_plan(rates: int) -> Figures:
    """Plan a study of the demo corpus: each method at `rates` learning rates, with and without kNN."""
    rows = {
        f"{method} {rate} {knn}": {"model": method, "optim.lr": f"{rate}e-4", "knn": knn}
        for method, rate, knn in product(_METHODS, range(1, rates + 1), _KNN)
    }
    with TemporaryDirectory() as folder:
        file = Path(folder, "study.yaml")
        file.write_text(yaml.safe_dump({"settings": {"data.tasks": "en-en"}, "seeds": _SEEDS, "rows": rows}))
        arguments = ["study", str(file), "--out", str(Path(folder, "out")), "--plan", "--json"]
        output, seconds = timed(lambda: subprocess.check_output([sys.executable, "-m", "retort", *arguments]))
    plan = json.loads(output)
    return {"seconds": seconds, "rows": len(plan["rows"]), "runs": plan["runs"], "fits": plan["fits"]}
