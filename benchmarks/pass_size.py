"""Count the target tokens that fit in one forward and backward pass on a simulated 24 GB GPU.

Each model is counted with all logits in memory at once, and with the loss computed in chunks of tokens.
The tensors are fake, so no GPU is needed: `python benchmarks/pass_size.py`.
"""

import runpy
from pathlib import Path

_GIGABYTES = 24
# The lengths of each example. The source is short, so that the targets are what fills the memory.
_SOURCE_TOKENS, _TARGET_TOKENS = 16, 64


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
