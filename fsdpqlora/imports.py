"""Makes the import of torch and transformers faster."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing_libraries() -> Iterator[None]:
    """They make 400,000 objects that all stay, and the garbage collector would search those again and again."""
    if not gc.isenabled() or gc.get_freeze_count() > 1000:  # a caller manages it. Python 3.12 freezes a few itself
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()  # which leaves them in the oldest generation, unsearched
        gc.enable()
