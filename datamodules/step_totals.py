"""The totals of an optimiser step, which make its loss independent of how it is divided into batches."""

from typing import NamedTuple

import numpy as np

from datamodules.batch import Batch
from datamodules.tokens.encoding import EncodedSplit


class StepTotals(NamedTuple):
    """The numbers of target tokens and of examples in an optimiser step, over all devices."""

    examples: int
    response_tokens: int
    rejected_tokens: int
    backward_tokens: int

    @classmethod
    def of(cls, split: EncodedSplit, rows: np.ndarray, lengths: np.ndarray) -> "StepTotals":
        """Count the examples `rows`. `lengths` has their token counts, as from `split.lengths`."""
        # Column 1 counts the tokens of the responses and of any rejected replies. Column 3 counts the target
        # tokens of the backward direction.
        totals = lengths.sum(axis=0).tolist()
        rejected = int(split.rejected.lengths(rows).sum()) if split.views.rejected else 0
        return cls(len(rows), totals[1] - rejected, rejected, totals[3] if split.views.backward else 0)

    def weigh(self, batch: Batch) -> None:
        """Weigh each token or pair of the batch by 1 / the step's total, or by 0 in a dummy batch."""
        share = 0 if batch.filler else 1
        batch.forward.token_weight = share / self.response_tokens
        if batch.backward is not None:
            batch.backward.token_weight = share / self.backward_tokens
        if batch.rejected is not None:
            batch.rejected.token_weight = share / self.rejected_tokens
            batch.pair_weight = share / self.examples
