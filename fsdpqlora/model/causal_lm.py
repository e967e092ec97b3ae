"""Defines the root module, which maps a micro-batch to the log-probabilities of its targets."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from fsdpqlora.data.batch import MicroBatch
from fsdpqlora.kernels.dispatch import TORCH_KERNELS
from fsdpqlora.model.adapters.dropout import DropoutKeys
from fsdpqlora.model.context import ForwardContext, ImageInputs, forward_context
from fsdpqlora.model.experts.balance import balancing_loss
from fsdpqlora.model.hf.attention import VARLEN_ATTENTION
from fsdpqlora.model.hf.image_features import with_image_features
from fsdpqlora.model.hf.modules import find_decoder
from fsdpqlora.model.hf.moe import experts_per_token
from fsdpqlora.model.lm_head import LMHead
from fsdpqlora.model.segment_sum import CopyRows, Segments
from fsdpqlora.model.slicing import joined


class ModelOutput(NamedTuple):
    logprobs: Tensor  # [targets], in fp32
    aux_loss: Tensor | None  # an MoE's balancing loss while training, summed over the targets


class CausalLM(nn.Module):
    def __init__(
        self, model: Any, dtype: torch.dtype, dropout_keys: DropoutKeys | None = None, aux_loss_coef: float = 0
    ) -> None:
        super().__init__()
        text_config = model.config.get_text_config()
        self.decoder = find_decoder(model)
        self.head = LMHead(model.get_output_embeddings(), text_config, dtype)
        self.dropout_keys = dropout_keys  # registered here so that its buffer moves to the device
        self.kernels = TORCH_KERNELS
        self.slice_tokens = 0
        self.aux_loss_coef = aux_loss_coef
        self._top_k = experts_per_token(text_config) or 1
        self.text_config = text_config

    @property
    def supports_varlen(self) -> bool:
        return self.text_config._attn_implementation == VARLEN_ATTENTION

    @contextmanager
    def using_attention(self, name: str) -> Iterator[None]:
        previous = self.text_config._attn_implementation
        self.text_config._attn_implementation = name
        try:
            yield
        finally:
            self.text_config._attn_implementation = previous

    def forward(
        self, batch: MicroBatch[Tensor], uniform_grad: bool = False, images: Sequence[ImageInputs] = ()
    ) -> ModelOutput:
        """Returns the target tokens' log-probabilities. `LMHead.logprobs` explains `uniform_grad`."""
        options = {"output_router_logits": True} if self.aux_loss_coef and self.training else {}
        calls = [self.decode(context, **options) for context in self.contexts(batch, images)]
        aux_loss = None
        if options:
            by_layer = zip(*(outputs.router_logits for outputs in calls), strict=True)
            aux_loss = balancing_loss(list(map(joined, by_layer)), self._top_k, batch)
        hidden = joined([outputs[0][0] for outputs in calls])
        if batch.unshare_indices is None:
            hidden = hidden.index_select(0, batch.logit_indices)
        else:  # a shared token predicts a target of each of its sequences
            hidden = CopyRows.apply(hidden, batch.logit_indices, Segments.of_copies(batch.logit_indices, len(hidden)))
        del calls
        with record_function("loss"):
            return ModelOutput(self.head.logprobs(hidden, batch.targets, uniform_grad), aux_loss)

    def decode(self, context: ForwardContext, **options: Any) -> Any:
        """Returns the output of transformers' decoder, whose first item is [1, tokens, hidden_size]."""
        if self.supports_varlen:
            options |= {"position_ids": context.position_ids[None], "forward_context": context}
        else:
            assert len(context.seq_lens) == 1
        return self.call_decoder(context, use_cache=False, **options)

    def call_decoder(self, context: ForwardContext, **options: Any) -> Any:
        with forward_context(context), with_image_features(self.decoder, context) as for_images:
            return self.decoder(input_ids=context.input_ids[None], **options | for_images)

    def contexts(self, batch: MicroBatch[Tensor], images: Sequence[ImageInputs]) -> Iterator[ForwardContext]:
        """Yields one context for the whole batch, or one per sequence if the decoder cannot keep sequences apart."""
        common: dict[str, Any] = {"kernels": self.kernels, "slice_tokens": self.slice_tokens}
        padded_lens = batch.padded_lens or (0,) * len(batch.seq_lens)
        upcoming = iter(images)
        if self.supports_varlen or len(batch.seq_lens) == 1:
            shared = {each.name: vars(batch)[each.name] for each in fields(ForwardContext) if each.name in vars(batch)}
            shared["images"] = next(upcoming, None)
            yield ForwardContext(**shared, **common, padded_len=padded_lens[0], input_version=batch.input_ids._version)
            return
        for (start, stop), padded_len in zip(pairwise(accumulate(batch.seq_lens, initial=0)), padded_lens, strict=True):
            tensors = {name: vars(batch)[name][start:stop] for name in ("input_ids", "position_ids", "dropout_keys")}
            yield ForwardContext(
                (stop - start,), **tensors, **common, padded_len=padded_len, images=next(upcoming, None)
            )
