"""Finds the assistant's turns in a chat that a template has written out.

Templates rewrite earlier turns, so the first turns of a chat need not be written as the start of the whole. And a user
may quote any marker. So we mark where each of the others' messages begins, and look only between those marks: a turn
starts where the generation prompt would end, and stops after the last end-of-turn token before the next mark.
"""

import re
from dataclasses import dataclass
from itertools import groupby

from .chats import Chat
from .rows import BadRow, Row, shared_length
from .templates import ANSWER, ASK, RESULT, VALUE, Template, calling, exchange

MARK = re.compile(r"zq(\d+)mark")
BEFORE_MARK = re.compile(r"\s*(<tool_response>)?")  # templates trim, and Qwen's looks for this at the start
TAG = r"<[^<>\s]+>|\[/?[A-Za-z_]+\]"


@dataclass(frozen=True)
class Written:
    format: str
    text: str
    turns: dict[int, range]  # the characters of each assistant message, by its index


class TurnFinder:
    def __init__(self, template: Template) -> None:
        self._template, self._tag = template, re.compile("|".join(filter(None, (re.escape(template.end), TAG))))
        ask, _ = one = exchange()
        two = template.render([*one, *one])
        self.tags = set(self._tag.findall(two))
        bare, prompted = (_after(ASK, template.render([ask], prompt=prompt)) for prompt in (False, True))
        opening = _after(ASK, two).partition(ANSWER)[0]
        # An old template may not know of generation prompts.
        self.lacking_prompt = opening[len(bare) :].rstrip(" ") if prompted == bare and opening.startswith(bare) else ""
        self._header = opening[
            self._shared(bare, opening) : self._shared(prompted + self.lacking_prompt, opening)
        ].strip()
        self._between = _after(ANSWER, two).partition(ASK)[0]
        closing = _after(ANSWER, template.render(one))
        if (
            not self._header
            and (onward := self._tag.split(closing, 1)[-1].strip())
            and prompted.strip().endswith(onward)
        ):
            self._header = onward  # this template prompts for an answer whether it is asked to or not
        self.ends = self._find_ends(closing.partition(self._header)[0] if self._header else closing)
        self._end = re.compile("|".join(map(re.escape, self.ends)) or "(?!)")

    def write(self, chat: Chat) -> Written:
        marked = [_marked(message, index) for index, message in enumerate(chat.messages)]
        pieces = MARK.split(self._template.render(marked, chat.tools))
        text, marks = pieces[0], {}
        for index, piece in zip(pieces[1::2], pieces[2::2], strict=True):
            marks[int(index)] = len(text)
            text += piece
        self._check(chat, text, marks)
        turns: dict[int, range] = {}
        for is_assistant, group in groupby(range(len(marked)), lambda index: marked[index]["role"] == "assistant"):
            if is_assistant:
                indices = list(group)
                mark = marks.get(indices[0] - 1)
                limit = min((other for other in marks.values() if mark is None or other > mark), default=None)
                start = self._start(marked[: indices[0]], chat.tools, text[:limit], mark)
                if (stop := self._stop(text, start, limit)) is None:  # or the model would never learn to stop
                    text = text[:start] + text[start:].rstrip() + self._template.end
                turns |= self._apart(indices, text, range(start, stop or len(text)))
        return Written(self._template.format, text, turns)

    def _find_ends(self, closing: str) -> list[str]:
        """From what follows an answer, or a call, at the end of a chat and in its middle."""
        last, inner = self._tag.findall(closing), self._tag.findall(self._between)
        ends = last[-1:] if last and self._between.startswith(closing.rstrip()) else [*last[:1], *inner[:1]]
        self.inner_end = (
            inner[0] if last and ends[-1] != last[0] and len(ends) == 2 else None
        )  # gpt-oss goes on after it
        chat = self._template.adapt(calling(), note=lambda _: None)
        if "tool_calls" in chat.messages[-3]:
            closing = _after(VALUE, self._template.render(chat.messages[:-2], chat.tools))
            onward = _after(VALUE, self._template.render(chat.messages, chat.tools)).partition(RESULT)[0]
            if not set(ends) & set(tags := self._tag.findall(closing)):
                # Where a turn has no token of its own, the one that opens the next is what stops the model.
                ends += tags[-1:] if last else self._tag.findall(onward[self._shared(closing, onward) :])[:1]
        return list(dict.fromkeys(ends))

    def _check(self, chat: Chat, text: str, marks: dict[int, int]) -> None:
        others = {index: each for index, each in enumerate(chat.messages) if each["role"] != "assistant"}
        for index, message in others.items():
            if index not in marks and message["content"].strip():
                raise BadRow("refused by the template", f"the chat template leaves out a {message['role']} message.")
        # With an empty message the two may differ, as a template may pass over that.
        if all(each["content"] for each in others.values()) and text != self._template.render(
            chat.messages, chat.tools
        ):
            raise _lost()

    def _start(self, before: list[Row], tools: list[Row], text: str, mark: int | None) -> int:
        if mark is None:
            if not self._header or self._header not in text:
                raise _lost()
            return re.compile(rf"{re.escape(self._header)}\n*").search(text).end()  # type: ignore[union-attr]
        # From the user's last turn on is enough, and keeps the work on a long chat from growing with its square.
        asked = next((index for index in reversed(range(len(before))) if before[index]["role"] == "user"), 0)
        prompt = self._template.render(before[asked:], tools, prompt=True) + self.lacking_prompt
        tail = MARK.sub("", _after(f"zq{len(before) - 1}mark", prompt))
        shared = self._shared(tail, text[mark : mark + len(tail)])
        if not tail or (self._header and self._header in tail[shared:] and self._header in text[mark + shared :]):
            raise _lost()
        return mark + shared

    def _stop(self, text: str, start: int, limit: int | None) -> int | None:
        if ends := list(self._end.finditer(text, start, len(text) if limit is None else limit)):
            return ends[-1].end()
        return limit and start + len(text[start:limit].removesuffix(self._between))

    def _apart(self, indices: list[int], text: str, span: range) -> dict[int, range]:
        """Several assistant messages in a row, without the headers between them."""
        joint = re.compile(rf"(?:{self._end.pattern})(\s*{re.escape(self._header)}\n*)")
        gaps = [match.span(1) for match in joint.finditer(text, span.start, span.stop)] if indices[1:] else []
        if len(gaps) != len(indices) - 1:
            return dict.fromkeys(indices, span)
        edges = [span.start, *(edge for gap in gaps for edge in gap), span.stop]
        return dict(zip(indices, map(range, edges[::2], edges[1::2]), strict=True))

    def _shared(self, one: str, other: str) -> int:
        """How long they start alike, without going part of the way into a tag."""
        length = len(one) if other.startswith(one) else shared_length(one, other)
        cut = (tag.start() for tag in self._tag.finditer(one, max(0, length - 64)) if tag.start() < length < tag.end())
        return next(cut, length)


def _marked(message: Row, index: int) -> Row:
    content = message["content"]
    if message["role"] == "assistant" or (message["role"] == "system" and not content and not index):
        return message
    at = BEFORE_MARK.match(content).end()  # type: ignore[union-attr]
    return message | {"content": f"{content[:at]}zq{index}mark{content[at:]}"}


def _after(word: str, text: str) -> str:
    return text.partition(word)[2]


def _lost() -> BadRow:
    return BadRow("refused by the template", "the assistant's turns cannot be told apart in what the template writes.")
