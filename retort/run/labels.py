"""The labels that a finished run's model has trained on."""

from datamodules.audit.audited import AuditedCorpus
from datamodules.divided import DividedCorpus
from datamodules.labels import TrainingLabels
from datamodules.settings import DataSettings
from retort.run.folder import RunFolder


def training_labels(folder: RunFolder, settings: DataSettings) -> TrainingLabels:
    """Formats 1 and 2 did not record them, and a copy of such a run may come without its corpus."""
    if recorded := folder.read_record().get("labels"):
        return TrainingLabels(**recorded)
    if not settings.labels or not folder.corpus.is_file():
        return TrainingLabels()
    return DividedCorpus(AuditedCorpus.load(folder.corpus), settings).training_labels
