"""The slow imports, which pytest's processes and the parent of the test ranks each make once."""

import gc
from importlib import import_module

from fsdpqlora.imports import importing_libraries

with importing_libraries():
    import_module("fsdpqlora.model.bnb")._bitsandbytes()  # before the oracle's own import would ask the hub
    for name in ("fsdpqlora.engine", "matplotlib.backends.backend_agg", "tests.oracle"):
        import_module(name)
gc.freeze()  # or a collection in a forked rank would copy every page
