"""Works out the text that a model should generate after the generation prompt, and parses generated text back.

Templates are designed to render prompts, so a rendered answer may not continue its generation prompt. The template may
drop the reasoning, omit a thinking tag that the prompt opened, or end with a token that does not stop generation. Each
answer is therefore rendered after a short probe chat, and assembled from its parts if it does not continue the prompt.
"""

import json
import re
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import NamedTuple

from fsdpqlora.data.chat.chat_template import (
    ANSWER,
    ASK,
    RESULT,
    SYSTEM,
    THOUGHT,
    VALUE,
    ChatTemplate,
    probe_chat,
    probe_tool_chat,
)
from fsdpqlora.data.readers.rows import BadRow, Row, shared_length

TAG = r"<[^<>\s]+>|\[/?[A-Za-z_]+\]"
# Unicode noncharacters never occur in text. Two show whether a template keeps a part, and one hides a tag from it.
REASONING_MARK = "\ufdd1"
TEXT_MARK = "\ufdd2"
TAG_BREAKER = "\ufdd3"
MARKS = dict.fromkeys(map(ord, (REASONING_MARK, TEXT_MARK, TAG_BREAKER)))
FRAME_CACHE_SIZE = 256


class _Frame(NamedTuple):
    """Holds a probe chat that awaits an answer. `prompt` and `lead` are the rendered text after `last_word`."""

    history: list[Row]
    last_word: str
    kwargs: Row
    prompt: str
    lead: str  # the markup before an answer that has no reasoning


class _Markup(NamedTuple):
    """Holds what a model writes around its reasoning and its text."""

    lead: str  # before text that follows no reasoning
    closing: str  # between the text and the stop token
    opener: str | None  # before the reasoning, or None if the model may not think
    end: str  # the tag that ends the reasoning
    lead_after_end: str


class AnswerFormat:
    def __init__(self, template: ChatTemplate, added_tokens: Collection[str]) -> None:
        self._template = template
        self._tokens = {*added_tokens, template.end}
        self._tag = re.compile("|".join(filter(None, (re.escape(template.end), TAG))))
        self._tools = probe_tool_chat().tools
        self._frame = lru_cache(FRAME_CACHE_SIZE)(self._make_frame)
        self._markup = lru_cache(FRAME_CACHE_SIZE)(self._make_markup)

    def target(self, message: Row, kwargs: Row, after_result: bool = False) -> str:
        """Returns what the model should write: reasoning, text, calls and a token that stops generation."""
        frame = self._frame(json.dumps(kwargs, default=str), after_result)
        reasoning = message.get("reasoning", "") if self.may_think(kwargs) else ""
        text = re.sub("(?<=<)(?=/?think>)", TAG_BREAKER, message["content"])
        bare: Row = {key: message[key] for key in ("role", "tool_calls") if key in message}
        bare["content"] = _marked(text, TEXT_MARK)
        whole = message | bare | {"reasoning": _marked(reasoning, REASONING_MARK)} if reasoning.strip() else bare
        written = self._render_answer(frame, whole)
        if written.startswith(frame.prompt) and (whole is bare or REASONING_MARK in written):
            thought = ""
            body = written[len(frame.prompt) :]
        else:
            written = written if whole is bare else self._render_answer(frame, bare)
            thought = self._reasoning_block(frame, reasoning.strip())
            body = written[self._common_length(frame.lead, written) :]
        if text.strip() and TEXT_MARK not in body:
            if "tool_calls" not in message:
                raise BadRow("refused by the template", "the chat template leaves out what the assistant wrote.")
            body = f"{text.strip()}\n{body}"
        answer_end, call_end = self._ends
        end = call_end if "tool_calls" in message else answer_end
        return self._with_stop_token((thought + body).translate(MARKS), end)

    def may_think(self, kwargs: Row) -> bool:
        off = self._template.mode(False)
        if off and off.items() <= kwargs.items():
            return False
        prompt = self._frame(json.dumps(kwargs, default=str), False).prompt
        return not prompt.rstrip().endswith(self._template.reasoning_form[1].strip() or TAG_BREAKER)

    @property
    def ends(self) -> list[str]:
        """Returns the tags that end an answer and a tool call. A tag need not be a single token."""
        return list(dict.fromkeys(self._ends))

    @cached_property
    def stops(self) -> list[str]:
        return list(dict.fromkeys(end if end in self._tokens else self._template.end for end in self._ends))

    @cached_property
    def turn_tokens(self) -> set[str]:
        """Returns the tokens that open or end a turn."""
        chats = [{"role": "system", "content": SYSTEM}, *probe_chat()], probe_chat() * 2
        tags = set(self._tag.findall("".join(self._template.try_render(chat) for chat in chats)))
        if self._template.call_style is not None:
            chat = probe_tool_chat()
            call, whole = (
                self._template.try_render(chat.messages[:stop], chat.tools).partition(VALUE)[2] for stop in (2, 4)
            )
            # Hermes' data has its results in <tool_response> tags on purpose.
            tags |= set(self._tag.findall(whole)) - {*self._tag.findall(call), "<tool_response>", "</tool_response>"}
        around_reasoning = {tag for tag in tags if "think" in tag.lower()}
        return (tags - around_reasoning | set(self.stops)) & self._tokens

    def read(self, written: str, kwargs: Row, is_whole: bool, after_result: bool = False) -> tuple[str, str]:
        """Splits generated text, given without its stop token, into the reasoning and the answer.

        While text is still streaming (`is_whole` is false), anything that may turn out to be markup is held back.
        """
        lead, closing, opener, end, lead_after_end = self._markup(json.dumps(kwargs, default=str), after_result)
        reasoning = ""
        if opener is not None and (thought := after_markup(opener, written)) is not None:
            if end in thought or opener.strip() or not is_whole:
                reasoning, has_ended, written = thought.partition(end)
                reasoning = reasoning if has_ended or is_whole else without_partial(end, reasoning)
                lead = lead_after_end
        elif opener is not None and not is_whole and may_become(opener, written):
            return "", ""
        if not is_whole and may_become(lead, written):
            return reasoning.strip(), ""
        text = after_markup(lead, written) if lead else None
        text = written if text is None else text
        return reasoning.strip(), text.removesuffix(closing) if is_whole else without_partial(closing, text)

    def is_still_thinking(self, written: str, kwargs: Row, after_result: bool = False) -> bool:
        """Returns whether the prompt opened reasoning that the text has not ended."""
        markup = self._markup(json.dumps(kwargs, default=str), after_result)
        return markup.opener is not None and not markup.opener.strip() and markup.end not in written

    def _make_markup(self, kwargs: str, after_result: bool) -> _Markup:
        answers = probe_chat()[1], probe_chat(reasoning=THOUGHT)[1]
        plain, thinking = (self.target(answer, json.loads(kwargs), after_result) for answer in answers)
        lead, _, closing = plain.partition(ANSWER)
        opener, has_thought, closer = thinking.partition(ANSWER)[0].partition(THOUGHT)
        end = next(iter(self._tag.findall(closer)), closer)
        lead_after_end = closer.partition(end)[2] if end else ""
        return _Markup(lead, closing.removesuffix(self.stops[0]), opener if has_thought else None, end, lead_after_end)

    def _make_frame(self, kwargs: str, after_result: bool) -> _Frame:
        messages, last_word = (probe_tool_chat().messages[:-1], RESULT) if after_result else (probe_chat()[:1], ASK)
        history = list(map(self._template.spell, messages))
        frame = _Frame(history, last_word, json.loads(kwargs), "", "")
        prompt = self._template.render(history, self._tools if after_result else [], frame.kwargs, prompt=True)
        lead = self._render_answer(frame, probe_chat()[1]).partition(ANSWER)[0]
        return frame._replace(prompt=prompt.partition(last_word)[2], lead=lead)

    def _render_answer(self, frame: _Frame, message: Row) -> str:
        tools = self._tools if frame.last_word == RESULT or "tool_calls" in message else []
        text = self._template.render([*frame.history, self._template.spell(message)], tools, frame.kwargs)
        return text.partition(frame.last_word)[2]

    def _reasoning_block(self, frame: _Frame, reasoning: str) -> str:
        """Returns the reasoning and markup between the prompt and the answer's text."""
        opener, closer = self._template.reasoning_form
        if not self._template.writes_reasoning and closer.strip() in frame.lead:
            closer = frame.lead[frame.lead.rindex(closer.strip()) :]
        if frame.prompt.rstrip().endswith(opener.strip()):
            return reasoning + closer
        gap = frame.lead[len(frame.prompt) :] if frame.lead.startswith(frame.prompt) else ""
        return gap + (opener + reasoning + closer if reasoning else "")

    def _with_stop_token(self, text: str, end: str) -> str:
        before, found, _ = text.rpartition(end)
        text = (before if found else text.rstrip()) + end
        return text if end in self._tokens else text + self._template.end

    @cached_property
    def _ends(self) -> tuple[str, str]:
        """Returns the tag that ends an answer, and the one that ends a call."""
        try_render = self._template.try_render
        closing = try_render(probe_chat()).partition(ANSWER)[2]
        between = try_render(probe_chat() * 2).partition(ANSWER)[2].partition(ASK)[0]
        always_prompts = try_render(probe_chat()[:1]) == try_render(probe_chat()[:1], prompt=True)
        tags = self._tag.findall(closing)
        in_both = self._tag.findall(closing[: self._common_length(closing, between)])
        if self._template.end in in_both:
            end = self._template.end
        elif tags:
            end = in_both[-1] if in_both and not always_prompts else tags[0]
        else:
            end = self._opening_token(between)
        if self._template.call_style is None:
            return end, end
        chat = probe_tool_chat()
        closing, onward = (try_render(chat.messages[:stop], chat.tools).partition(VALUE)[2] for stop in (2, 4))
        if end in closing:
            return end, end
        if tags and (call_tags := self._tag.findall(closing)):
            return end, call_tags[-1]
        return end, self._opening_token(onward[self._common_length(closing, onward) :])

    def _opening_token(self, next_turn: str) -> str:
        """Returns the token that opens the next turn. It stops a model, such as GLM, whose turns have no end token."""
        found = self._tag.match(next_turn.lstrip())
        return found[0] if found and found[0] in self._tokens else self._template.end

    def _common_length(self, one: str, other: str) -> int:
        """Returns the length of the common prefix of two texts, shortened so that it does not end inside a tag."""
        length = len(one) if other.startswith(one) else shared_length(one, other)
        cut = (tag.start() for tag in self._tag.finditer(one, max(0, length - 64)) if tag.start() < length < tag.end())
        return next(cut, length)


def _marked(text: str, mark: str) -> str:
    """Appends the mark, but before any spaces at the end, which a template may trim."""
    stripped = text.rstrip()
    return stripped + mark + text[len(stripped) :] if stripped else text


def after_markup(markup: str, text: str) -> str | None:
    """Returns the text after a leading `markup`, ignoring whitespace, or None if the markup is not there."""
    found = re.match(r"\s*".join(["", *map(re.escape, markup.split()), ""]), text)
    return text[found.end() :] if found else None


def may_become(markup: str, text: str) -> bool:
    """Returns whether the text is a prefix of `markup`, ignoring whitespace."""
    return "".join(markup.split()).startswith("".join(text.split(maxsplit=len(markup))))


def without_partial(markup: str, text: str) -> str:
    """Removes the longest end of the text that is a prefix of `markup`."""
    starts = range(max(0, len(text) - len(markup)), len(text))
    return next((text[:start] for start in starts if markup.startswith(text[start:])), text)
