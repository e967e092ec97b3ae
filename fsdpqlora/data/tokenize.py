"""Turns text into tokens, and says which of them are targets."""

import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

from fsdpqlora.data.chat.assistant_mask import AS_TEXT, RenderedChat, Segment
from fsdpqlora.data.document import IGNORED
from fsdpqlora.data.formats.examples import Pair, Tokens
from fsdpqlora.data.images.marks import collapse_runs, restore_runs
from fsdpqlora.data.packing import batches
from fsdpqlora.data.readers.rows import shared_length
from fsdpqlora.errors import UserError

PIECE = 2**17  # the most characters of one text to tokenize at once. The tokenizer needs about 250 bytes each
AT_ONCE = 2**19  # characters in one batch of texts
LEAD = 64  # characters of preceding text, enough to get the first token of a chunk right
LAST_WORD_END = re.compile(r".*[^\W\d_](?= [^\W\d_])", re.S)


class NoTokenizer(UserError):
    pass


class _Chunk(NamedTuple):
    """Holds text that is tokenized after a `lead`, because some tokenizers add a space at the start of their input."""

    lead: str
    text: str
    segment: int  # the index of its segment in the document


class TargetTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        if tokenizer is None:
            raise NoTokenizer(
                "The model has no tokenizer to read text with.", "Pass --dataset dummy, or a --tokenizer_name."
            )
        if tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end token.", "Set eos_token in the model's tokenizer_config.json.")
        self._tokenizer = tokenizer
        self.end = tokenizer.eos_token_id
        marked = tokenizer("a", return_special_tokens_mask=True)
        added = marked["special_tokens_mask"]
        # The special tokens that the tokenizer puts before a text. Those that it appends are not used.
        self.start: list[int] = marked["input_ids"][: added.index(0)] if 0 in added else []

    @cached_property
    def start_text(self) -> str:
        """Returns the text that a template must start with to get the same tokens as the default tokenization."""
        start = self._tokenizer.decode(self.start)
        alone, joined, spaced = self._encode(["a", f"{start}a", f"{start} a"])
        return f"{start} " if start and joined != self.start + alone == spaced else start

    @cached_property
    def joins_spaces(self) -> bool:
        """Returns whether a space becomes part of the next word's token."""
        spaced, whole = self._encode(["of ", "of the"])
        return whole[: len(spaced)] != spaced

    def count(self, text: str) -> int:
        return sum(map(len, self._encode(_pieces([text]))))

    def pairs(self, texts: list[Pair]) -> Iterator[Tokens]:
        short = [text for text in texts if not _is_long(text)]
        encoded = self._encode(each for text in short for each in (text.prompt, text.prompt + text.completion))
        for text in texts:
            if _is_long(text):
                prompt = text.prompt.rstrip(" ")
                pieces = [Segment(prompt, False), Segment(text.prompt[len(prompt) :] + text.completion, True)]
                ((tokens,),) = self.chats([RenderedChat(text.format, [pieces], [])], 0)
                whole = tokens.input_ids
                shared = tokens.labels.count(IGNORED)
            else:
                # Prompt and completion are tokenized as one text. A token that spans the boundary is a target.
                context = next(encoded)
                whole = next(encoded)
                shared = shared_length(context, whole)
            head = array("i", [] if text.format == "chat" else self._missing_start(whole))  # a template adds its own
            head.extend(whole[:shared])
            completion = array("i", whole[shared:])
            completion.extend([] if text.is_ended else [self.end])
            yield Tokens(text.format, head + completion, array("i", [IGNORED]) * len(head) + completion)

    def short_texts(self, texts: list[str]) -> Iterator[list[int]]:
        return (self._missing_start(ids) + ids for ids in self._encode(texts))

    def long_text(self, parts: Iterable[str]) -> Iterator[list[int]]:
        for index, piece in enumerate(_pieces(parts)):
            yield self._encode_separately(piece) if index else next(self.short_texts([piece]))

    def windows(self, pieces: Iterable[list[int]], length: int, is_ended: bool) -> Iterator[Tokens]:
        """Cuts a plain text into windows of `length` tokens, in which every token is a target exactly once.

        A later window has the start token and the token before it as context.
        """
        start = self.start if length > len(self.start) + 1 else []
        lead: list[int] = []
        buffer: list[int] = []
        for piece in chain(pieces, [None]):
            if piece is None:
                piece = [] if is_ended or buffer[-1:] == [self.end] else [self.end]
            buffer = buffer + piece
            at = 0
            while len(buffer) - at > (room := max(1, length - len(lead))):
                window = buffer[at : at + room]
                yield Tokens("text", lead + window, [IGNORED] * len(lead) + window)
                lead = [*start, window[-1]]
                at += room
            buffer = buffer[at:]
        yield Tokens("text", lead + buffer, [IGNORED] * len(lead) + buffer)

    def chats(self, chats: list[RenderedChat], limit: int) -> Iterator[list[Tokens]]:
        """Tokenizes chats without adding a start token, which is up to the template. `limit` is the context length."""
        chunked = [list(map(_chunks, chat.documents)) for chat in chats]
        encoded = self._encode_chunks(chunk for documents in chunked for chunks in documents for chunk in chunks)
        for chat, documents in zip(chats, chunked, strict=True):
            found = []
            for pieces, chunks in zip(chat.documents, documents, strict=True):
                tokens, rest = self._assemble(chat.format, pieces, chunks, encoded, limit)
                found.append(tokens)
                while rest:
                    chunks = _chunks(rest)
                    tokens, rest = self._assemble(chat.format, rest, chunks, self._encode_chunks(chunks), limit)
                    found.append(tokens)
            yield found

    def _assemble(
        self, format: str, pieces: list[Segment], chunks: list[_Chunk], encoded: Iterator[list[int] | None], limit: int
    ) -> tuple[Tokens, list[Segment]]:
        """Returns one sequence, and the remaining segments if they must go into another sequence.

        An answer's tokens follow the tokens of its prompt alone. If prompt and answer tokenize differently as one text,
        the next turn's prompt has different tokens, so it cannot continue this sequence.
        """
        ids = array("i")
        labels = array("i")
        last = len(pieces)
        for chunk in chunks:
            new = next(encoded)
            is_target = pieces[chunk.segment].is_target
            if chunk.segment > last:
                continue
            if new is None:
                new = self._encode_separately(chunk.text)
                if is_target and len(ids) < limit and any(piece.is_target for piece in pieces[chunk.segment + 1 :]):
                    last = chunk.segment
            ids.extend(new)
            labels.extend(new if is_target else [IGNORED] * len(new))
        if list(ids[:2]) == [self._tokenizer.bos_token_id] * 2:
            del ids[0], labels[0]
        if last == len(pieces):
            return Tokens(format, ids, labels), []
        prompt = Segment("".join(piece.text for piece in pieces[: last + 2]), False)
        return Tokens(format, ids, labels), [prompt, *pieces[last + 2 :]]

    def _encode_chunks(self, chunks: Iterable[_Chunk]) -> Iterator[list[int] | None]:
        """Yields each chunk's tokens, or None if its first token would merge with its lead."""
        encoded = self._encode(text for chunk in chunks for text in (chunk.lead, chunk.lead + chunk.text))
        for lead, whole in zip(encoded, encoded, strict=True):
            yield whole[len(lead) :] if whole[: len(lead)] == lead else None

    def _encode_separately(self, text: str) -> list[int]:
        (ids,) = self._encode_chunks([_Chunk(_neutral_lead(text), text, 0)])
        return next(self._encode([text])) if ids is None else ids

    def _encode(self, texts: Iterable[str]) -> Iterator[list[int]]:
        settings = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        for batch in batches(texts, len, lambda _, size: size > AT_ONCE):
            encoded = self._tokenizer(list(map(collapse_runs, batch)), **settings)["input_ids"]
            yield from (restore_runs(text, ids, self._tokenizer) for text, ids in zip(batch, encoded, strict=True))

    def _missing_start(self, ids: Sequence[int]) -> list[int]:
        return [] if list(ids[: len(self.start)]) == self.start else self.start


def _is_long(text: Pair) -> bool:
    return len(text.prompt) + len(text.completion) > PIECE


def _neutral_lead(text: str) -> str:
    """Returns a lead that cannot merge with the text's first token."""
    return "a" if text[:1].isspace() else "a\n"


def _chunks(pieces: list[Segment]) -> list[_Chunk]:
    chunks: list[_Chunk] = []
    for index, piece in enumerate(pieces):
        for number, part in enumerate(piece.text.split(AS_TEXT)):
            for place, text in enumerate(filter(None, _pieces([part]))):
                if number or place:  # this text must not merge with the text before it
                    lead = _neutral_lead(text)
                else:
                    lead = chunks[-1].text[-LEAD:] if chunks else ""
                chunks.append(_Chunk(lead, text, index))
    return chunks


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """Cuts a long text between two words, where no token would join them."""
    buffer: list[str] = []
    size = 0
    for part in parts:
        buffer.append(part)
        if (size := size + len(part)) > PIECE:
            text = "".join(buffer)
            at = 0
            while len(text) - at > PIECE:
                word_end = LAST_WORD_END.match(text, at, at + PIECE)
                end = word_end.end() if word_end else at + PIECE
                yield text[at:end]
                at = end
            buffer = [text[at:]]
            size = len(text) - at
    yield "".join(buffer)
