"""What the fork server of `tests/processes.py` imports before its first fork."""

import subprocess
from importlib import import_module

from retort.environment import importing_libraries, set_library_defaults
from tests.processes import ForkingPopen

subprocess.Popen = ForkingPopen  # before any library imports the name
set_library_defaults()
with importing_libraries():
    for name in (
        "retort.cli",
        "retort.launch.execution",
        "retort.launch.queue",
        "tests.small_models",
        "sklearn.feature_extraction.text",
        "matplotlib.backends.backend_svg",
        "torch.distributed.launcher.api",
        "transformers.models.mbart.modeling_mbart",
    ):
        import_module(name)
