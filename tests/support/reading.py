"""Reads data as a run would, with a tokenizer of one token a byte."""

from functools import cache

from fsdpqlora import Config
from fsdpqlora.data.dataset import open_data
from fsdpqlora.data.encode import Encoder
from scripts.support.random_model import byte_tokenizer

shared_tokenizer = cache(byte_tokenizer)


def load(source, tokenizer=None, context_length=9999, longest_context=0, **flags):
    tokenizer, config = tokenizer or shared_tokenizer(), Config(dataset=source, **flags)
    return open_data(
        Encoder(config, tokenizer, context_length, len(tokenizer)), config.max_steps == -1, longest_context
    )


def documents(source, tokenizer=None, **flags):
    found = load(source, tokenizer, **flags).training.documents()
    return [sequence for document in found for sequence in document.sequences()]


def read(source, tokenizer=None, **flags):
    """Each row as its context and its targets, in text."""
    decode = (tokenizer or shared_tokenizer()).decode
    pairs = (document.tokens.T for document in documents(source, tokenizer, **flags))
    return [(decode(ids[labels == -100]), decode(labels[labels != -100])) for ids, labels in pairs]
