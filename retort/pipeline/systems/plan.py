"""Building a run's systems. A system is anything that replies to test examples.

The base system is the trained model, a model on a server, or a file of imported replies. It is tested with
each combination of wrappers, such as kNN and a reranker. Any other system, such as a baseline, is tested
without wrappers.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

from evaluation.scores.baselines import BASELINES
from retort.config.targets import Target, imported, input_files, sections
from retort.pipeline.systems.stage_names import StageNames
from retort.run.baselines import Baseline
from retort.run.run import Run
from retort.run.system import System, Wrapper
from retort_core.errors import UserError, errors_prefixed


@dataclass(frozen=True)
class SystemSpec:
    """One part of a system: the base system, a wrapper, or a standalone system such as a baseline."""

    name: str
    make: Callable[[], System]
    wraps: bool = False  # whether the part is a wrapper around another system
    section: str | None = None  # the config section with the part's class and options


def planned_systems(run: Run) -> dict[str, System]:
    """Return the run's systems by name, unloaded, and register them so that `run.system` can load them."""
    base, *parts = _parts(run)
    wrappers = [part for part in reversed(parts) if part.wraps]
    choices = product(*([None, part] for part in wrappers))
    chains = [[base, *filter(None, reversed(choice))] for choice in choices]
    chains += [[part] for part in parts if not part.wraps]
    stage_names = StageNames()
    factories = [partial(_composed, run, chain, stage_names) for chain in chains]
    systems = {system.name: system for system in (make() for make in factories)}
    run.system_factories = dict(zip(systems, factories, strict=True))
    run.partner_factory = _partner
    return systems


def _partner(run: Run) -> System:
    """Return the other speaker of the run's conversations: a served model, or a system of a finished run."""
    import torch

    from retort.pipeline.systems.api import ApiPartner
    from retort.pipeline.systems.finished import checked_system, open_for_replying

    config, settings = run.config, run.config.conversations.partner
    if settings.run is None:
        served = ApiPartner(settings)
        served.run, served.name = run, served.section
        served.check()
        return served
    # The partner keeps its own settings, apart from the batch sizes, which must suit this run's device.
    sizes = {"decode.batch_size": config.decode.batch_size, "data.device_tokens": config.data.device_tokens}
    overrides = {key: json.dumps(size) for key, size in sizes.items()}
    config_dir = Path(config.config_dir) if config.config_dir else None
    with errors_prefixed("conversations.partner: "):
        opened = open_for_replying(Path(settings.run), overrides, config_dir, torch.device(run.device))
        return checked_system(opened, planned_systems(opened), settings.system)


def _parts(run: Run) -> Iterator[SystemSpec]:
    """Yield the parts of the run's systems, starting with the base system.

    Later wrappers wrap earlier ones. kNN comes first, because it needs the model's tokens. A reranker comes
    last, because it makes the final choice.
    Systems that need torch are imported on demand, so that `retort import` runs without torch.
    """
    values, config = run.values, run.config
    if run.has_model:
        from retort.pipeline.systems.model import Model

        yield SystemSpec("model", Model)
    elif run.uses_api:  # no section: most `model` settings are for training, so the class lists its own
        yield SystemSpec("model", Target.named_in(values, "model", System))
    else:
        yield SystemSpec("model", Target.named_in(values, "model", System), section="model")
    if config.knn.enabled:
        if not run.has_model:
            raise UserError("kNN needs a model's hidden states, and this run trains no model. Set knn=none.")
        from retort.pipeline.systems.knn import Knn

        yield SystemSpec("knn", Knn, wraps=True, section="knn")
    if config.exemplars._target_:
        from retort.pipeline.systems.exemplars import Exemplars

        yield SystemSpec("exemplars", Exemplars, wraps=True, section="exemplars")
    for section in sections(values, ["systems"]):
        target = Target.named_in(values, section, System)
        yield SystemSpec(
            section.partition(".")[2], target, issubclass(imported(values, section), Wrapper), section
        )
    if config.rerank._target_:
        from retort.pipeline.systems.reranked import Reranked

        yield SystemSpec(config.rerank.name, Reranked, wraps=True, section="rerank")
    for name in BASELINES:
        yield SystemSpec(name, Baseline)


def _composed(run: Run, chain: Sequence[SystemSpec], stage_names: StageNames) -> System:
    """Build the last part of the chain, wrapped around the earlier parts."""
    *inner, part = chain
    system = part.make()
    system.run, system.name = run, part.name
    if isinstance(system, Wrapper):
        system.inner = _composed(run, inner, stage_names)
        system.name = system.name_for(part.name)
    if part.section:
        system.settings = (*system.settings, part.section)
        system.files = {**system.files, **input_files(run.values, part.section)}
    if part.section and part.section.startswith("systems."):
        stage_names.assign(system)
    return system
