"""Count the target tokens in one training pass on a simulated 24 GB GPU: `python benchmarks/pass_size.py`.

Each model is counted with whole logits and with the chunked loss. The tensors are fake, so no GPU is needed.
"""

import runpy
from pathlib import Path

_GIGABYTES = 24
_SOURCE_TOKENS, _TARGET_TOKENS = 16, 64  # per example; with long sources, the sources limit the pass instead


def main() -> None:
    simulation = runpy.run_path(
        str(Path(__file__).parents[1] / "tests/lightning_modules/simulated_passes.py")
    )
    for model in ("mbart", "qwen"):
        with simulation["SimulatedTraining"](simulation[model], _GIGABYTES) as training:
            for loss, chunked in (("whole logits", False), ("chunked loss", True)):
                rows = training.most_rows(_SOURCE_TOKENS, _TARGET_TOKENS, chunked)
                peak = training.peak_bytes(rows, _SOURCE_TOKENS, _TARGET_TOKENS, chunked)
                print(f"{model}, {loss}: {rows * _TARGET_TOKENS:,} target tokens, peak {peak / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
