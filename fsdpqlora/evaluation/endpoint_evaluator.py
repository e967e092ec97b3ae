"""Scores a server's answers. It gets chats as messages, so that its own chat template is scored too."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from fsdpqlora.config.objectives import trains_on_prompts
from fsdpqlora.config.sections import DataConfig
from fsdpqlora.data.chat.messages import Chat
from fsdpqlora.data.columns.named_columns import check_flags_found_columns
from fsdpqlora.data.document import Side
from fsdpqlora.data.encode import Origin
from fsdpqlora.data.formats.examples import NO_ANSWER, Example, Pair, Preference, SkippedRow
from fsdpqlora.data.images.image import Expansion, Image
from fsdpqlora.data.images.marks import IMAGE_MARK, content_parts
from fsdpqlora.data.images.pixels import portable_url
from fsdpqlora.data.prompts.source_rows import source_rows
from fsdpqlora.data.prompts.text_files import with_prompt_files
from fsdpqlora.data.prompts.tokens import served_text
from fsdpqlora.data.readers.cells import as_json
from fsdpqlora.data.readers.rows import BadRow, Row
from fsdpqlora.data.source_examples import SourceExamples
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import UserError, counted
from fsdpqlora.evaluation.asking import EvalPromptEncoder
from fsdpqlora.evaluation.endpoint import BadRequest, Endpoint
from fsdpqlora.evaluation.evaluator import DEFAULT_NEW_TOKENS, MIN_NEW_TOKENS, REASONING_TOKENS
from fsdpqlora.evaluation.questions import prompt_style, read_as_prompts, reading_config, sources_of
from fsdpqlora.evaluation.results import Result
from fsdpqlora.evaluation.run_data import encoder_of, prompt_encoder_of
from fsdpqlora.export.trained_run import TrainedRun
from fsdpqlora.generation.prompts import split_reasoning
from fsdpqlora.generation.streaming import Answer
from fsdpqlora.metrics.base import Sample
from fsdpqlora.system.logging import Progress, log


class _Asked(NamedTuple):
    body: Row  # with either `messages` or `prompt`
    expected: Answer | None

    @property
    def text(self) -> str:
        turns = (f"{message['role']}: {_with_calls(message)}" for message in self.body.get("messages", ()))
        return self.body.get("prompt") or "\n".join(turns).replace(IMAGE_MARK, "[image]")

    @property
    def images(self) -> tuple[Image, ...]:
        return tuple(image for message in self.body.get("messages", ()) for image in message.get("images", ()))

    def body_to_send(self) -> Row:
        """Reads the images only now, so that they are never all in memory."""
        return self.body | {"messages": list(map(_with_data_urls, self.body["messages"]))} if self.images else self.body


class _ServersProcessor:
    def expand(self, size: tuple[int, int]) -> Expansion:
        """Leaves an image's tokens to the server."""
        return Expansion()


class EndpointEvaluator:
    """Reads the dataset as `run` would, if there is one."""

    def __init__(
        self, endpoint: Endpoint, model: str | None, dataset: str | list[str], explicit: Row, run: TrainedRun | None
    ) -> None:
        self.name = endpoint.url
        formats = run.record.prompt_formats if run else ["chat"]
        style = prompt_style(formats, dataset, explicit)
        config = reading_config(run, dataset, explicit, style)
        base = encoder_of(run, config) if run else EvalPromptEncoder(config, tokenizer=None)
        encoder = EvalPromptEncoder.like(base, formats=formats, style=style, explicit=list(explicit))
        is_on_prompts = run and trains_on_prompts(run.record.config.objective)
        reader = prompt_encoder_of(run, config, style, explicit) if run and is_on_prompts else encoder
        sources = sources_of(config, has_dataset=True).evaluation
        self.data_name = " and ".join(source.name for source in sources)
        self.asked: list[_Asked] = []
        self.samples: list[Sample] = []
        stats = DataStats()
        for source in sources:
            examples = SourceExamples(
                config, with_prompt_files(source), reader.parser(source, stats), stats, _ServersProcessor()
            )
            for row, (place, example, _) in examples.with_rows():
                rows = source_rows(Origin(place, row, example), config.train_on)
                try:
                    for asked in _questions(example, encoder):
                        self.asked.append(asked)
                        expected = asked.expected and asked.expected.text
                        self.samples.append(Sample(asked.text, expected, next(rows), images=asked.images))
                except BadRow as problem:
                    if config.on_bad_rows == "error":
                        raise UserError(f"{place}: {problem}", "--on_bad_rows skip leaves such rows out.") from None
                    stats.count_skipped("bad", 1)
        check_flags_found_columns(config, stats, list(explicit))
        for warning in stats.warnings if not run else ():
            log.warning(warning)
        if not self.asked:
            raise UserError(f"{self.data_name} has no prompt to ask a server.")
        if not run and stats.skipped:
            log.warning(f"{counted(sum(stats.skipped.values()), 'row')} of {self.data_name} are left out.")
        if not run and stats.unused_columns and not any(sample.expected for sample in self.samples):
            log.warning(read_as_prompts(self.data_name, stats))
        self._endpoint = endpoint
        self._model = model or endpoint.only_model()

    def default_new_tokens(self) -> int:
        """Leaves room for reasoning, because the server's thinking mode is not known."""
        return self._answer_tokens + REASONING_TOKENS

    @cached_property
    def _answer_tokens(self) -> int:
        """Counts a token for each byte, because the server's tokenizer is not known."""
        answers = (asked.expected for asked in self.asked)
        lengths = (
            len(f"{each.reasoning}{each.text}".encode(errors="replace")) + 1 if each else DEFAULT_NEW_TOKENS
            for each in answers
        )
        return max(MIN_NEW_TOKENS, *lengths)

    def run(self, max_new_tokens: int, batch_size: int) -> Result:
        rows: list[Sample] = []
        refusals = []
        with ThreadPool(min(batch_size, len(self.asked))) as pool, Progress("Asking", len(self.asked)) as progress:
            answers = pool.imap(partial(self._answer, max_new_tokens), self.asked)
            for sample, answer in zip(self.samples, answers, strict=True):
                if isinstance(answer, BadRequest):
                    refusals.append(f"prompt {len(rows) + 1}: {answer}")
                    answer = Answer("", "", stopped=False)
                rows.append(replace(sample, answer=answer.text, reasoning=answer.reasoning, stopped=answer.stopped))
                progress.advance()
        if len(refusals) == len(rows):
            raise UserError(f"Every prompt was refused, such as {refusals[0]}")
        if refusals:
            log.warning(f"{counted(len(refusals), 'refused prompt')} will count as wrong, such as {refusals[0]}")
        if thinking := sum(1 for row in rows if row.reasoning and not row.answer and not row.stopped):
            log.warning(f"The reasoning of {counted(thinking, 'answer')} was cut off. Raise --max_new_tokens.")
        return Result(self.name, rows)

    def _answer(self, max_new_tokens: int, asked: _Asked) -> Answer | BadRequest:
        answer = self._ask(max_new_tokens, asked)
        # vLLM refuses a limit that its context cannot hold. An answer that ends under a lower limit is the same answer.
        if isinstance(answer, BadRequest) and self._answer_tokens < max_new_tokens:
            shorter = self._ask(self._answer_tokens, asked)
            if isinstance(shorter, Answer) and shorter.stopped:
                return shorter
        return answer

    def _ask(self, max_new_tokens: int, asked: _Asked) -> Answer | BadRequest:
        path = "chat/completions" if "messages" in asked.body else "completions"
        settings = {"model": self._model, "temperature": 0, "max_tokens": max_new_tokens}
        try:
            reply = self._endpoint.ask(path, asked.body_to_send() | settings)
        except BadRequest as refusal:
            return refusal
        try:
            choice = reply["choices"][0]
            message = choice["message"] if "messages" in asked.body else {"content": choice["text"]}
            text = _with_calls(message)
            if "</think>" in text and "<think>" not in text and "messages" in asked.body:  # the template opened it
                text = f"<think>{text}"
            inline, text = split_reasoning(text, is_whole=True)
            reasoning = str(message.get("reasoning_content") or message.get("reasoning") or inline)
            return Answer(text, reasoning, choice.get("finish_reason") != "length")
        except (LookupError, TypeError, AttributeError):
            raise UserError(
                f"{self.name}/{path} does not answer as OpenAI's API does: {as_json(reply)[:300]}"
            ) from None


def _questions(example: Example | BadRow, encoder: EvalPromptEncoder) -> Iterator[_Asked]:
    if isinstance(example, BadRow):
        raise example
    if isinstance(example, Preference):
        example = example.answers.get(Side.CHOSEN, SkippedRow("marked bad"))
    if isinstance(example, Chat):
        yield from _turns(example, encoder.config)
    elif isinstance(example, Pair):
        prompt = served_text(encoder.tokenizing, example.prompt) if encoder.tokenizer else example.prompt
        completion = example.completion.removesuffix(NO_ANSWER)
        if encoder.tokenizer:
            completion = completion.rstrip().removesuffix(encoder.tokenizer.eos_token)
        reasoning, text = split_reasoning(completion, is_whole=True)
        yield _Asked({"prompt": prompt}, Answer(text, reasoning, True) if completion else None)
    elif not isinstance(example, SkippedRow):
        raise BadRow("not a prompt", "it is a plain text or tokens, and a server can only be asked prompts.")


def _turns(chat: Chat, config: DataConfig) -> Iterator[_Asked]:
    messages = list(map(_as_sent, chat.messages))
    extras = {name: value for name, value in (("tools", chat.tools), ("chat_template_kwargs", chat.kwargs)) if value}
    for at in chat.trained[-1:] if config.train_on == "last_turn" else chat.trained:
        answer = chat.messages[at]
        if any(message["role"] == "user" for message in messages[:at]):
            expected = Answer(_with_calls(answer), answer.get("reasoning", ""), True)
            yield _Asked({"messages": messages[:at]} | extras, None if answer["content"] == NO_ANSWER else expected)


def _as_sent(message: Row) -> Row:
    sent: Row = {key: message[key] for key in ("role", "content", "name", "tool_call_id", "images") if key in message}
    if "reasoning" in message:
        sent["reasoning_content"] = message["reasoning"]
    if calls := message.get("tool_calls"):
        functions = ({**call["function"], "arguments": as_json(call["function"]["arguments"])} for call in calls)
        sent["tool_calls"] = [call | {"function": function} for call, function in zip(calls, functions, strict=True)]
    return sent


def _with_data_urls(message: Row) -> Row:
    if "images" not in message:
        return message
    parts = content_parts(
        message, lambda image: {"type": "image_url", "image_url": {"url": portable_url(image.read())}}
    )
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def _with_calls(message: Row) -> str:
    """Returns a message's text, followed by its tool calls in a form that the scores compare as JSON."""
    parts = [message.get("content") or ""]
    for call in message.get("tool_calls") or ():
        arguments: Any = call["function"]["arguments"]
        with suppress(TypeError, ValueError):
            arguments = json.loads(arguments)
        parts.append(f"<tool_call>{as_json({'name': call['function']['name'], 'arguments': arguments})}</tool_call>")
    return "\n".join(filter(None, parts))
