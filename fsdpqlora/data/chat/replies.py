"""Reads generated text back into reasoning, content and tool calls, in the form in which training wrote them.

transformers' `parse_response` needs a schema that most tokenizers lack, and knows nothing of our fallback for calls.
So the markup around calls is taken from probe answers, which training's own code renders.
"""

import re
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from fsdpqlora.data.chat.answers import AnswerFormat, after_markup, may_become, without_partial
from fsdpqlora.data.chat.call_syntax import NOT_PARSED, PROBE, Parser, expect, find_parser, loosely, probe_spans
from fsdpqlora.data.chat.chat_template import ANSWER, NAME, THOUGHT, ChatTemplate, probe_chat, probe_tool_chat
from fsdpqlora.data.chat.fallbacks import adapt_chat
from fsdpqlora.data.chat.messages import read_chat
from fsdpqlora.data.readers.rows import BadRow, Row

# gpt-oss was trained on another header than its template writes, and a fine-tuned model may use either.
HARMONY_HEADERS = (
    f" to=functions.{NAME}<|channel|>commentary json",
    f"<|channel|>commentary to=functions.{NAME} <|constrain|>json",
)


class Reply(NamedTuple):
    reasoning: str
    content: str
    tool_calls: list[Row]  # each has a name and a dictionary of arguments


class _Samples(NamedTuple):
    """Holds probe answers with calls, as `AnswerFormat.read` returns their text."""

    alone: list[str]  # without and with reasoning
    with_text: list[str]
    two_calls: str


class ReplyReader:
    def __init__(self, template: ChatTemplate, answers: AnswerFormat) -> None:
        self._template = template
        self._answers = answers

    def read(self, written: str, kwargs: Row, tools: list[Row], is_whole: bool, after_result: bool = False) -> Reply:
        """Reads generated text, given without its stop token. `after_result` says that it follows a tool's result.

        While the text streams, the reasoning and the content only grow, and the calls wait until it is whole.
        A call that does not parse stays in the content.
        """
        if is_whole and self._answers.is_still_thinking(written, kwargs, after_result):
            return Reply(written.strip(), "", [])  # it has been streamed as reasoning
        reasoning, text = self._answers.read(written, kwargs, is_whole, after_result)
        if not tools or not self._formats:
            return Reply(reasoning, text, [])
        for lead in self._formats[0].text_leads:
            if not is_whole and may_become(lead, text):
                return Reply(reasoning, "", [])
            if (rest := after_markup(lead, text)) is not None:
                text = rest
                break
        if not is_whole:
            return Reply(reasoning, min((each.before_calls(text) for each in self._formats), key=len).rstrip(), [])
        parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
        for each in self._formats:
            content, calls = each.split(text, parameters)
            if calls:
                return Reply(reasoning, content, calls)
        return Reply(reasoning, text, [])

    @cached_property
    def reads_calls(self) -> bool:
        """Returns whether a probe call reads back exactly as training wrote it."""
        if not self._formats:
            return False
        reply = self.read(self._written([PROBE]), self._template.mode(False), probe_tool_chat().tools, is_whole=True)
        return reply == Reply("", "", [PROBE])

    @cached_property
    def _formats(self) -> list["_CallFormat"]:
        try:
            first = self._samples(after_result=False)
            # DeepSeek-V3's template leaves out a tag before any call but a chat's first.
            later = self._samples(after_result=self._template.call_style is not None)
        except BadRow:
            return []
        variants = [first] if later == first else [first, later]
        if HARMONY_HEADERS[0] in first.alone[0]:
            alone, with_text = ([text.replace(*HARMONY_HEADERS) for text in texts] for texts in first[:2])
            variants.append(_Samples(alone, with_text, ""))
        return [_CallFormat(parser, samples) for samples in variants if (parser := find_parser(samples.alone[0]))]

    def _samples(self, after_result: bool) -> _Samples:
        def sample(calls: list[Row], content: str = "", reasoning: str = "") -> str:
            written = self._written(calls, content, reasoning, after_result)
            return self._answers.read(written, self._template.mode(bool(reasoning)), True, after_result)[1]

        alone, with_text = ([sample([PROBE], text, reasoning) for reasoning in ("", THOUGHT)] for text in ("", ANSWER))
        return _Samples(alone, with_text, sample([PROBE, PROBE]))

    def _written(self, calls: list[Row], content: str = "", reasoning: str = "", after_result: bool = False) -> str:
        """Returns training's target for an answer, without its stop token."""
        answer = {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": calls}
        chat = adapt_chat(self._template, read_chat([probe_chat()[0], answer]), lambda note: None)
        target = self._answers.target(chat.messages[1], self._template.mode(bool(reasoning)), after_result)
        return next((target.removesuffix(stop) for stop in self._answers.stops if target.endswith(stop)), target)


class _CallFormat:
    """Finds groups of calls in a text. A group is an opener, calls with a separator between them, and a closer."""

    def __init__(self, parser: Parser, samples: _Samples) -> None:
        self._parser = parser
        first = samples.alone[0]
        start, end = probe_spans(parser, first)[0]
        self._closer = re.compile(rf"\s*{loosely(first[end:])}")
        two = probe_spans(parser, samples.two_calls)
        between = samples.two_calls[two[0][1] : two[1][0]] if len(two) > 1 else None
        self._separator = re.compile("(?!)" if between is None else rf"\s*{loosely(between)}\s*")
        alone, with_text = (
            [text[: span[0]] for text in texts for span in probe_spans(parser, text)]
            for texts in (samples.alone, samples.with_text)
        )
        self.text_leads = [lead for text in with_text if ANSWER in text and (lead := text.partition(ANSWER)[0].strip())]
        anywhere = {text.rpartition(ANSWER)[2].strip() for text in with_text}
        at_the_start = {text.strip() for text in alone} - anywhere
        # Llama's calls have no opener, so they are known by their first word.
        self._is_bare = "" in anywhere | at_the_start
        first_word = first[start:].partition(NAME)[0].partition(":")[0]
        patterns = [loosely(opener) or f"(?={re.escape(first_word)})" for opener in sorted(anywhere)]
        patterns += [rf"\A\s*{loosely(opener)}" for opener in sorted(at_the_start)]
        self._opener = re.compile(rf"(?:{'|'.join(patterns)})\s*")
        self._signs, self._signs_at_the_start = (
            {"".join(opener.partition(NAME)[0].split()[:1]) or first_word for opener in openers}
            for openers in (anywhere, at_the_start)
        )

    def before_calls(self, text: str) -> str:
        """Returns the start of a growing text that cannot become part of a call."""
        if any(may_become(sign, text) or text.lstrip().startswith(sign) for sign in self._signs_at_the_start):
            return ""
        heads = (text.partition(sign)[0] if sign in text else without_partial(sign, text) for sign in self._signs)
        return min(heads, key=len, default=text)

    def split(self, text: str, parameters: Row) -> tuple[str, list[Row]]:
        """Returns the text around the calls that parse, and those calls."""
        pieces: list[str] = []
        calls: list[Row] = []
        at = 0
        for opener in self._opener.finditer(text):
            if opener.start() >= at:
                with suppress(*NOT_PARSED):
                    group, end = self._group(text, opener.end(), parameters)
                    pieces.append(text[at : opener.start()])
                    calls += group
                    at = end
        head, *others = *pieces, text[at:]
        return "\n".join(filter(None, (head.rstrip(), *map(str.strip, others)))), calls

    def _group(self, text: str, at: int, parameters: Row) -> tuple[list[Row], int]:
        """Reads calls up to the last one that parses and has a closer after it."""
        call, at = self._parser(text, at, parameters)
        if self._is_bare and call["name"] not in parameters:
            raise ValueError("this is an answer in JSON")
        found = [(call, at)]
        with suppress(*NOT_PARSED):
            while True:
                found.append(self._parser(text, expect(self._separator, text, found[-1][1]).end(), parameters))
        while len(found) > 1 and not self._closer.match(text, found[-1][1]):
            found.pop()
        return [call for call, _ in found], expect(self._closer, text, found[-1][1]).end()
