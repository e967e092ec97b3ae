"""Reads data as a run would, with a tokenizer of one token a byte."""

from functools import cache

from fsdpqlora import Config
from fsdpqlora.data.dataset import open_data
from fsdpqlora.data.encode import Encoder
from scripts.random_model import byte_tokenizer

shared_tokenizer = cache(byte_tokenizer)


def load(source, tokenizer=None, context_length=9999, **flags):
    tokenizer, config = tokenizer or shared_tokenizer(), Config(dataset=source, **flags)
    return open_data(Encoder(config, tokenizer, context_length, len(tokenizer)), counts_a_stream=config.max_steps == -1)


def documents(source, tokenizer=None, **flags):
    return list(load(source, tokenizer, **flags).training.documents())


def read(source, tokenizer=None, **flags):
    """Each row as its context and its targets, in text."""
    decode = (tokenizer or shared_tokenizer()).decode
    pairs = (document.tokens.T for document in documents(source, tokenizer, **flags))
    return [(decode(ids[labels == -100]), decode(labels[labels != -100])) for ids, labels in pairs]
