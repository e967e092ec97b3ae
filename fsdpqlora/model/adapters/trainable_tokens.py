"""`--add_tokens`: grows the vocabulary, and trains just those tokens' rows of the embedding and the head."""

import copy
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .shards import fill_from_whole
from .skeleton import name_of
from .sources import Joined, MeanRows, Source, Sources


def with_vocabulary(architecture: Any, vocabulary: int) -> Any:
    grown = copy.deepcopy(architecture)
    text = grown.get_text_config()
    # Some families have a second table of tokens, such as Gemma 4's `vocab_size_per_layer_input`.
    tables = [name for name, size in vars(text).items() if name.startswith("vocab_size") and size == text.vocab_size]
    for name in ("vocab_size", *tables):
        setattr(text, name, vocabulary)
    return grown


def grow_sources(model: Any, sources: Sources) -> None:
    """Gives a source to the rows that the model has and its files lack."""
    grown: dict[int, Source] = {}
    for name, tensor in model.state_dict().items():
        source = sources[name]
        if tensor.ndim and len(tensor) > source.shape[0]:
            extra = MeanRows(source, len(tensor) - source.shape[0])
            sources[name] = grown.setdefault(id(source), Joined((source, extra), tuple(tensor.shape)))


class TokenRows(nn.Module):
    """Rows that take the place of some of a frozen table's."""

    peft_names: ClassVar[dict[str, str]] = {"rows": ".token_adapter.trainable_tokens_delta"}
    ids: Tensor

    def __init__(self, ids: list[int], source: Source) -> None:
        super().__init__()
        self._ids, self._source = ids, source
        self.rows = nn.Parameter(torch.empty(len(ids), source.shape[1], device="meta"))
        self.register_buffer("ids", torch.tensor(ids), persistent=False)

    def initialize(self) -> None:
        width = self._source.shape[1]
        rows = [self._source.read(range(row * width, (row + 1) * width)).float() for row in self._ids]
        fill_from_whole(self.rows, torch.stack(rows))

    def embed(self, embedding: nn.Module, inputs: tuple[Tensor], frozen: Tensor) -> Tensor:
        matches = inputs[0][..., None] == self.ids
        own = nn.functional.embedding(matches.int().argmax(-1), self.rows).to(frozen.dtype)
        return torch.where(matches.any(-1, keepdim=True), own * getattr(embedding, "embed_scale", 1), frozen)

    def project(self, head: nn.Linear, inputs: tuple[Tensor], frozen: Tensor) -> Tensor:
        bias = None if head.bias is None else head.bias.index_select(0, self.ids)
        own = nn.functional.linear(inputs[0], self.rows.to(inputs[0].dtype), bias)
        return frozen.index_copy(-1, self.ids, own.to(frozen.dtype))


def train_token_rows(model: Any, ids: list[int], sources: Sources) -> dict[str, TokenRows]:
    """The pass. Returns the rows by the names of their tables; a tied head shares the embedding's."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    rows = {name: TokenRows(ids, sources[f"{name}.weight"]) for name in (name_of(model, table) for table in tables)}
    embedding.token_rows, head.token_rows = next(iter(rows.values())), next(reversed(rows.values()))
    embedding.register_forward_hook(embedding.token_rows.embed)
    head.register_forward_hook(head.token_rows.project)
    return rows
