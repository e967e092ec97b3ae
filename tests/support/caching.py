"""Lets a test rank reuse the probe and the planner's trace of a model that it has seen, which are half of a toy run.

Only plain calls of `fsdpqlora.train` do, so a test that patches anything gets them computed anew.
"""

from contextlib import contextmanager
from dataclasses import fields
from unittest.mock import patch

from fsdpqlora.config.flags import AdapterFlags, ModelFlags, recipe_of
from fsdpqlora.planning.planner import Planner
from fsdpqlora.training import setup

_results = {}


@contextmanager
def reusing_probes_and_traces():
    probe_model, trace = setup.probe_model, Planner._trace

    def cached_probe(hf_config, config):
        checkpointing = config.use_gradient_checkpointing is False, config.reentrant_checkpointing
        recipe = recipe_of(config).adds_layers, config.expansion_rate, config.llama_pro_path
        return _cached(("probe", repr(hf_config), checkpointing, recipe), probe_model, hf_config, config)

    def cached_trace(planner, *arguments):
        spec = planner.spec
        flags = [getattr(spec.config, field.name) for group in (ModelFlags, AdapterFlags) for field in fields(group)]
        structure = repr((flags, type(planner.objective), spec.pretrained.hf_config, spec.pretrained.added_ids))
        return _cached(("trace", structure, spec.probe, spec.resumed_adapters, arguments), trace, planner, *arguments)

    with patch.object(setup, "probe_model", cached_probe), patch.object(Planner, "_trace", cached_trace):
        yield


def _cached(key, compute, *arguments):
    if key not in _results:
        _results[key] = compute(*arguments)
    return _results[key]
