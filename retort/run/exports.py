"""Opening the result of `retort export --knn` as a run that can reply.

An export is a `transformers` model folder. With `--knn`, its subfolder `knn_chat` holds everything else that
is needed to reply, such as the datastore. That subfolder has the layout of a run folder.
"""

import re
from pathlib import Path

from retort.run.folder import RunFolder
from retort.run.migrations import migrated_run
from retort.run.opening import open_run
from retort.run.run import Run
from retort_core.errors import UserError


class ExportFolder(RunFolder):
    """The subfolder `knn_chat` of an export."""

    @classmethod
    def inside(cls, export: Path) -> "ExportFolder":
        return cls(export / "knn_chat")

    @property
    def record(self) -> Path:
        """The equivalent of run.json. It has another name so that no command mistakes it for a whole run."""
        return self.path / "export.json"

    @property
    def weights(self) -> Path:
        """The exported model's weights, which take the place of a run's best.ckpt."""
        return self.path.parent / "model.safetensors"


def open_run_or_export(source: Path) -> Run:
    """Open a run's folder, an export's folder or an export's Hub id. This imports none of their code."""
    path = source.expanduser()
    if _is_hub_id(source):
        folder = _downloaded_export(source.as_posix())
    elif (folder := ExportFolder.inside(path)).record.is_file():
        folder.refuse_outward_links()
    elif folder.weights.is_file() and not RunFolder(path).record.is_file():
        raise UserError(
            f"{source} is a model without a datastore. Use its run, or the result of `retort export --knn`. "
            "To test the model alone, train with it as model.pretrained and with trainer.max_steps=0."
        )
    else:
        return open_run(source)
    return migrated_run(folder, open_ancestor=lambda _: None)


def _is_hub_id(source: Path) -> bool:
    """Return whether this is a Hub id, OWNER/NAME. If OWNER is a local folder, it counts as a run's path."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", source.as_posix())) and not source.parent.exists()


def _downloaded_export(hub_id: str) -> ExportFolder:
    # Commands that open local runs should not wait for these imports.
    from huggingface_hub import hf_hub_download, snapshot_download

    from retort_core.hub import loading

    with loading(hub_id, "a run folder or a `retort export --knn` named "):
        # Fetch export.json first, so that an ordinary model fails before its weights are downloaded.
        record = Path(hf_hub_download(hub_id, ExportFolder.inside(Path()).record.as_posix()))
        commit = record.parents[1].name
        return ExportFolder.inside(Path(snapshot_download(hub_id, revision=commit)))
