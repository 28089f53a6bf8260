"""How a command imports torch and transformers, and the environment variables that it sets for them."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def set_library_defaults() -> None:
    """Set the environment variables that libraries read on import, unless the user has set them."""
    # By default torch's idle threads spin for milliseconds, which on a busy CPU starves those with work.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Otherwise a model with only .bin weights is downloaded twice, in a thread that delays the exit.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pause garbage collection during imports, and exempt their objects from later collections.

    Torch and transformers create a million permanent objects, and scanning them takes seconds.
    """
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:  # if nothing was imported, freezing would only retain garbage
            gc.freeze()
        gc.enable()
