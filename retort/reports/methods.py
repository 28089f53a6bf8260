"""Which runs are repeats of one method, and a short name for each method."""

import filecmp
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from evaluation.scores.baselines import BASELINES
from retort.config.values import is_under
from retort.run.fingerprints import read_settings
from retort.run.results import Results
from retort_core.errors import UserError

# The training data's hash stands in for its path.
_SAME_METHOD = ("seed", "model.file", "data.root", "data.references", "metrics")
_TRAINING_DATA = "training_data"
_CONTENT = ".hash"  # ends the key of a file's content, since one path may hold another file by the next run
# These change what a score means, so a label shows them even where the model's name tells rows apart.
_ALWAYS_SHOWN = ("data.dedupe", "data.tasks", "data.limit")
_KEYS_IN_LABEL = 3
# These say how the training text is fed to a model, and leave the text itself alone.
_FEEDING = tuple(
    f"data.{key}"
    for key in (
        *("batch_size", "batch_tokens", "device_tokens", "labels", "test_labels", "label_dropout"),
        *("source_tokens", "future_tokens", "utterance_tokens"),
    )
)


@dataclass(eq=False)
class Method:
    """One row of a table: a system of one or more runs that differ in nothing but their seed."""

    system: str
    settings: dict[str, Any]
    runs: list[Results] = field(default_factory=list)
    label: str = ""

    @property
    def is_trained(self) -> bool:
        return self.system not in BASELINES

    @property
    def family(self) -> str:
        """The label without the settings."""
        if not self.is_trained:
            return self.system
        return self.named(str(self.settings.get("model.name", "model")))

    @property
    def seeds(self) -> list[Hashable]:
        """Each run's, if the system is trained."""
        return [run.seed for run in self.runs if self.is_trained]

    def shares_checkpoints(self, other: "Method") -> bool:
        """Whether the two reply from the same models, as kNN and its base do."""
        return (
            self.is_trained
            and set(self.seeds) == set(other.seeds)
            and all(any(_is_same_model(run, own, "model") for own in other.runs) for run in self.runs)
        )

    def named(self, model: str) -> str:
        return " + ".join([model, *(part for part in self.system.split("+") if part != "model")])

    def stands_for(self, run: Results, system: str = "model") -> bool:
        """Whether this is the row of that system of the run."""
        return self.system == system and self.settings == method_settings(run, system)


def find_methods(runs: Sequence[Results], task: str, swept_key: str | None = None) -> list[Method]:
    """The trained methods in the order of their runs, then the baselines."""
    trained: list[Method] = []
    for run in runs:
        for system in run.systems:
            if system not in BASELINES:
                _add_trained(trained, run, system)
    baselines = [method for system in BASELINES for method in _baselines(runs, system, task)]
    _label(trained, (swept_key, *_ALWAYS_SHOWN) if swept_key else _ALWAYS_SHOWN)
    _label(baselines, ())
    return trained + baselines


def named_system(runs: Sequence[Results], name: str) -> tuple[Results, str]:
    """Any seed's run, and its system, for a name such as `gpt` or `gpt + mbr`."""
    names = {
        (run, system): Method(system, run.settings).family
        for run in runs
        for system in run.systems
        if system not in BASELINES
    }
    named = [key for key, own in names.items() if _squeezed(own) == _squeezed(name)]
    if not named:
        known = ", ".join(dict.fromkeys(names.values()))
        raise UserError(f"--baseline {name} is not a run folder, nor one of these runs' models: {known}.")
    if any(method_settings(*own) != method_settings(*named[0]) for own in named):
        raise UserError(f"The runs of {name} differ in more than their seed. Give --baseline one's folder.")
    return named[0]


def _squeezed(name: str) -> str:
    return name.replace(" ", "").casefold()


def rename(methods: Sequence[Method], names: Mapping[str, str]) -> None:
    """A key is a row's label, or a run folder, whose name then stands for the model in each of its rows."""
    labels = {method: method.label for method in methods}
    for old, new in names.items():
        folder = Path(old).expanduser().resolve()
        of_folder = [
            own
            for own in methods
            if own.is_trained and any(run.folder.path.resolve() == folder for run in own.runs)
        ]
        if not of_folder and old not in labels.values():
            raise UserError(
                f"--name {old}={new} fits no run and no row. "
                f"The rows are: {'; '.join(dict.fromkeys(labels.values()))}."
            )
        for method in methods:
            if labels[method] == old:
                method.label = new
            elif method in of_folder and labels[method] not in names:
                method.label = method.named(new)


def differing_keys(methods: Sequence[Method]) -> list[str]:
    """The keys that have more than one value among the methods that have them."""
    values: dict[str, set[str]] = {}
    for method in methods:
        for key, value in method.settings.items():
            values.setdefault(key, set()).add(setting_text(value))
    return [key for key, seen in values.items() if len(seen) > 1]


def setting_text(value: Any) -> str:
    """A value as it is typed on the command line."""
    if isinstance(value, list):
        return f"[{','.join(map(setting_text, value))}]"
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


def method_settings(results: Results, system: str) -> dict[str, Any]:
    """Those that the system's test read, or any stage before it."""
    run = results.run
    before = sorted({"prepare", *run.rests_on(f"test {system}")} & run.stages.keys())
    # The exemplars that fit read count by their hash, since an eval may set others. Older runs list none.
    unread = [("fit", "exemplars"), *[("fit", "exemplars.train")] * (not run.values["exemplars"]["train"])]
    reads = [key for name in before for key in run.stages[name]["reads"] if (name, key) not in unread]
    read = read_settings(run.values, reads)
    settings = {
        key: value
        for key, value in results.settings.items()
        if key in read and not is_under(key, _SAME_METHOD)
    }
    if system in BASELINES:
        settings = {key: value for key, value in settings.items() if _chooses_text(key)}
        is_labelled = results.metrics.get("labelled_baselines", False)
        settings["data.labels"] = BASELINES[system].reads_labels and is_labelled
    else:
        files = [run.record.get("method_files", {}), *(run.stages[name].get("files", {}) for name in before)]
        found = {label: content for each in files for label, content in each.items() if content}
        settings |= {f"{key}{_CONTENT}": found[key][:8] for key in found if not is_under(key, _SAME_METHOD)}
    hashes = run.record.get("data", {}).get("hashes", {})
    # A model has also seen what the runs before it trained on.
    seen = ("train",) if system in BASELINES else ("train", "earlier")
    return settings | {_TRAINING_DATA: "+".join(hashes[name][:8] for name in seen if name in hashes)}


def _chooses_text(key: str) -> bool:
    return key.startswith("data.") and key not in _FEEDING


def _add_trained(methods: list[Method], run: Results, system: str) -> None:
    settings = method_settings(run, system)
    method = next((known for known in methods if (known.system, known.settings) == (system, settings)), None)
    if method is None:
        methods.append(Method(system, settings, [run]))
    elif not any(_is_same_model(other, run, system) for other in method.runs):
        method.runs.append(run)


def _is_same_model(one: Results, other: Results, system: str) -> bool:
    """A checkpoint that is tested again is no new seed, even if rounding changes a reply."""
    if one.seed != other.seed:
        return False
    first, second = one.folder.best_checkpoint, other.folder.best_checkpoint
    has_same_weights = first.is_file() and second.is_file() and filecmp.cmp(first, second)
    return has_same_weights or one.predictions(system) == other.predictions(system)


def _baselines(runs: Sequence[Results], system: str, task: str) -> list[Method]:
    """The first run's row, and another wherever other training data or labels change the replies."""
    methods: dict[object, Method] = {}
    for run in runs:
        if system in run.systems:
            replies = tuple(row.prediction for row in run.predictions(system) if row.task == task)
            method = Method(system, method_settings(run, system), [run])
            kind = replies if BASELINES[system].follows_training_data else method.settings["data.labels"]
            methods.setdefault(kind, method)
    return list(methods.values())


def _label(methods: Sequence[Method], always_shown: Sequence[str]) -> None:
    shown = [key for key in dict.fromkeys(always_shown) if key in differing_keys(methods)]
    for method in methods:
        family = [other for other in methods if other.family == method.family]
        keys = [key for key in _telling_keys(family, shown) if key in method.settings]
        method.label = " ".join([method.family, *(_label_part(key, method, family) for key in keys)])


def _label_part(key: str, method: Method, family: Sequence[Method]) -> str:
    """Name the training data by its path, where that tells as much as its hash does."""
    if key == _TRAINING_DATA:
        roots = {other: setting_text(other.runs[0].settings.get("data.root")) for other in family}
        if len(set(roots.values())) == len({(roots[other], other.settings[key]) for other in family}):
            return f"data.root={roots[method]}"
    return f"{key}={setting_text(method.settings[key])}"


def _telling_keys(family: Sequence[Method], shown: list[str]) -> list[str]:
    """The keys in which a family's members differ or, of many, enough to tell them apart."""

    def variety(keys: Sequence[str]) -> int:
        return len({tuple(repr(method.settings.get(key, ...)) for key in keys) for method in family})

    every_key = dict.fromkeys(key for method in family for key in method.settings)
    differing = [key for key in every_key if key not in shown and variety([key]) > 1]
    hashes = [key for key in differing if key == _TRAINING_DATA or key.endswith(_CONTENT)]
    differing.sort(key=lambda key: (key in hashes, not key.endswith(".name"), key not in _ALWAYS_SHOWN))
    keys = list(shown)
    # Other training data matter more than any setting, so they are named unless a setting accounts for them.
    causes = [key for key in every_key if _chooses_text(key) or key.startswith("model.pretrained")]
    if variety([*causes, _TRAINING_DATA]) > variety(causes):
        keys.append(_TRAINING_DATA)
    for key in differing:
        is_few = len(differing) <= _KEYS_IN_LABEL and key not in hashes
        if is_few or variety([*keys, key]) > variety(keys):
            keys.append(key)
    return keys
