"""How a command loads the libraries."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def set_library_defaults() -> None:
    """What they read from the environment as they load. The user's own values stay."""
    # By default torch's idle threads spin for milliseconds, which on a busy CPU starves those with work.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Or a model with only .bin weights is fetched a second time, in a thread that exit waits for.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Torch and transformers make a million objects that never die, and scanning them costs seconds."""
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:  # or a later call would only keep garbage for ever
            gc.freeze()
        gc.enable()
