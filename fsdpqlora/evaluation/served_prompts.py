"""Finds the prompt that a server would build for each answer in a training sequence.

The tokens before an answer are not always that prompt. Training tokenizes a pair as one text, so an answer's first
characters may join the prompt's last token. In training, a turn's reasoning also decides whether thinking mode is on.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple, Self

import numpy as np

from fsdpqlora.data.chat.assistant_mask import RenderedChat, Segment
from fsdpqlora.data.chat.fallbacks import adapt_chat
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.document import IGNORED, first_target
from fsdpqlora.data.encode import Encoder
from fsdpqlora.data.formats.examples import Pair, SkippedRow, Tokens
from fsdpqlora.data.prompts.tokens import encode_chat_prompt, encode_pair_prompt, served_text
from fsdpqlora.data.stats import DataStats
from fsdpqlora.data.tokenize import TargetTokenizer

BLANK_ANSWER = Segment("", True)  # ends a chat that has no answer to its last prompt


class Question(NamedTuple):
    prompt: list[int]
    expected: list[int] | None  # with its end token
    adds_reasoning: bool = False  # the prompt is in thinking mode, but the expected answer has no reasoning


def key_of(ids: Sequence[int] | np.ndarray) -> bytes:
    return np.asarray(ids, np.int32).tobytes()


def target_spans(tokens: np.ndarray) -> Iterator[Question]:
    ids = tokens[:, 0].tolist()
    start = 0
    for is_target, stretch in groupby(tokens[:, 1] != IGNORED):
        stop = start + len(list(stretch))
        if is_target:
            yield Question(ids[:start], ids[start:stop])
        start = stop


@dataclass(frozen=True)
class ServedPromptEncoder(Encoder):
    """Encodes as training does, and remembers what `questions` needs to know about each example."""

    wanted: Collection[bytes] | None = None  # the keys of the only sequences and prompts to remember
    _other_mode: dict[bytes, tuple[str, bool]] = field(default_factory=dict, init=False)

    @classmethod
    def like(cls, encoder: Encoder, **changes: Any) -> Self:
        return cls(**{each.name: getattr(encoder, each.name) for each in fields(Encoder)} | changes)

    @cached_property
    def tokenizing(self) -> "_RecordingTokenizer":
        return _RecordingTokenizer(self.tokenizer, self.context_length, self.wanted)

    @cached_property
    def plain_tokenizing(self) -> TargetTokenizer:
        return TargetTokenizer(self.tokenizer)

    def questions(self, tokens: np.ndarray) -> list[Question]:
        """Returns a question for each answer in a sequence. `tokens` is laid out as in a `Document`."""
        if pair := self.tokenizing.next_pair(tokens):
            return [self._question_of(pair)]
        questions = list(target_spans(tokens))
        if key_of(tokens[:, 0]) in self.tokenizing.unanswered:
            return [Question(questions[-1].prompt, None)]
        return list(map(self._in_the_trained_mode, questions))

    def written(self, chat: Chat, stats: DataStats) -> RenderedChat | SkippedRow:
        rendered = super().written(chat, stats)
        if isinstance(rendered, RenderedChat) and self.template.mode(thinks=True):
            self._remember_other_modes(adapt_chat(self.template, chat, stats.note))
        return rendered

    def _remember_other_modes(self, chat: Chat) -> None:
        """Records the server's prompt for each turn that training rendered in a mode other than the default."""
        roles = [message["role"] for message in chat.messages]
        first_question = roles.index("user") if "user" in roles else len(roles)
        for at in (at for at in chat.trained if at > first_question):
            thinks = bool(chat.messages[at].get("reasoning", "").strip())
            earlier = replace(chat, messages=chat.messages[:at])
            served = self.writer.prompt(earlier)
            own = self.writer.prompt(replace(earlier, kwargs=self.template.mode(thinks) | chat.kwargs))
            if own != served:
                key = key_of(encode_chat_prompt(self.plain_tokenizing, own))
                if self.wanted is None or key in self.wanted:
                    self._other_mode[key] = served, not thinks

    def _in_the_trained_mode(self, question: Question) -> Question:
        if not (found := self._other_mode.get(key_of(question.prompt))):
            return question
        served, adds_reasoning = found
        return Question(encode_chat_prompt(self.plain_tokenizing, served), question.expected, adds_reasoning)

    def _question_of(self, pair: Pair) -> Question:
        prompt = encode_pair_prompt(self.plain_tokenizing, pair.prompt, pair.format)
        if not pair.completion:
            return Question(prompt, None)
        asked = served_text(self.plain_tokenizing, pair.prompt)
        segments = [Segment(asked, False), Segment(pair.prompt[len(asked) :] + pair.completion, True)]
        ((tokens,),) = self.plain_tokenizing.chats([RenderedChat(pair.format, [segments], [])], 0)
        answer = [label for label in tokens.labels if label != IGNORED]
        return Question(prompt, answer if pair.is_ended else [*answer, self.plain_tokenizing.end])


class _RecordingTokenizer(TargetTokenizer):
    """Remembers what it tokenizes, keyed by the tokens that fit in the context."""

    def __init__(self, tokenizer: Any, context_length: int, wanted: Collection[bytes] | None) -> None:
        super().__init__(tokenizer)
        self.unanswered = set[bytes]()
        self._context_length = context_length
        self._wanted = wanted
        self._pairs: dict[bytes, list[tuple[int, Pair]]] = {}  # each with the index of its first target token

    def pairs(self, texts: list[Pair]) -> Iterator[Tokens]:
        for pair, tokens in zip(texts, super().pairs(texts), strict=True):
            key = key_of(tokens.input_ids[: self._context_length])
            if self._wanted is None or key in self._wanted:
                self._pairs.setdefault(key, []).append((tokens.labels.count(IGNORED), pair))
            yield tokens

    def chats(self, chats: list[RenderedChat], limit: int) -> Iterator[list[Tokens]]:
        for chat, sequences in zip(chats, super().chats(chats, limit), strict=True):
            if chat.documents[-1][-1] is BLANK_ANSWER:  # a sequence without any target would be left out
                last = sequences[-1]
                sequences[-1] = Tokens(last.format, [*last.input_ids, self.end], [*last.labels, self.end])
                self.unanswered.add(key_of(sequences[-1].input_ids))
            yield sequences

    def next_pair(self, tokens: np.ndarray) -> Pair | None:
        """Returns the pair that a sequence came from. Pairs with the same tokens and split are returned in rotation."""
        if not (candidates := self._pairs.get(key_of(tokens[:, 0]))):
            return None
        nearest = min(candidates, key=lambda candidate: abs(candidate[0] - first_target(tokens)))
        candidates.remove(nearest)
        candidates.append(nearest)
        return nearest[1]
