"""Names the ways in which a model can remember a sequence's earlier tokens."""

from typing import Literal, NamedTuple


class CacheMode(NamedTuple):
    # paged: our KV cache, with a whole step in one pass. own: transformers' cache, and a pass for each sequence.
    # none: a sequence is computed again for each token.
    kind: Literal["paged", "own", "none"]
    takes_chunks: bool  # whether several tokens can follow cached ones in one pass
    shares_prefixes: bool = False
