"""A run's input files, such as a file of references or a user's code, and the hashes of their content."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from retort.config.paths import path_settings
from retort.config.sources import source_files
from retort.config.targets import CODE_GROUPS, imported, schema_of, sections, target_name
from retort.config.typed import own_keys
from retort.config.values import Values, is_under
from retort.run.fingerprint import read_settings
from retort.run.folder import RunFolder
from retort_core.files import content_hash, file_hash, text_hash
from retort_core.plugins import is_built_in

_MODEL_CONFIG_SUFFIXES = (".json", ".jinja", ".model", ".txt")  # a model's config, tokenizer and template


def named_files(values: Values, reads: Sequence[str]) -> dict[str, Path]:
    """Return the input files of some settings: each path among their values, and any user's source files.

    `reads` lists the settings, as dotted keys or groups. A path need not exist. The corpus and the
    pretrained model are excluded, because their stages hash them separately.
    """
    files: dict[str, Path] = {}
    for section in sections(values):
        if is_under(section, reads) and not is_built_in(target_name(values, section)):
            files |= source_files(imported(values, section))
    for key, value in read_settings(values, reads).items():
        for number, item in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(item, str) and key != "model.pretrained" and _is_path(values, key, item):
                label = f"{key}[{number}]" if isinstance(value, list) else key
                # If the path is a run, only its checkpoint is hashed, because its logs may change.
                as_run = RunFolder(Path(item))
                files[label] = as_run.best_checkpoint if as_run.record.is_file() else as_run.path
    return files


def _is_path(values: Values, key: str, text: str) -> bool:
    """Return whether `text`, the value of the setting `key`, names a file or a folder."""
    section, _, name = key.rpartition(".")
    # Options are the settings that a configured class defines, such as a reranker's `top_k`.
    is_option = is_under(key, CODE_GROUPS) and name not in own_keys(section)
    if is_option and os.path.isfile(text):  # noqa: PTH113, as Path.is_file raises on a very long name
        return True
    if not os.path.isabs(text):  # noqa: PTH117
        return False
    # A folder or a missing file counts only if the setting has a path type. `schema_of` imports the types.
    parents = [parent for parent in sections(values) if is_option and is_under(key, [parent])]
    return key in path_settings(values, {parent: schema_of(values, parent) for parent in parents})


def pretrained_hashes(pretrained: str | None, revision: str | None) -> dict[str, str | None]:
    """Hash the model that training starts from: a run, a folder or a Hub model. This downloads nothing."""
    if pretrained is None:
        return {}
    if (run := RunFolder(Path(pretrained))).record.is_file():
        return {"model.pretrained": content_hash(run.best_checkpoint)}
    if (folder := model_folder(pretrained, revision)) is None:
        return {"model.pretrained": None}
    # For a Hub model only the weights are hashed, because the cache may not hold all of its other files.
    if folder != Path(pretrained):
        return {"model.pretrained": _weights_hash(folder)}
    config = sorted(path for path in folder.glob("[!.]*") if path.suffix in _MODEL_CONFIG_SUFFIXES)
    return {"model.pretrained": _weights_hash(folder), "model.pretrained.config": _joint_hash(config)}


def model_folder(name: str, revision: str | None) -> Path | None:
    """Return the folder of a local or a downloaded model, or None if this machine has neither."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import try_to_load_from_cache  # a slow import that most commands avoid

    with suppress(ValueError):  # raised if the name is not a Hub id
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            return Path(config).parent
    return None


def _weights_hash(folder: Path) -> str | None:
    return _joint_hash(sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")))


def _joint_hash(files: list[Path]) -> str | None:
    return text_hash("".join(map(file_hash, files))) if files else None
