"""Turns text into tokens, and says which of them are targets."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from ..errors import UserError
from .formats import Text, Tokens
from .rows import IGNORED, shared_length
from .turns import Written

PIECE = 2**18  # characters of a long text that are tokenized at once
LAST_WORD_END = re.compile(r".*[^\W\d_](?= [^\W\d_])", re.S)


class NoTokenizer(UserError):
    pass


class Tokenizing:
    def __init__(self, tokenizer: Any) -> None:
        if tokenizer is None:
            raise NoTokenizer(
                "The model has no tokenizer to read text with. Give --dataset dummy, or a --tokenizer_name."
            )
        if tokenizer.eos_token_id is None:
            raise UserError("The tokenizer has no end token. Set eos_token in the model's tokenizer_config.json.")
        self._tokenizer, self.end = tokenizer, tokenizer.eos_token_id
        marked = tokenizer("a", return_special_tokens_mask=True)
        added = marked["special_tokens_mask"]
        # What it puts before a text by itself. What it puts after is not wanted.
        self.start: list[int] = marked["input_ids"][: added.index(0)] if 0 in added else []

    def pairs(self, texts: list[Text]) -> Iterator[Tokens]:
        prompts = self._encode([text.prompt for text in texts])
        wholes = self._encode([text.prompt + text.completion for text in texts])
        for text, prompt, whole in zip(texts, prompts, wholes, strict=True):
            # The two are tokenized as one, as they are at inference. A token that spans the join is a target.
            context = whole[: shared_length(prompt, whole)]
            head, completion = self._missing_start(whole) + context, self._ended(whole[len(context) :])
            yield Tokens(text.format, head + completion, [IGNORED] * len(head) + completion)

    def short_texts(self, texts: list[str]) -> list[list[int]]:
        return [self._missing_start(ids) + self._ended(ids) for ids in self._encode(texts)]

    def long_text(self, parts: Iterable[str]) -> Iterator[list[int]]:
        """In pieces that part between two words, where no token would join them."""
        ids: list[int] = []
        for index, piece in enumerate(_pieces(parts)):
            if index:  # behind other text, or some tokenizers would put a space before it
                yield ids
                lead = "a" if piece.startswith(" ") else "a\n"
                before, ids = self._encode([lead, lead + piece])
                ids = ids[len(before) :] if ids[: len(before)] == before else self._encode([piece])[0]
            else:
                ids = self._missing_start(ids := self._encode([piece])[0]) + ids
        yield self._ended(ids)

    def chats(self, chats: list[Written]) -> Iterator[Tokens]:
        """A template writes its own start token or means to have none, as `apply_chat_template` has it."""
        fast, texts = self._tokenizer.is_fast, [chat.text for chat in chats]
        encoded = texts and self._tokenizer(texts, add_special_tokens=False, verbose=False, return_offsets_mapping=fast)
        for index, chat in enumerate(chats):
            ids = encoded["input_ids"][index]  # type: ignore[call-overload]
            labels = [IGNORED] * len(ids)
            offsets = encoded["offset_mapping"][index] if fast else None  # type: ignore[call-overload]
            for turn in chat.turns.values():
                span = self._overlapping(turn, ids, offsets) if offsets else self._by_prefixes(turn, ids, chat.text)
                labels[span] = ids[span]
            doubled = int(ids[:2] == [self._tokenizer.bos_token_id] * 2)
            yield Tokens(chat.format, ids[doubled:], labels[doubled:])

    def _overlapping(self, turn: range, ids: list[int], offsets: list[tuple[int, int]]) -> slice:
        first = bisect_right(offsets, turn.start, key=lambda offset: offset[1])
        if first < len(ids) and offsets[first][0] < turn.start and ids[first] in self._added:
            first += 1  # a header that swallows the space after it
        return slice(first, bisect_right(offsets, turn.stop - 1, key=lambda offset: offset[0]))

    def _by_prefixes(self, turn: range, ids: list[int], text: str) -> slice:
        return slice(*(shared_length(prefix, ids) for prefix in self._encode([text[: turn.start], text[: turn.stop]])))

    @cached_property
    def _added(self) -> set[int]:
        return set(self._tokenizer.get_added_vocab().values())

    def _encode(self, texts: list[str]) -> list[list[int]]:
        settings = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._tokenizer(texts, **settings)["input_ids"] if texts else []

    def _missing_start(self, ids: list[int]) -> list[int]:
        return [] if ids[: len(self.start)] == self.start else self.start

    def _ended(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] == [self.end] else [*ids, self.end]


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for part in parts:
        held.append(part)
        if (size := size + len(part)) > PIECE:
            text, at = "".join(held), 0
            while len(text) - at > PIECE:
                word_end = LAST_WORD_END.match(text, at, at + PIECE)
                yield text[at : (at := word_end.end() if word_end else at + PIECE)]
            held, size = [text[at:]], len(text) - at
    yield "".join(held)
