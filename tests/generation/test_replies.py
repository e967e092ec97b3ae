"""What training writes must read back, under every template that TRL ships."""

from functools import cache
from unittest.mock import patch

import pytest

from fsdpqlora.data.chat.answers import AnswerFormat
from fsdpqlora.data.chat.chat_template import ChatTemplate
from fsdpqlora.data.chat.fallbacks import adapt_chat
from fsdpqlora.data.chat.messages import read_chat
from fsdpqlora.data.chat.replies import Reply, ReplyReader
from tests.support.templates import NAMES, tokenizer_with

COMMON = ("gemma4", "gptoss", "llama3_1", "qwen3_5_think")
ARGUMENTS = {
    "port": ("string", "Oban"),
    "code": ("string", "1234"),
    "flag": ("string", "true"),
    "json": ("string", '{"a": [1]}'),
    "empty": ("string", ""),
    "script": ("string", "  if a < b:\n\tprint(\"it's\", '\\n', f(x), y=2) # é 🌊\n"),
    "days": ("integer", -3),
    "height": ("number", 1.5e-07),
    "metric": ("boolean", False),
    "note": (["string", "null"], None),
    "hours": ("array", [1, "2", [], {}]),
    "where": ("object", {"lat": 56.4, "near by": ["it's", 'a "b", c: {d}\n', True, None], "deep": {"zip": "007"}}),
}
TIDE = {"name": "get_tide", "arguments": {key: value for key, (_, value) in ARGUMENTS.items()}}
NOW = {"name": "time-now", "arguments": {}}
OBAN = {"name": "get_tide", "arguments": {"port": "Oban", "height": 1.5}}


def tool(name, properties, **more):
    parameters = {"type": "object", "properties": properties, **more}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


TOOLS = [tool("get_tide", {key: {"type": kind} for key, (kind, _) in ARGUMENTS.items()}), tool("time-now", {})]


class Model:
    """Writes what training teaches under one template, and reads it back."""

    def __init__(self, name, source=None):
        tokenizer = tokenizer_with(name)
        self.template = ChatTemplate("chat", source or tokenizer.chat_template, tokenizer)
        self.answers = AnswerFormat(self.template, tokenizer.get_added_vocab())
        self.reader = ReplyReader(self.template, self.answers)

    def write(self, reasoning, content, calls, after_result=False):
        answer = {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": calls}
        chat = adapt_chat(self.template, read_chat([{"role": "user", "content": "Tide?"}, answer]), lambda note: None)
        target = self.answers.target(chat.messages[1], self.template.mode(bool(reasoning)), after_result)
        return target.removesuffix(next(stop for stop in self.answers.stops if target.endswith(stop)))

    def read(self, written, thinks=False, tools=TOOLS, is_whole=True, after_result=False):
        return self.reader.read(written, self.template.mode(thinks), tools, is_whole, after_result)

    def stream(self, written, thinks=False, tools=TOOLS, after_result=False):
        """Returns the last streamed reply, after checking that a reply only grows, wherever the text stops."""
        last = Reply("", "", [])
        for length in range(len(written) + 1):
            part, whole = (self.read(written[:length], thinks, tools, each, after_result) for each in (False, True))
            for earlier, later in ((last, part), (part, whole)):
                assert later.reasoning.startswith(earlier.reasoning), written[:length]
                assert later.content.startswith(earlier.content), written[:length]
            assert not part.tool_calls
            last = part
        return last


model_with = cache(Model)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick(*COMMON, "deepseekv3", "glm4moe", "lfm2_2_5", "mistral_nemo", "phi3")
def test_a_target_reads_back(name):
    model = model_with(name)
    assert model.reader.reads_calls
    is_native = model.template.call_style is not None
    several = [TIDE, NOW, OBAN] if model.template.takes_parallel_calls or not is_native else [TIDE]
    for after_result in {False, is_native}:
        for reasoning in ("", "Ask the\n\ntool."):
            for content, calls in (("", several), ("", [NOW]), ("Let me\nlook.", several), ("At <b>noon</b>.", [])):
                expected = Reply(reasoning, content, calls)
                if calls and is_native and model.template.text_is_reasoning:
                    expected = Reply("\n\n".join(filter(None, (reasoning, content))), "", calls)
                written = model.write(reasoning, content, calls, after_result)
                reply = model.read(written, bool(reasoning), after_result=after_result)
                assert reply == expected, written
                for call, wanted in zip(reply.tool_calls, calls, strict=True):  # False == 0
                    assert all(type(call["arguments"][key]) is type(each) for key, each in wanted["arguments"].items())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick(*COMMON)
def test_a_streamed_reply_only_grows(name):
    model = model_with(name)
    for reasoning in ("", "Is 1 < 2?\n\nYes."):
        for content, calls in (("", [OBAN, NOW]), ("A <b> [c] {d}\n\nto=e.", [OBAN]), ("A <b> [c] {d}\n\nto=e.", [])):
            written = model.write(reasoning, content, calls)
            last, whole = model.stream(written, bool(reasoning)), model.read(written, bool(reasoning))
            assert last.reasoning == whole.reasoning
            if not calls or written.find("to=e.") < written.find("get_tide"):  # text after a call comes at the end
                assert last.content == whole.content
        model.stream(written, bool(reasoning), tools=[])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick(*COMMON)
def test_a_call_is_text_if_it_is_cut_off_or_there_are_no_tools(name):
    model = model_with(name)
    written = model.write("", "", [OBAN])
    for text, tools in ((written[: written.index("Oban") + 2], TOOLS), (written, [])):
        reply = model.read(text, tools=tools)
        assert reply == (*model.answers.read(text, model.template.mode(False), is_whole=True), [])
        assert "get_tide" in reply.content and "Ob" in reply.content


@pytest.mark.parametrize("name", ["phi3", "gemma4", "gptoss", "lfm2_2_5"])
def test_a_call_with_a_bad_value_stays_in_the_content(name):
    model = model_with(name)
    for bad in ("NaN", "-Infinity", "1e999", "1.5.", "1 5", '"\\ud800"', "[" * 2000, "len('x')", "9" * 5000):
        written = model.write("", "", [OBAN]).replace("1.5", bad)
        assert model.read(written) == Reply("", written, []), bad


def test_good_calls_are_read_around_a_bad_one():
    model = model_with("phi3")
    good, bad = model.write("", "", [OBAN]), '<tool_call>\n{"name": "get_tide", "arguments": [1]}\n</tool_call>'
    written = f"First.\n{good}\n{bad}\n{good}\nDone."
    assert model.read(written) == Reply("", f"First.\n{bad}\nDone.", [OBAN, OBAN])
    assert model.stream(written).content == "First."


def test_bare_json_is_a_call_only_if_it_names_a_tool():
    written = '{"name": "Ada", "parameters": {"age": 36}}'
    assert model_with("llama3_1").read(written) == Reply("", written, [])


def test_gpt_oss_may_write_the_header_that_it_was_released_with():
    model = model_with("gptoss")
    call = '<|channel|>commentary to=functions.get_tide <|constrain|>json<|message|>{"port":"Oban","height":1.5}'
    for reasoning, before in (("", ""), ("Hm.", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant")):
        assert model.read(before + call) == Reply(reasoning, "", [OBAN])
        assert model.stream(before + call) == Reply(reasoning, "", [])


def test_reasoning_that_is_cut_off_stays_reasoning():
    assert model_with("qwen3_5_think").read("Let me thi", thinks=True) == Reply("Let me thi", "", [])


def test_the_schema_types_a_tagged_argument():
    model = model_with("qwen3_5_think")
    written = model.write("", "", [{"name": "f", "arguments": {"x": "12"}}])
    definitions = {"$defs": {"Zip": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}}
    strings = [{"enum": ["12"]}, {"$ref": "#/$defs/Zip"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}]
    others = [{"type": ["string", "integer"]}, {"$ref": "#/$defs/Loop"}, {"type": [{}], "anyOf": 3, "$ref": []}, True]
    for schemas, value in ((strings, "12"), (others, 12)):
        for schema in schemas:
            (call,) = model.read(written, tools=[tool("f", {"x": schema}, **definitions)]).tool_calls
            assert call["arguments"] == {"x": value}, schema
    for parameters in (None, [], "x", {"properties": ["x"]}):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        assert model.read(written, tools=tools).tool_calls[0]["arguments"] == {"x": 12}


def test_a_template_whose_calls_cannot_be_read_says_so():
    source = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.arguments.values() | join(' ') }}{% endfor %}"
        "{{ eos_token }}{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    )
    model = Model("phi3", source)
    assert not model.reader.reads_calls
    assert model.read("Oban 1.5") == Reply("", "Oban 1.5", [])


def test_reading_again_renders_nothing():
    model = model_with("qwen3_5_think")
    written = model.write("Hm.", "Wait.", [OBAN])
    first = model.read(written, thinks=True)
    with patch.object(model.template, "_apply", side_effect=AssertionError):
        assert model.read(written, thinks=True) == first
