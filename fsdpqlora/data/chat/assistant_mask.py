"""Writes a chat as documents in which each trained answer follows exactly the prompt that a server builds for it.

That prompt is the template, on the earlier turns, with the generation prompt. A document goes on for as long as the
next prompt begins with all that it holds. Where the template rewrites an earlier turn, a new document starts.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fsdpqlora.data.chat.answers import AnswerFormat
from fsdpqlora.data.chat.chat_template import ChatTemplate
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.readers.rows import MAX_MESSAGES, BadRow, Row

AS_TEXT = "\ufdd0"  # a noncharacter. It stands inside a token's spelling that is to be tokenized as plain text
WINDOW = 32  # messages. In a longer chat, prompts leave out its start, or the work would grow with its square


class Segment(NamedTuple):
    text: str
    is_target: bool


@dataclass(frozen=True)
class RenderedChat:
    format: str
    documents: list[list[Segment]]
    modes: list[Row]  # the template's kwargs, for each trained turn


class _Turn(NamedTuple):
    at: int  # among the messages
    kwargs: Row
    target: str


class TurnWriter:
    def __init__(
        self, template: ChatTemplate, answers: AnswerFormat, stops: Collection[str], fits: Callable[[str], bool]
    ):
        """Takes the tokens that the model also `stops` at. `fits` says whether a prompt leaves room in the context."""
        self._template = template
        self._answers = answers
        self._fits = fits
        tokens = sorted({*answers.turn_tokens, *stops} - {""}, key=len, reverse=True)
        self._turn_token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def write(self, chat: Chat, trained: list[int]) -> RenderedChat:
        chat = self._as_text(chat)
        spelled = list(map(self._template.spell, chat.messages))
        turns = [self._turn(chat, index) for index in trained]
        turns = [turn for turn in turns if self._can_be_asked(chat, spelled, turn)]
        if not turns:
            return RenderedChat(self._template.format, [], [])
        self._check_nothing_is_left_out(chat, turns[-1])
        documents = self._documents(chat, spelled, turns, WINDOW) or self._documents(chat, spelled, turns, MAX_MESSAGES)
        documents[-1] += self._rest(chat, spelled, turns[-1], documents[-1])
        return RenderedChat(self._template.format, documents, [turn.kwargs for turn in turns])

    def write_whole(self, chat: Chat) -> RenderedChat:
        """Writes one document of the template's own text, all of it targets, as TRL does."""
        chat = self._as_text(chat)
        text = self._template.render(list(map(self._template.spell, chat.messages)), chat.tools, chat.kwargs)
        return RenderedChat(self._template.format, [[Segment(text, True)]], [chat.kwargs])

    def prompt(self, chat: Chat) -> str:
        chat = self._as_text(chat)
        return self._template.render(list(map(self._template.spell, chat.messages)), chat.tools, chat.kwargs, True)

    def _turn(self, chat: Chat, index: int) -> _Turn:
        message = chat.messages[index]
        kwargs = self._template.mode(thinks=bool(message.get("reasoning", "").strip())) | chat.kwargs
        after_result = index > 0 and chat.messages[index - 1]["role"] == "tool"
        return _Turn(index, kwargs, self._answers.target(message, kwargs, after_result))

    def _can_be_asked(self, chat: Chat, spelled: list[Row], turn: _Turn) -> bool:
        """Returns whether the template has a prompt for this turn. A greeting that opens a chat may have none."""
        if any(chat.messages[index]["role"] == "user" for index in range(turn.at)):
            return True
        try:
            return bool(self._template.render(spelled[: turn.at], chat.tools, turn.kwargs, prompt=True))
        except BadRow:
            return False

    def _documents(self, chat: Chat, spelled: list[Row], turns: list[_Turn], window: int) -> list[list[Segment]]:
        """Returns the documents, or none at all if leaving out the chat's start has changed a prompt."""
        system = spelled[:1] if spelled[0]["role"] == "system" else []

        def prompt_of(turn: _Turn, start: int) -> str:
            history = system + spelled[start : turn.at] if start else spelled[: turn.at]
            return self._template.render(history, chat.tools, turn.kwargs, prompt=True)

        def is_exact(document: list[Segment], last: _Turn) -> bool:
            return not start or is_cut or _text_of(document) == prompt_of(last, 0) + last.target

        documents: list[list[Segment]] = []
        start = 0
        written = ""
        is_cut = False
        last = turns[0]
        for turn in turns:
            if documents and turn.at - start > window:
                start = next((at for at in range(last.at, start, -1) if spelled[at]["role"] == "user"), start)
                written = prompt_of(last, start) + last.target
            prompt = prompt_of(turn, start)
            if documents and prompt.startswith(written):
                documents[-1] += [Segment(prompt[len(written) :], False), Segment(turn.target, True)]
            elif is_cut:  # and only counted as lost
                documents[-1].append(Segment(turn.target, True))
            elif documents and len(documents[-1]) > 2 and not is_exact(documents[-1], last):
                return []
            else:
                prompt = prompt_of(turn, 0) if start else prompt
                start = 0
                documents.append([Segment(prompt, False), Segment(turn.target, True)])
                is_cut = turn.at > window and not self._fits(prompt)
            written = prompt + turn.target
            last = turn
        return documents if is_exact(documents[-1], last) else []

    def _rest(self, chat: Chat, spelled: list[Row], last: _Turn, document: list[Segment]) -> list[Segment]:
        """Returns what the template writes after the last target, so that the document is its whole chat where it can
        be.
        """
        try:
            whole = self._template.render(spelled, chat.tools, last.kwargs)
        except BadRow:
            return []
        text = _text_of(document)
        return [Segment(whole[len(text) :], False)] if whole.startswith(text) else []

    def _check_nothing_is_left_out(self, chat: Chat, last: _Turn) -> None:
        messages = chat.messages[: last.at]
        roles = "".join(message["role"][0] for message in messages)
        if re.fullmatch("s?u(au)*", roles):  # which the template was tried on
            return
        marks = {at: f"zq{at}mark" for at, each in enumerate(messages) if roles[at] != "a" and each["content"].strip()}
        marked = [each | {"content": each["content"] + marks.get(at, "")} for at, each in enumerate(messages)]
        prompt = self._template.render(list(map(self._template.spell, marked)), chat.tools, last.kwargs, prompt=True)
        shown = set(re.findall(r"zq\d+mark", prompt))
        for at, mark in marks.items():
            if mark not in shown:
                role = messages[at]["role"]
                raise BadRow("refused by the template", f"the chat template leaves out a {role} message.")

    def _as_text(self, chat: Chat) -> Chat:
        """Escapes turn tokens in the messages, which could otherwise stop the model in mid-sentence or forge a turn."""

        def parted(token: re.Match[str]) -> str:
            word = re.search(r"(?<=.)\w", token[0])
            at = word.start() if word else 1
            return token[0][:at] + AS_TEXT + token[0][at:]

        def inside(value: Any) -> Any:
            if isinstance(value, dict):
                return {inside(key): inside(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(inside, value))
            return self._turn_token.sub(parted, value) if isinstance(value, str) else value

        return replace(chat, messages=inside(chat.messages), tools=inside(chat.tools))


def _text_of(document: list[Segment]) -> str:
    return "".join(piece.text for piece in document)
