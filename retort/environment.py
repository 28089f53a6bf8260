"""How a command imports torch and transformers, and the environment variables that it sets for them."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def set_library_defaults() -> None:
    """Set the environment variables that libraries read on import, unless the user has set them."""
    # By default torch's idle OpenMP threads busy-wait for milliseconds. On a busy CPU, that takes time away
    # from the threads that have work.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # If a model has only .bin weights, transformers by default also downloads a safetensors conversion, in a
    # background thread that delays the process's exit.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pause garbage collection during imports, and exempt their objects from later collections.

    Torch and transformers create a million permanent objects, and scanning them takes seconds.
    """
    modules_before = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules_before:  # if nothing was imported, freezing would only retain garbage
            gc.freeze()
        gc.enable()
