"""How a run's fingerprint refers to its parents in a study.

A run's parents are the runs of other rows, with the same seed, whose model it starts from or whose preference
pairs it trains on. A parent's role is the key that names it in the study's file. The run's fingerprint holds
what each parent's output depends on, under names such as `model_from:optim.lr`. It ignores that output's path
and content, which differ between seeds and between machines.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from retort.run.fingerprint import ROLE_SEPARATOR, TRAINING_DATA, Fingerprint
from retort.run.folder import RunFolder
from retort_core.files import read_json

# The study sets each role's setting to the path of the parent's output.
SETTING_OF_ROLE = {"model_from": "model.pretrained", "pairs_from": "data.preferences"}


def placeholder_paths(roles: Collection[str]) -> dict[str, str]:
    """Return a path that does not exist for each role's setting, to stand in for the real path."""
    return {SETTING_OF_ROLE[role]: str(Path("/", role).absolute()) for role in roles}


def in_role(output: Fingerprint, role: str) -> Fingerprint:
    """Return the fingerprint of a parent's output, with the role as the prefix of every name.

    The role also becomes a setting, so that the parent counts even if its settings all have their defaults.
    """
    prefix = role + ROLE_SEPARATOR
    return Fingerprint(
        reads=[role, *(prefix + key for key in output.reads)],
        settings={role: "true"} | {prefix + key: text for key, text in output.settings.items()},
        files={prefix + label: digest for label, digest in output.files.items()},
        revisions={prefix + stage: revision for stage, revision in output.revisions.items()},
    )


def is_from_parent(name: str) -> bool:
    """Return whether `in_role` gave a fingerprint this name."""
    return name.partition(ROLE_SEPARATOR)[0] in SETTING_OF_ROLE


def with_parents(fingerprint: Fingerprint, folder: RunFolder) -> Fingerprint:
    """Put the parents' inputs in place of their outputs' hashes, if a study gave this folder's run parents.

    The runs of one row then differ only in their seeds, so that tables pool them.
    """
    match read_json(folder.study_stamp) if folder.study_stamp.is_file() else None:
        case {"fingerprint": {"reads": list(reads), "settings": dict(settings), "files": dict(files)}}:
            parents = Fingerprint(
                reads=list(filter(is_from_parent, reads)),
                settings={key: text for key, text in settings.items() if is_from_parent(key)},
                files={label: digest for label, digest in files.items() if is_from_parent(label)},
            )
            hashes = dict(fingerprint.files)
            hashes |= dict.fromkeys(setting for role, setting in SETTING_OF_ROLE.items() if role in settings)
            if "model_from" in settings and (training_data := hashes.get(TRAINING_DATA)):
                # The hash after the plus sign covers what the parent trained on, which may be a seed's pairs.
                hashes[TRAINING_DATA] = training_data.partition("+")[0]
            return Fingerprint.merged([replace(fingerprint, files=hashes), parents])
    return fingerprint
