"""Loads a trained run for generation."""

from dataclasses import replace
from typing import Any

import torch

from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.device_map import check_memory, dispatch_model
from fsdpqlora.model.adapters.trainable_tokens import mean_init_untrained_rows
from fsdpqlora.model.build import assemble
from fsdpqlora.model.cache.describe import ModelSizes, base_on_meta
from fsdpqlora.model.causal_lm import CausalLM
from fsdpqlora.model.parallel.host_memory import HOST
from fsdpqlora.model.quantization.apply import check_quantizer
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.quantization.linear import QuantizedLinear
from fsdpqlora.model.select_kernels import kernels_for_one_process
from fsdpqlora.weights.lazy import read_full


@torch.no_grad()
def load_for_generation(
    run: TrainedRun, gpus: list[torch.device], attention: str
) -> tuple[Any, CausalLM, torch.device]:
    """Returns transformers' model, our module around the same weights, and the device of the inputs.

    The model is quantized as in the run. `attention` names one of transformers' implementations, which use a KV cache.
    """
    main_device = gpus[0] if gpus else HOST
    check_quantizer(run.spec.config, main_device)
    check_memory(ModelSizes.of(run.spec, base_on_meta(run.spec)).cache, gpus)
    spec = replace(run.spec, probe=replace(run.spec.probe, attention=attention))
    meta_model = replace(run, spec=spec).build_meta_model(run.base_tensors(main_device))
    if not run.is_trained:
        mean_init_untrained_rows(meta_model.model, meta_model.sources, spec.pretrained)
    for weight in meta_model.model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.to(spec.precision.frozen)
    model = assemble(spec, meta_model)
    model.check_init_adapter()
    quantized = (module for module in model.module.modules() if isinstance(module, QuantizedLinear | QuantizedExperts))
    kinds = list({module.kind for module in quantized})
    kernels = kernels_for_one_process(kinds, spec.pretrained.hidden_size, spec.precision.compute, main_device)
    dispatch_model(model, meta_model.model, gpus, kernels, spec.config.seed)
    for name, source in meta_model.token_rows.items():
        model.added_tensors()[name].copy_(read_full(source))
    return meta_model.model.eval(), model.module.eval(), main_device
