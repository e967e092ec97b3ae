"""Builds transformers' own model, with parameters that hold no memory."""

import copy
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from fsdpqlora.system.process import hidden_module

MAX_REAL_VALUES = 2**28


class _LargeTensorsOnMeta(TorchFunctionMode):
    """A parameter briefly has real memory, and the system may refuse the 30 GB of DeepSeek's experts even untouched."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.empty:
            on_meta = torch.empty(*args, **(kwargs or {}) | {"device": "meta"})
            if on_meta.numel() > MAX_REAL_VALUES:
                return on_meta
        return function(*args, **kwargs or {})


def has_delta_nets(hf_config: Any) -> bool:
    return hasattr(hf_config.get_text_config(), "linear_num_value_heads")


def init_on_meta(
    hf_config: Any, dtype: torch.dtype, attention: str | None, trust_remote_code: bool, with_vision: bool = False
) -> Any:
    """Returns the model with frozen meta parameters. Buffers, such as rotary frequencies, keep their real values."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(torch.empty_like(parameter, device="meta"))

    is_vision_language = type(hf_config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    causal = (type(hf_config) in AutoModelForCausalLM._model_mapping and not with_vision) or not is_vision_language
    # transformers 5.17 would call fla's kernels on a CPU too. We call them ourselves, once they have been checked.
    without_fla = hidden_module("fla") if type(hf_config).__module__.startswith("transformers.") else nullcontext()
    with without_fla, _LargeTensorsOnMeta(), register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = (AutoModelForCausalLM if causal else AutoModelForImageTextToText).from_config(
            copy.deepcopy(hf_config),
            dtype=dtype,
            attn_implementation=attention,
            experts_implementation="eager",
            trust_remote_code=trust_remote_code,
        )
    return model.requires_grad_(False)


def report_the_cpu(model: Any) -> None:
    """Makes a model whose tower stays on the meta device say that it is on the CPU. It goes by its first weight."""
    name, first = next(model.named_parameters())
    if first.is_meta:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty(0), requires_grad=False))
