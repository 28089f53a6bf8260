"""Turning a study's rows into runs, each with its complete config and its expected fingerprint.

A row is a named set of settings. A variant of a row is one combination of the values that the key `each`
lists, such as one task. A row may also have a grid of settings, which a search tries on validation data.
A run's parents are the runs of the same seed whose model it starts from, or whose pairs it trains on.
"""

import copy
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

from evaluation.scores.baselines import BASELINES
from retort.config.composition import GroupCache, compose_config
from retort.config.overrides import Overrides
from retort.config.values import Values, set_value
from retort.launch.importing import IMPORT_KEYS, import_config
from retort.pipeline.stages.fit import Fit
from retort.pipeline.stages.measure import conversation_scores
from retort.pipeline.stages.prepare import Corpora
from retort.run.parents import SETTING_OF_ROLE
from retort.studies.conversations import candidate_conversations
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
        # The keys of these dicts start with a row's name and a variant.
        self._searches: dict[tuple[str, str], Search] = {}
        self._test_runs: dict[tuple[str, str], list[StudyRun]] = {}
        self.untested_parents: dict[tuple[str, str, int], StudyRun] = {}  # for seeds that only a search has

    def build(self) -> tuple[list[Search], list[StudyRun]]:
        """Return the searches, and the runs that the study compares, ordered by row, variant and seed."""
        for rows in self.study.generations:
            self._add_searches(rows)
            for row in rows:
                with errors_in_row(row):
                    self._add_test_runs(row)
        keys = [(row.name, variant) for row in self.study.rows for variant in row.variants]
        searches = [self._searches[key] for key in keys if key in self._searches]
        return searches, [run for key in keys for run in self._test_runs[key]]

    def _add_searches(self, rows: Sequence[StudyRow]) -> None:
        """Build a search for each variant of each row with a grid, and rank its candidates so far."""
        searches = {}
        for row in rows:
            points = [dict(zip(row.grid, values, strict=True)) for values in product(*row.grid.values())]
            for variant in row.variants if row.grid else ():
                with errors_in_row(row):
                    candidates = [self._candidate(row, variant, point) for point in points]
                searches[row.name, variant] = Search(row, variant, candidates)
        find_spares([run for search in searches.values() for run in search.runs])
        for search in searches.values():
            search.rank()
        self._searches |= searches

    def _add_test_runs(self, row: StudyRow) -> None:
        tables = set[tuple[str, str]]()
        for variant in row.variants:
            runs = self._imported_runs(row, variant) if row.replies else self._seed_runs(row, variant)
            if repeated := sorted(tables.intersection(runs[0].tables)):
                raise UserError(
                    f"`each` must vary the corpus or the task, but it tests {' '.join(repeated[0])} "
                    "twice. Use a separate row for each of these variants."
                )
            tables.update(runs[0].tables)
            self._test_runs[row.name, variant] = runs

    def _tested_settings(self, row: StudyRow, variant: str) -> tuple[Overrides, bool]:
        """Return the variant's settings with its search's winner, and whether that winner is still unknown.

        Until it is known, the first candidate takes its place.
        """
        if (search := self._searches.get((row.name, variant))) is None:
            return row.variants[variant], False
        winner = search.ranking.winner
        return row.variants[variant] | (winner or search.candidates[0]).settings, winner is None

    def _seed_runs(self, row: StudyRow, variant: str) -> list[StudyRun]:
        overrides, awaits_search = self._tested_settings(row, variant)
        return [
            self._run(
                row, variant, [f"seed={values['seed']}"], overrides, values, awaits_search=awaits_search
            )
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
            runs.append(self._run(row, variant, [f"file={number}"], overrides, values, replies=replies))
        return runs

    def _candidate(self, row: StudyRow, variant: str, settings: Overrides) -> SearchCandidate:
        """Return the candidate with these values of the grid, and its runs on the validation split."""
        overrides, runs = row.variants[variant] | settings, []
        # Only the winner's pairs are used, so a candidate makes none.
        without_pairs = overrides | {"pairs.count": "null"}
        for values in self._validation_configs(without_pairs, self.study.search_seeds, row.ranked_by):
            parts = [*map("=".join, settings.items()), f"seed={values['seed']}"]
            runs.append(self._run(row, variant, parts, overrides, values, is_candidate=True))
        return SearchCandidate(settings, runs)

    def _parent(self, child: StudyRow, role: str, variant: str, seed: int) -> StudyRun:
        """Return the run whose model or pairs (the `role`) the child's run of this variant and seed uses."""
        row = next(row for row in self.study.rows if row.name == child.parents[role])
        if len(row.variants) == 1:
            (variant,) = row.variants
        elif variant not in row.variants:
            raise UserError(f"{role} names {row.name}, whose `each` differs. Give both rows the same `each`.")
        if seed in self.study.seeds:
            return self._test_runs[row.name, variant][self.study.seeds.index(seed)]
        # Only the child's search has this seed, so the parent is run for it too, but is not tested.
        if (key := (row.name, variant, seed)) not in self.untested_parents:
            overrides, awaits_search = self._tested_settings(row, variant)
            (values,) = self._validation_configs(overrides, [seed], kept_metric=None)
            self.untested_parents[key] = self._run(
                row,
                variant,
                [f"seed={seed}"],
                overrides,
                values,
                is_candidate=True,
                awaits_search=awaits_search,
            )
        return self.untested_parents[key]

    def _validation_configs(
        self, overrides: Overrides, seeds: Sequence[int], kept_metric: str | None
    ) -> Iterator[Values]:
        """Yield each seed's config for scoring on the validation split. `kept_metric` ranks such runs."""
        for values in self._configs(overrides | {"data.evaluate_on": "valid"}, seeds):
            values["conversations"] = candidate_conversations(values, kept_metric)
            # Extra metrics may be slow or cost money, so keep only the one that ranks the candidates. If
            # training depends on the metrics, keep them all.
            if "metrics" not in Fit(values).reads(values):
                # A score of conversations may have another name than the metric that computes it.
                kept = conversation_scores(values).get(kept_metric or "", kept_metric)
                values["metrics"] = {
                    name: options for name, options in values["metrics"].items() if name == kept
                }
            yield values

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
        variant: str,
        label_parts: Sequence[str],
        overrides: Overrides,
        values: Values,
        *,
        replies: Path | None = None,
        is_candidate: bool = False,
        awaits_search: bool = False,
    ) -> StudyRun:
        label = "-".join(filter(None, [variant, *label_parts]))
        folder = RunPaths.current(self.out, place_name(row.name, label, is_candidate)).folder
        values |= {"name": f"{row.name} {label}", "run_dir": str(folder.path)}
        values["logger"]["group"] = values["logger"]["group"] or self.study.name
        values["logger"]["job_type"] = values["logger"]["job_type"] or row.name
        parents = {role: self._parent(row, role, variant, values["seed"]) for role in row.parents}
        for role, parent in parents.items():
            set_value(values, SETTING_OF_ROLE[role], str(_output_path(parent, role, values["data"]["tasks"])))
        planned = self.planner.planned(values, {role: parent.planned for role, parent in parents.items()})
        if any(isinstance(parent, RunAwaitingSearch) for parent in parents.values()):
            awaits_search = True
        run = (RunAwaitingSearch if awaits_search else StudyRun)(
            row,
            label,
            self.out,
            overrides,
            values,
            planned,
            self.planner.corpora,
            replies,
            is_candidate,
            parents,
        )
        require_choice("system", run.system, [name for name in planned.systems if name not in BASELINES])
        return run


def _output_path(parent: StudyRun, role: str, tasks: Sequence[str]) -> Path:
    """Return the parent's folder for `model_from`, or for `pairs_from` its file of pairs for the one task."""
    if role == "model_from":
        return parent.folder.path
    (task,) = tasks  # `data.preferences` allows only one task
    require_choice(f"With {role}, data.tasks", task, parent.values["data"]["tasks"])
    return parent.folder.pairs(task)
