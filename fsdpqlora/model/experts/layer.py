"""Replaces transformers' experts. A layer takes a few kernel launches, however many experts it has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fsdpqlora.kernels.dispatch import TORCH_KERNELS
from fsdpqlora.kernels.grouped_reference import Groups
from fsdpqlora.model.experts.exchange import TokenExchange
from fsdpqlora.model.experts.grouped import Combine, Dispatch, FrozenGroupedLinear, GroupedLinear, Routing, to_tokens
from fsdpqlora.model.experts.in_place import run_in_place
from fsdpqlora.model.hf.moe import ExpertsLayout
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.model.quantization.linear import frozen_parameter
from fsdpqlora.model.slicing import even_slices, in_slices


def replace_experts(model: nn.Module, layouts: dict[str, ExpertsLayout], dtype: torch.dtype) -> None:
    for name, layout in layouts.items():
        model.set_submodule(name, Experts(model.get_submodule(name), layout, dtype))
        if layout.is_llama4:
            block = model.get_submodule(name.rpartition(".")[0])
            block.forward = partial(_llama4_block, block)


class Experts(nn.Module):
    """Holds the weights under transformers' names. Every expert gets a gradient, even if no token reaches it."""

    load: Tensor  # each expert's token count since the last `take_loads`
    down_proj_bias: Tensor

    def __init__(self, original: Any, layout: ExpertsLayout, dtype: torch.dtype) -> None:
        super().__init__()
        self.layout = layout
        self.compute_dtype = dtype
        self.kernels = TORCH_KERNELS
        # The adapters, by projection. They belong to the block's FSDP group, so they are not submodules.
        self.adapters: dict[str, Any] = {}
        self.slice_tokens = 0
        self.own = range(layout.num_experts)  # the experts whose projections this module holds
        self.exchange: TokenExchange | None = None  # set if other ranks hold the other experts
        self._activation = _activation_of(original, layout)
        self.register_buffer("load", torch.zeros(layout.num_experts, dtype=torch.int64), persistent=False)
        for name, weight in original.named_parameters():
            self.register_parameter(name, weight)
        self.train(original.training)

    def use_slices(self, slice_tokens: int) -> None:
        self.slice_tokens = slice_tokens

    @property
    def is_frozen(self) -> bool:
        return not any(weight.requires_grad for weight in self.parameters())

    def keep_own_experts(self, exchange: TokenExchange) -> None:
        """Shrinks the frozen projections to this rank's experts. Call it before they get memory."""
        count = self.layout.num_experts // exchange.size
        self.own = range(exchange.rank * count, (exchange.rank + 1) * count)
        self.exchange = exchange
        for name in self.layout.shapes:
            weight = getattr(self, name)
            if isinstance(weight, QuantizedExperts):
                weight.keep_part(exchange.rank, exchange.size)
            else:
                setattr(self, name, frozen_parameter(count, *weight.shape[1:], dtype=weight.dtype))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes [tokens, hidden_size], and each token's experts and their weights as [tokens, top_k]."""
        x = hidden_states.to(self.compute_dtype)
        if self.exchange:
            bias = self.down_bias(x, top_k_index, top_k_weights)
            out = run_in_place(self, x, top_k_index, top_k_weights)
            return (out if bias is None else out.add_(bias)).to(hidden_states.dtype)
        if not self.slice_tokens:
            return self.run(x, top_k_index, top_k_weights).to(hidden_states.dtype)
        owners = (self, *self.adapters.values())
        trainable = [weight for owner in owners for weight in owner.parameters() if weight.requires_grad]

        def run(rows: slice, is_backward: bool, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            return self.run(x, top_k_index, top_k_weights, output_is_unused=is_backward)

        out = in_slices(
            run, [x, top_k_index, top_k_weights], trainable, even_slices(len(x), self.slice_tokens), x.dtype
        )
        return out.to(hidden_states.dtype)

    def run(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor, output_is_unused: bool = False) -> Tensor:
        routing = Routing.of(top_k_index, self.layout.num_experts)
        self.count_load(routing.groups.offsets)
        weights = top_k_weights.flatten().index_select(0, routing.choices)[:, None].to(x.dtype)
        inner = self._inner(Dispatch.apply(x, routing), weights, routing.experts, routing.groups)
        bias = self.down_bias(x, top_k_index, top_k_weights)
        is_frozen = not getattr(self.down_proj, "requires_grad", False)
        rows = self._project("down_proj", inner, routing.groups, defers=True)
        out = Combine.apply(rows, routing)
        # Every tensor has been saved by now, so a checkpointed layer may stop recomputing before the frozen matmul.
        if not output_is_unused:
            with torch.no_grad():
                if is_frozen:
                    into = rows.detach() if "down_proj" in self.adapters else None
                    rows = self._multiply("down_proj", routing.groups, False, inner, False, into)
                del inner
                to_tokens(rows, routing.rows, out.detach())
        return out if bias is None else out.add_(bias)

    def run_rows(
        self, rows: Tensor, weights: Tensor, experts: Tensor, groups: Groups, output_is_unused: bool = False
    ) -> Tensor:
        """Returns the weighted outputs of rows that are sorted by their `own` expert, without `down_proj`'s bias."""
        return self._project("down_proj", self._inner(rows, weights, experts, groups), groups, defers=output_is_unused)

    def count_load(self, offsets: Tensor) -> None:
        if self.training:  # recomputation counts tokens twice, which keeps the shares
            self.load[self.own.start : self.own.stop].add_(offsets.diff())

    def _inner(self, rows: Tensor, weights: Tensor, experts: Tensor, groups: Groups) -> Tensor:
        """Returns the input of `down_proj`."""
        layout = self.layout
        inner = self._project(layout.up, rows * weights if layout.is_llama4 else rows, groups)
        del rows
        if layout.has_bias:
            bias = getattr(self, f"{layout.up}_bias")[self.own.start : self.own.stop]
            inner += _bias_per_row(bias, experts).to(weights.dtype)
        inner = self._activation(inner).to(weights.dtype)
        # Weighting first means that `down_proj`'s output need not be saved.
        return inner if layout.is_llama4 else inner * weights

    def down_bias(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor | None:
        if not self.layout.has_bias:
            return None
        by_expert = x.new_zeros(len(x), self.layout.num_experts).scatter(1, top_k_index, top_k_weights.to(x.dtype))
        return by_expert @ self.down_proj_bias.to(x.dtype)

    def _project(self, name: str, x: Tensor, groups: Groups, defers: bool = False) -> Tensor:
        """Applies a projection. With `defers`, the caller adds the frozen product, which the gradient still covers."""
        weight = getattr(self, name)
        if isinstance(weight, Tensor) and weight.requires_grad:
            return GroupedLinear.apply(x, self._dense(name), groups, self.kernels)
        adapted = self.adapters[name](x, groups, self.own) if name in self.adapters else None
        return FrozenGroupedLinear.apply(x, adapted, partial(self._multiply, name, groups, defers))

    def _dense(self, name: str) -> Tensor:
        """Returns the projection's weight as [experts, in, out]."""
        weight = getattr(self, name).to(self.compute_dtype)
        return weight if self.layout.is_transposed else weight.mT

    def _multiply(
        self, name: str, groups: Groups, defers: bool, x: Tensor, backward: bool, into: Tensor | None
    ) -> Tensor:
        weight = getattr(self, name)
        if defers and not backward:
            return x.new_empty(len(x), self.layout.shapes[name][0]) if into is None else into
        if isinstance(weight, QuantizedExperts):
            return self.kernels.grouped_matmul(x, weight.stack(), groups, backward, into)
        out = self.kernels.grouped_dense_matmul(x, self._dense(name).mT if backward else self._dense(name), groups)
        return out if into is None else into.add_(out)


def _bias_per_row(bias: Tensor, experts: Tensor) -> Tensor:
    # A trainable bias's gradient is a sum over many rows, which 16 bits would round.
    return (bias.float() if bias.requires_grad else bias).index_select(0, experts)


def _activation_of(original: Any, layout: ExpertsLayout) -> Callable[[Tensor], Tensor]:
    def gated(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return original.act_fn(gate) * up

    if layout.is_llama4:
        return gated
    return original._apply_gate if layout.up == "gate_up_proj" else original.act_fn.forward


def _llama4_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Sends each token to its own experts. Llama 4's code sends it to all, with a weight of zero for the others."""
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    scores, logits = block.router(x)
    chosen = logits.topk(block.top_k, dim=1).indices
    return block.shared_expert(x) + block.experts(x, chosen, scores.gather(1, chosen)), logits
