"""Renders a chat as sequences in which each trained answer follows exactly the prompt that a server would build.

That prompt is the template applied to the earlier turns, with the generation prompt. A sequence continues while the
next prompt starts with all of its text. If the template rewrites an earlier turn, a new sequence starts.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fsdpqlora.data.chat.answers import AnswerFormat
from fsdpqlora.data.chat.chat_template import ChatTemplate
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.readers.rows import MAX_MESSAGES, BadRow, Row

AS_TEXT = "\ufdd0"  # a noncharacter, inserted into a special token's text so that it is tokenized as plain text
WINDOW = 32  # messages. Prompts in a longer chat omit its start, which avoids quadratic work


class Segment(NamedTuple):
    text: str
    is_target: bool


@dataclass(frozen=True)
class RenderedChat:
    format: str
    documents: list[list[Segment]]
    modes: list[Row]  # the template's kwargs, for each trained turn


class _Turn(NamedTuple):
    at: int  # the index of its message
    kwargs: Row
    target: str


class TurnWriter:
    def __init__(
        self, template: ChatTemplate, answers: AnswerFormat, stops: Collection[str], fits: Callable[[str], bool]
    ):
        """`stops` are the model's other stop tokens. `fits` says whether a prompt leaves room in the context."""
        self._template = template
        self._answers = answers
        self._fits = fits
        tokens = sorted({*answers.turn_tokens, *stops} - {""}, key=len, reverse=True)
        self._turn_token = re.compile("|".join(map(re.escape, tokens)) or "(?!)")

    def write(self, chat: Chat, trained: list[int]) -> RenderedChat:
        chat = self._escape_turn_tokens(chat)
        spelled = list(map(self._template.spell, chat.messages))
        turns = [self._turn(chat, index) for index in trained]
        turns = [turn for turn in turns if self._has_prompt(chat, spelled, turn)]
        if not turns:
            return RenderedChat(self._template.format, [], [])
        self._check_all_messages_rendered(chat, turns[-1])
        documents = self._documents(chat, spelled, turns, WINDOW) or self._documents(chat, spelled, turns, MAX_MESSAGES)
        documents[-1] += self._trailing_text(chat, spelled, turns[-1], documents[-1])
        return RenderedChat(self._template.format, documents, [turn.kwargs for turn in turns])

    def write_whole(self, chat: Chat) -> RenderedChat:
        """Renders the whole chat as one sequence in which every token is a target, as TRL does."""
        chat = self._escape_turn_tokens(chat)
        text = self._template.render(list(map(self._template.spell, chat.messages)), chat.tools, chat.kwargs)
        return RenderedChat(self._template.format, [[Segment(text, True)]], [chat.kwargs])

    def prompt(self, chat: Chat) -> str:
        chat = self._escape_turn_tokens(chat)
        return self._template.render(list(map(self._template.spell, chat.messages)), chat.tools, chat.kwargs, True)

    def _turn(self, chat: Chat, index: int) -> _Turn:
        message = chat.messages[index]
        kwargs = self._template.mode(thinks=bool(message.get("reasoning", "").strip())) | chat.kwargs
        after_result = index > 0 and chat.messages[index - 1]["role"] == "tool"
        return _Turn(index, kwargs, self._answers.target(message, kwargs, after_result))

    def _has_prompt(self, chat: Chat, spelled: list[Row], turn: _Turn) -> bool:
        """Returns whether the template has a prompt for this turn. A greeting that opens a chat may have none."""
        if any(chat.messages[index]["role"] == "user" for index in range(turn.at)):
            return True
        try:
            return bool(self._template.render(spelled[: turn.at], chat.tools, turn.kwargs, prompt=True))
        except BadRow:
            return False

    def _documents(self, chat: Chat, spelled: list[Row], turns: list[_Turn], window: int) -> list[list[Segment]]:
        """Returns the sequences, or an empty list if omitting the chat's start changed a prompt."""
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
            elif is_cut:  # the turn lies past the context length, and is kept only to count its lost targets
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

    def _trailing_text(self, chat: Chat, spelled: list[Row], last: _Turn, document: list[Segment]) -> list[Segment]:
        """Returns the template's text after the last target, if the rendered chat continues this sequence."""
        try:
            whole = self._template.render(spelled, chat.tools, last.kwargs)
        except BadRow:
            return []
        text = _text_of(document)
        return [Segment(whole[len(text) :], False)] if whole.startswith(text) else []

    def _check_all_messages_rendered(self, chat: Chat, last: _Turn) -> None:
        messages = chat.messages[: last.at]
        roles = "".join(message["role"][0] for message in messages)
        if re.fullmatch("s?u(au)*", roles):  # the probe chats have already tested this order of roles
            return
        marks = {at: f"zq{at}mark" for at, each in enumerate(messages) if roles[at] != "a" and each["content"].strip()}
        marked = [each | {"content": each["content"] + marks.get(at, "")} for at, each in enumerate(messages)]
        prompt = self._template.render(list(map(self._template.spell, marked)), chat.tools, last.kwargs, prompt=True)
        shown = set(re.findall(r"zq\d+mark", prompt))
        for at, mark in marks.items():
            if mark not in shown:
                role = messages[at]["role"]
                raise BadRow("refused by the template", f"the chat template leaves out a {role} message.")

    def _escape_turn_tokens(self, chat: Chat) -> Chat:
        """Escapes turn tokens in the messages, which could otherwise stop the model in mid-sentence or forge a turn.

        In a chat with images, the same goes for the tokens that stand for an image.
        """
        tokens = self._turn_token
        if image := next((image for message in chat.messages for image in message.get("images", ())), None):
            own = (image.expansion.template_token, image.expansion.placeholder)
            tokens = re.compile("|".join([*map(re.escape, own), tokens.pattern]))

        def escape_token(token: re.Match[str]) -> str:
            word = re.search(r"(?<=.)\w", token[0])
            at = word.start() if word else 1
            return token[0][:at] + AS_TEXT + token[0][at:]

        def escape(value: Any) -> Any:
            if isinstance(value, dict):
                return {escape(key): escape(item) for key, item in value.items()}
            if isinstance(value, list):
                return list(map(escape, value))
            return tokens.sub(escape_token, value) if isinstance(value, str) else value

        return replace(chat, messages=escape(chat.messages), tools=escape(chat.tools))


def _text_of(document: list[Segment]) -> str:
    return "".join(piece.text for piece in document)
