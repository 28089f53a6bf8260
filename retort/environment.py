"""What the libraries read from the environment as they load. The user's own values stay."""

import os


def set_library_defaults() -> None:
    # By default torch's idle threads spin for milliseconds, which on a busy CPU starves those with work.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Or a model with only .bin weights is fetched a second time, in a thread that exit waits for.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "true")
