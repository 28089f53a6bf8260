"""Turning a study's rows into runs, each with its complete config and its expected fingerprint.

A row is a named set of settings. A variant of a row is one combination of the values that the key `each`
lists, such as one task. A row may also have a grid of settings, which a search tries on validation data.
"""

import copy
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from evaluation.scores.baselines import BASELINES
from retort.config.composition import GroupCache, compose_config
from retort.config.overrides import Overrides
from retort.config.values import Values
from retort.launch.importing import IMPORT_KEYS, import_config
from retort.pipeline.stages.fit import Fit
from retort.pipeline.stages.prepare import Corpora
from retort.studies.fingerprints import Planner
from retort.studies.folder import RunPaths, place_name
from retort.studies.runs import RunAwaitingSearch, StudyRun, errors_in_row, find_spares
from retort.studies.search import Search, SearchCandidate
from retort.studies.spec import Study, StudyRow
from retort_core.errors import UserError, require_choice
from retort_core.names import file_name


class RunBuilder:
    """The builder of a study's runs. It reads each config file and input file once, and then caches it."""

    def __init__(self, study: Study, out: Path, config_dir: Path | None, corpora: Corpora) -> None:
        self.study, self.out, self.config_dir = study, out, config_dir
        self.planner = Planner(corpora)
        self.group_cache: GroupCache = {}

    def searches(self) -> list[Search]:
        """Return a search for each variant of each row with a grid, and rank its candidates so far."""
        searches = []
        for row in self.study.rows:
            points = [dict(zip(row.grid, values, strict=True)) for values in product(*row.grid.values())]
            for variant in row.variants if row.grid else ():
                with errors_in_row(row):
                    searches.append(
                        Search(row, variant, [self._candidate(row, variant, point) for point in points])
                    )
        find_spares([run for search in searches for run in search.runs])
        for search in searches:
            search.rank()
        return searches

    def test_runs(self, searches: Sequence[Search]) -> list[StudyRun]:
        """Return the runs that the study compares, ordered by row, then by variant, then by seed."""
        runs, search_of = [], {(search.row.name, search.variant): search for search in searches}
        for row in self.study.rows:
            tables = set[tuple[str, str]]()
            for variant in row.variants:
                with errors_in_row(row):
                    if row.grid:
                        variant_runs = self.runs_of_winner(search_of[row.name, variant])
                    elif row.replies:
                        variant_runs = self._imported_runs(row, variant)
                    else:
                        variant_runs = self._seed_runs(row, variant, row.variants[variant])
                    if repeated := sorted(tables.intersection(variant_runs[0].tables)):
                        raise UserError(
                            f"`each` must vary the corpus or the task, but it tests {' '.join(repeated[0])} "
                            "twice. Use a separate row for each of these variants."
                        )
                tables.update(variant_runs[0].tables)
                runs += variant_runs
        return runs

    def runs_of_winner(self, search: Search) -> list[StudyRun]:
        """Return the winner's run for each of the study's seeds, or placeholders until there is a winner."""
        winner, settings = search.ranking.winner, search.row.variants[search.variant]
        if winner is None:
            placeholder = settings | search.candidates[0].settings
            return self._seed_runs(search.row, search.variant, placeholder, RunAwaitingSearch)
        return self._seed_runs(search.row, search.variant, settings | winner.settings)

    def _seed_runs(
        self, row: StudyRow, variant: str, overrides: Overrides, run_class: type[StudyRun] = StudyRun
    ) -> list[StudyRun]:
        return [
            self._run(row, _label(variant, f"seed={values['seed']}"), overrides, values, run_class=run_class)
            for values in self._configs(overrides, self.study.seeds)
        ]

    def _imported_runs(self, row: StudyRow, variant: str) -> list[StudyRun]:
        """Return a run for each of the row's files of another tool's replies."""
        settings = row.variants[variant]
        overrides = {key: value for key, value in settings.items() if key.partition(".")[0] in IMPORT_KEYS}
        overrides["model.name"] = file_name(row.name)
        runs = []
        for number, replies in enumerate(row.replies, start=1):
            values = import_config(replies, overrides, self.config_dir)
            runs.append(self._run(row, _label(variant, f"file={number}"), overrides, values, replies=replies))
        return runs

    def _candidate(self, row: StudyRow, variant: str, settings: Overrides) -> SearchCandidate:
        """Return the candidate with these values of the grid, and its runs on the validation split."""
        overrides, runs = row.variants[variant] | settings, []
        for values in self._configs(overrides | {"data.evaluate_on": "valid"}, self.study.search_seeds):
            # Extra metrics may be slow or cost money, so keep only the one that ranks the candidates. If
            # training depends on the metrics, keep them all.
            if "metrics" not in Fit(values).reads(values):
                values["metrics"] = {
                    name: options for name, options in values["metrics"].items() if name == row.ranked_by
                }
            label = _label(variant, *map("=".join, settings.items()), f"seed={values['seed']}")
            runs.append(self._run(row, label, overrides, values, is_candidate=True))
        return SearchCandidate(settings, runs)

    def _configs(self, overrides: Overrides, seeds: Sequence[int]) -> Iterator[Values]:
        """Yield the complete config for each seed. Composing is slow, so copy one config where possible."""

        def composed(seed: int) -> Values:
            with_seed = overrides | {"seed": str(seed)}
            return compose_config(with_seed, self.config_dir, group_cache=self.group_cache)

        configs = {seed: composed(seed) for seed in {min(seeds), max(seeds)}}
        lowest = configs[min(seeds)]
        # Another setting may depend on the seed, as in `data.split_seed=${seed}`.
        can_copy = lowest | {"seed": max(seeds)} == configs[max(seeds)]
        for seed in seeds:
            yield copy.deepcopy(lowest) | {"seed": seed} if can_copy else composed(seed)

    def _run(
        self,
        row: StudyRow,
        label: str,
        overrides: Overrides,
        values: Values,
        *,
        replies: Path | None = None,
        is_candidate: bool = False,
        run_class: type[StudyRun] = StudyRun,
    ) -> StudyRun:
        folder = RunPaths.current(self.out, place_name(row.name, label, is_candidate)).folder
        values |= {"name": f"{row.name} {label}", "run_dir": str(folder.path)}
        values["logger"]["group"] = values["logger"]["group"] or self.study.name
        values["logger"]["job_type"] = values["logger"]["job_type"] or row.name
        planned, corpora = self.planner.planned(values), self.planner.corpora
        run = run_class(row, label, self.out, overrides, values, planned, corpora, replies, is_candidate)
        require_choice("system", run.system, [name for name in planned.systems if name not in BASELINES])
        return run


def _label(*parts: str) -> str:
    return "-".join(filter(None, parts))
