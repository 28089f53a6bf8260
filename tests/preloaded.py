"""What the fork server of `tests/processes.py` imports before its first fork."""

from importlib import import_module

from retort.environment import importing_libraries, set_library_defaults

set_library_defaults()
with importing_libraries():
    for name in (
        "retort.cli",
        "retort.launch.execution",
        "tests.processes",
        "matplotlib.backends.backend_svg",
        "torch.distributed.run",
        "transformers.models.mbart.modeling_mbart",
    ):
        import_module(name)
