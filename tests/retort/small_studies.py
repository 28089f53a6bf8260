"""Small real studies, whose jobs run in this process or through the command line."""

import csv
import json
from contextlib import suppress
from unittest.mock import patch

import yaml

from retort.commands.study import study
from retort.studies.execution import jobs_of
from retort_core.errors import UserError
from tests.retort.made_up_runs import command_output
from tests.retort.real_runs import SMALL, run_here

SETTINGS = dict(word.split("=") for word in SMALL)


def study_file(folder, **content):
    content["settings"] = SETTINGS | content.get("settings", {})
    (folder / "study.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    return folder / "study.yaml"


def study_here(file, out, *words):
    """What `--json` prints, and the names of the runs that got a job."""
    started = []

    def run_locally(groups, _):
        for job in (job for group in groups for job in jobs_of(group)):
            started.append(job.values["name"])
            with suppress(UserError):  # which ends only a worker
                run_here(job)
        return True

    with (
        patch("retort.studies.runner.run_locally", run_locally),
        patch("retort.pipeline.stages.report.write_run_report", lambda folder, _: folder.report.touch()),
        patch("retort.launch.execution.print_summary"),
    ):
        return json.loads(command_output(study, file, "--out", out, "--json", *words)), started


def results(out):
    with (out / "results.csv").open(newline="") as stream:
        return {
            (line["task"], line["subset"], line["system"], line["metric"]): line
            for line in csv.DictReader(stream)
        }
