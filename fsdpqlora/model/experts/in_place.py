"""Runs experts that stay in their shards, which is expert parallelism.

    forward:   all-gather the tokens and their choices, run the own experts' rows, reduce-scatter the outputs
    backward:  all-gather those and grad_out, recompute the own rows, reduce-scatter the gradients

Every rank issues the same collectives, however many rows it gets. The rows go in slices of a fixed size and nothing is
saved for them, so a lopsided router costs time but no memory.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fsdpqlora.kernels.grouped_reference import Groups
from fsdpqlora.model.context import current_context
from fsdpqlora.model.experts.exchange import TokenExchange
from fsdpqlora.model.segment_sum import Segments

USUAL_LOAD = 1.1  # the busiest rank's rows, as a multiple of an even share. One slice holds that many


def run_in_place(experts: Any, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Takes this rank's x [tokens, hidden_size] and its choices [tokens, top_k]. `experts` is an `Experts`."""
    context = current_context()
    call = _Call(experts, max(len(x), context.padded_len if context else 0), top_k_index.shape[1])
    adapter_weights = [weight for adapter in experts.adapters.values() for weight in adapter.parameters()]
    out = _InPlace.apply(call, x, top_k_index, top_k_weights, *adapter_weights)
    # The output is filled after the inputs are saved, which is where a checkpointed layer stops recomputing.
    with torch.no_grad():
        out.detach().copy_(call.forward(x, top_k_index, top_k_weights)[: len(x)])
    return out


class _InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: "_Call", x: Tensor, index: Tensor, weights: Tensor, *adapter_weights: Tensor) -> Tensor:
        ctx.call = call
        ctx.adapter_weights = adapter_weights
        ctx.save_for_backward(x, index, weights)
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, index, weights = ctx.saved_tensors
        grad_x, grad_weights, grad_adapters = ctx.call.backward(x, index, weights, grad_out, ctx.adapter_weights)
        return None, grad_x[: len(x)], None, grad_weights[: len(x)].to(weights.dtype), *grad_adapters


class _Routes(NamedTuple):
    """Lists all ranks' choices of experts, with the choices of this rank's experts first and in their order."""

    choices: Tensor  # `token * top_k + i`, among the gathered tokens
    experts: Tensor  # counted from this rank's first expert
    weights: Tensor
    offsets: Tensor  # as in `Groups`


class _Slice(NamedTuple):
    choices: Tensor
    tokens: Tensor
    experts: Tensor
    weights: Tensor
    groups: Groups


class _Call:
    """Holds what one call's forward and backward passes share."""

    def __init__(self, experts: Any, tokens: int, top_k: int) -> None:
        self._experts = experts
        self._exchange: TokenExchange = experts.exchange
        self._tokens = tokens  # of each rank, after padding
        self._top_k = top_k
        self._own_rows = 0

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        experts = self._experts
        exchange = self._exchange
        routes = self._route(index, weights)
        if exchange.assumed_load is None:
            self._own_rows = int(routes.offsets[-1])  # the layer's only wait for the device
        else:
            self._own_rows = min(len(routes.choices), math.ceil(exchange.assumed_load * self._tokens * self._top_k))
        experts.count_load(routes.offsets)
        all_x = exchange.all_gather(x, self._tokens)
        out = torch.zeros_like(all_x)
        for part in self._slices(routes):
            rows = experts.run_rows(
                all_x.index_select(0, part.tokens), part.weights.to(x.dtype), part.experts, part.groups
            )
            _add_by_token(out, rows, part.tokens)
            del rows
        del all_x
        return exchange.reduce_scatter(out)

    def backward(
        self, x: Tensor, index: Tensor, weights: Tensor, grad_out: Tensor, adapter_weights: tuple[Tensor, ...]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Returns the gradients of x, the routing weights and the adapters. Other ranks' experts get zeros."""
        exchange = self._exchange
        routes = self._route(index, weights)
        all_x = exchange.all_gather(x, self._tokens)
        all_grad_out = exchange.all_gather(grad_out, self._tokens)
        grad_x = torch.zeros_like(all_x)
        grad_weights = torch.zeros_like(routes.weights)
        grad_adapters = [torch.zeros_like(weight) for weight in adapter_weights]
        for part in self._slices(routes):
            rows = all_x.index_select(0, part.tokens).requires_grad_()
            row_weights = part.weights.to(x.dtype, copy=True).requires_grad_()
            with torch.enable_grad():
                out = self._experts.run_rows(rows, row_weights, part.experts, part.groups, output_is_unused=True)
            wanted = [rows, row_weights, *adapter_weights]
            grads = torch.autograd.grad(out, wanted, all_grad_out.index_select(0, part.tokens))
            del out, rows, wanted
            _add_by_token(grad_x, grads[0], part.tokens)
            grad_weights.index_copy_(0, part.choices, grads[1].float())
            if grad_adapters:
                torch._foreach_add_(grad_adapters, grads[2:])
            del grads
        del all_x, all_grad_out
        grad_weights = grad_weights.view(-1, self._top_k)
        return exchange.reduce_scatter(grad_x), exchange.reduce_scatter(grad_weights), grad_adapters

    def _route(self, index: Tensor, weights: Tensor) -> _Routes:
        own = self._experts.own
        # One message carries the choices and their weights. A padding token chooses the expert -1.
        gathered = self._exchange.all_gather(torch.cat([index.float(), weights.float()], 1), self._tokens, fill=-1)
        experts = gathered[:, : self._top_k].flatten().long() - own.start
        if self._exchange.assumed_load is None:
            experts = experts.masked_fill((experts < 0) | (experts >= len(own)), len(own))
        else:
            experts = experts.clamp(0, len(own) - 1)
        experts, choices = experts.sort(stable=True)
        offsets = torch.searchsorted(experts, torch.arange(len(own) + 1, device=experts.device), out_int32=True)
        return _Routes(choices, experts, gathered[:, self._top_k :].reshape(-1, 1).index_select(0, choices), offsets)

    def _slices(self, routes: _Routes) -> Iterator[_Slice]:
        tokens = min(self._tokens, self._experts.slice_tokens or self._tokens)
        size = math.ceil(USUAL_LOAD * tokens * self._top_k)
        for first in range(0, self._own_rows, size):
            rows = slice(first, min(first + size, self._own_rows))
            groups = Groups((routes.offsets - first).clamp_(0, rows.stop - first))
            choices = routes.choices[rows]
            yield _Slice(choices, choices // self._top_k, routes.experts[rows], routes.weights[rows], groups)


def _add_by_token(out: Tensor, rows: Tensor, tokens: Tensor) -> None:
    """Does `out.index_add_(0, tokens, rows)`, whose atomic additions would give other bits each time on a GPU.

    One of a token's rows carries their sum and the others add zero, so the order of the additions does not matter.
    """
    in_order, order = tokens.sort(stable=True)
    out.index_add_(0, in_order, Segments(order, torch.searchsorted(in_order, in_order)).sum(rows))
