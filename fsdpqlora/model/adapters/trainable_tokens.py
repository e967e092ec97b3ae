"""Grows the vocabulary for `--add_tokens`, and trains just those tokens' rows of the embedding and the head."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fsdpqlora.distributed.dtensor import copy_local_shard
from fsdpqlora.model.hf.modules import name_of
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.untrained_tokens import untrained_rows
from fsdpqlora.weights.lazy import Joined, LazyStateDict, LazyTensor, MeanRows, Window, numel, parts_of


def with_vocab_size(hf_config: Any, vocab_size: int) -> Any:
    grown = copy.deepcopy(hf_config)
    text = grown.get_text_config()
    # Some architectures have a second table of tokens, such as Gemma 4's `vocab_size_per_layer_input`.
    tables = [name for name, size in vars(text).items() if name.startswith("vocab_size") and size == text.vocab_size]
    for name in ("vocab_size", *tables):
        setattr(text, name, vocab_size)
    return grown


def grow_sources(model: Any, sources: LazyStateDict) -> None:
    """Extends `sources` with the vocabulary rows that the files lack. Each new row is the mean of the stored rows."""
    grown: dict[int, LazyTensor] = {}
    for name, tensor in model.state_dict().items():
        source = sources[name]
        if tensor.ndim and len(tensor) > source.shape[0]:
            extra = MeanRows(source, len(tensor) - source.shape[0])
            sources[name] = grown.setdefault(id(source), Joined((source, extra), tuple(tensor.shape)))


def mean_init_untrained_rows(model: Any, sources: LazyStateDict, pretrained: Pretrained) -> None:
    """Starts an added token at the mean row, like an appended token, if its row in the files was never trained.

    A padded vocabulary's spare rows are often zero, and a norm's gradient at zero is huge. Call it only on the model
    that a run begins with: rows that have trained for a few steps may still look untrained.
    """
    if not pretrained.added_ids:
        return
    tokenizer = pretrained.tokenizer
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    for source in dict.fromkeys(sources[f"{name_of(model, table)}.weight"] for table in tables):
        stored = parts_of(source)[0]  # without the appended rows
        size, width = stored.shape
        wanted = [row for row in pretrained.added_ids if row < size]
        unused = [*tokenizer.get_added_vocab().values(), *range(len(tokenizer), size)]
        mean = MeanRows(stored, 1)
        parts: list[LazyTensor] = []
        start = 0
        for row in sorted(untrained_rows(stored, wanted, unused)):
            parts += [Window(source, start, (row * width - start,)), mean]
            start = (row + 1) * width
        if parts:
            started = Joined((*parts, Window(source, start, (numel(source) - start,))), source.shape)
            sources.update({name: started for name, each in sources.items() if each is source})


class TrainableTokens(nn.Module):
    """Holds trainable rows that override some rows of a frozen embedding or head."""

    peft_names: ClassVar[dict[str, str]] = {"rows": ".token_adapter.trainable_tokens_delta"}
    ids: Tensor

    def __init__(self, ids: list[int], source: LazyTensor) -> None:
        super().__init__()
        self._ids = ids
        self._source = source
        self.rows = nn.Parameter(torch.empty(len(ids), source.shape[1], device="meta"))
        self.register_buffer("ids", torch.tensor(ids), persistent=False)

    def initialize(self) -> None:
        width = self._source.shape[1]
        rows = [self._source.read(range(row * width, (row + 1) * width)).float() for row in self._ids]
        copy_local_shard(self.rows, torch.stack(rows))

    def embed(self, embedding: nn.Module, inputs: tuple[Tensor], frozen: Tensor) -> Tensor:
        matches = inputs[0][..., None] == self.ids
        own = nn.functional.embedding(matches.int().argmax(-1), self.rows).to(frozen.dtype)
        return torch.where(matches.any(-1, keepdim=True), own * getattr(embedding, "embed_scale", 1), frozen)

    def project(self, head: nn.Linear, inputs: tuple[Tensor], frozen: Tensor) -> Tensor:
        bias = None if head.bias is None else head.bias.index_select(0, self.ids)
        own = nn.functional.linear(inputs[0], self.rows.to(inputs[0].dtype), bias)
        return frozen.index_copy(-1, self.ids, own.to(frozen.dtype))


def train_token_rows(model: Any, ids: list[int], sources: LazyStateDict) -> dict[str, TrainableTokens]:
    """Attaches the rows, and returns them by the names of their tables. A tied head shares the embedding's rows."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    names = [name_of(model, table) for table in tables]
    rows = {name: TrainableTokens(ids, sources[f"{name}.weight"]) for name in names}
    embedding.token_rows = rows[names[0]]
    head.token_rows = rows[names[-1]]
    embedding.register_forward_hook(embedding.token_rows.embed)
    head.register_forward_hook(head.token_rows.project)
    return rows
