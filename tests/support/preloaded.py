"""The slow imports, which pytest's processes and the parent of the test ranks each make once."""

import gc
from importlib import import_module

from fsdpqlora.system.process import importing_libraries

with importing_libraries():
    bnb = import_module("fsdpqlora.model.quantization.bnb")
    bnb.bitsandbytes()  # before the oracle's own import would ask the hub
    for name in ("fsdpqlora.engine", "matplotlib.backends.backend_agg", "tests.support.oracle"):
        import_module(name)
gc.freeze()  # or a collection in a forked rank would copy every page
