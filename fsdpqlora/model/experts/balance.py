"""Measures how evenly an MoE's routers use their experts, and computes the load-balancing loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.config.sections import ModelConfig
from fsdpqlora.data.batch import MicroBatch
from fsdpqlora.errors import UserError
from fsdpqlora.model.hf.modules import modules_of_layers
from fsdpqlora.model.hf.moe import is_router


def aux_loss_coef(model: Any, adapted: Sequence[str], config: ModelConfig) -> float:
    """Returns the explicit coefficient, or else the model's own if a router trains."""
    own = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    has_loss = own is not None and any(
        "router_logits" in (getattr(each, "_can_record_outputs", None) or ()) for each in model.modules()
    )
    coef = config.router_aux_loss_coef
    if coef and not has_loss:
        raise UserError("--router_aux_loss_coef needs an MoE model that has a balancing loss.", "Leave it out.")
    if coef is None:
        routers = {name: module for name, module in modules_of_layers(model).items() if is_router(model, name)}
        is_unfrozen = any(weight.requires_grad for router in routers.values() for weight in router.parameters())
        trains = is_unfrozen or not routers.keys().isdisjoint(adapted)
        coef = own if has_loss and trains else 0.0
    if coef and config.reentrant_checkpointing:
        raise UserError(
            "With --reentrant_checkpointing, the router's balancing loss would get no gradient.",
            "Leave that flag out, or pass --router_aux_loss_coef 0.",
        )
    return float(coef or 0)


def balancing_loss(router_logits: Sequence[Tensor], top_k: int, batch: MicroBatch[Tensor]) -> Tensor:
    """Returns the sum over documents of `targets * experts * sum(share * probability)`.

    An expert's share is how often it is among a token's top k, and both are means over the document's tokens in all
    layers. That is transformers' loss for a batch of one document, so it does not depend on how a step is split.
    """
    probabilities = chosen = torch.zeros_like(router_logits[0], dtype=torch.float32)
    for logits in router_logits:
        probabilities = probabilities + logits.softmax(-1, dtype=torch.float32)
        chosen = chosen.scatter_add(1, logits.topk(top_k).indices, torch.ones_like(chosen))
    if batch.unshare_indices is not None:
        probabilities = probabilities[batch.unshare_indices]
        chosen = chosen[batch.unshare_indices]
    starts = batch.cu_seqlens[:-1, None]
    ends = batch.cu_seqlens[1:, None]
    tokens, experts = chosen.shape
    positions = torch.arange(tokens, device=chosen.device)
    with torch.autocast(chosen.device.type, enabled=False):
        mean = ((starts <= positions) & (positions < ends)).float() / ((ends - starts) * len(router_logits))
        losses = experts * ((mean @ chosen) * (mean @ probabilities)).sum(1)
    return (losses * batch.seq_targets).sum()


def take_loads(layers: Sequence[Any]) -> Tensor:
    """Returns how many tokens each layer's experts have had since the last call, as [layers, experts]."""
    loads = nn.utils.rnn.pad_sequence([layer.load for layer in layers], batch_first=True)
    torch._foreach_zero_([layer.load for layer in layers])
    return loads


def busiest_expert(loads: Tensor) -> float:
    """Returns the busiest expert's load divided by the mean load, averaged over the layers. 1 means an even load."""
    return float((loads.amax(1) / loads.double().mean(1)).nanmean())
