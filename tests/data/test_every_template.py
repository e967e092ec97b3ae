"""The one rule for chats, under every template that TRL ships. The oracle is `apply_chat_template` itself."""

import json
import re

import pytest

from fsdpqlora import UserError
from fsdpqlora.generation.prompts import Prompter
from tests.support.reading import load
from tests.support.templates import NAMES, served, tokenizer_with, turns_in
from tests.support.toys import write_jsonl

# Templates and chats that cannot keep the rule, with the reason. They are refused.
EXCEPTIONS = {}
# Those that take only typed parts, as their models also see images.
IN_PARTS = ("idefics2", "idefics3", "llava_next", "smolvlm")
EFFORT_SWITCHES = ("inkling", "mistral_medium_3_5", "mistral_medium_3_5_v2")
COMMON = ("deepseekv3", "gemma3", "glm4moe", "gptoss", "llama3_1", "llava_next", "qwen2_5", "qwen3")
TOOL = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Tides",
        "parameters": {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}},
    },
}


def ask(number):
    return {"role": "user", "content": f"ASK{number}"}


def answer(number, thinks=False):
    thought = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), f"THOUGHT{number}") if thinks else {}
    return {"role": "assistant", "content": f"ANSWER{number}"} | thought


def call(number, thinks=False):
    made = {"id": f"call0000{number}", "type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
    result = {"role": "tool", "content": f"RESULT{number}", "tool_call_id": made["id"], "name": "tide"}
    return [answer(number, thinks) | {"content": "", "tool_calls": [made]}, result]


CHATS = {
    "plain": [ask(1), answer(1), ask(2), answer(2), ask(3), answer(3)],
    "reasoning": [ask(1), answer(1, True), ask(2), answer(2), ask(3), answer(3, True), ask(4), answer(4, True)],
    "calls": [ask(1), *call(1), answer(2), ask(3), *call(3), *call(4), answer(5)],
    "calls with reasoning": [ask(1), *call(1, True), answer(2, True), ask(3), *call(3, True), answer(4, True)],
}


def mode(name, message):
    thinks = "reasoning" in message
    if name in EFFORT_SWITCHES:
        return {"reasoning_effort": "high" if thinks else "none"}
    return {"enable_thinking": thinks, "thinking": thinks}


def as_a_client_sends(name, tokenizer, messages, tools):
    """A template that has no calls gets them as text, and one with typed parts gets those."""

    def shows(word, *chat):
        try:
            return word in tokenizer.decode(served(tokenizer, typed(chat), tools=tools))
        except Exception:
            return False

    def typed(chat):
        in_parts = name in IN_PARTS
        return [each | {"content": [{"type": "text", "text": each["content"]}]} if in_parts else each for each in chat]

    def with_text_arguments(message):
        calls = [
            each | {"function": each["function"] | {"arguments": json.dumps(each["function"]["arguments"])}}
            for each in message.get("tool_calls", ())
        ]
        return message | {"tool_calls": calls} if calls else message

    if tools and not shows("Oban", ask(1), *call(1)):
        if shows("Oban", ask(1), *map(with_text_arguments, call(1))):
            messages = list(map(with_text_arguments, messages))
        else:
            messages = list(map(as_text, messages))
    if tools and not shows("Tides", ask(1)):
        listed, tools = f"You can call these tools:\n{json.dumps(TOOL['function'])}", None
        if shows("SYSTEM", {"role": "system", "content": "SYSTEM"}, ask(1)):
            messages = [{"role": "system", "content": listed}, *messages]
        else:
            messages = [{"role": "user", "content": f"{listed}\n\nASK1"}, *messages[1:]]
    return typed(messages), tools


def as_text(message):
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    written = f"<tool_call>\n{json.dumps(message['tool_calls'][0]['function'])}\n</tool_call>"
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": written}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick(*COMMON)
def test_each_answer_follows_its_own_prompt_and_stops(tmp_path, name):
    tokenizer = tokenizer_with(name)
    for kind, messages in CHATS.items():
        tools = [TOOL] if "calls" in kind else None
        path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages, "tools": tools}])
        if (name, kind) in EXCEPTIONS:
            with pytest.raises(UserError, match=EXCEPTIONS[name, kind]):
                load(path, tokenizer, 99999)
            continue
        data = load(path, tokenizer, 99999)
        sent, tools = as_a_client_sends(name, tokenizer, messages, tools)
        places = [index for index, message in enumerate(sent) if message["role"] == "assistant"]
        answers = [message for message in messages if message["role"] == "assistant"]
        for index, message, (context, target) in zip(places, answers, turns_in(data.training.documents()), strict=True):
            prompt = served(tokenizer, sent[:index], tools=tools, **mode(name, message))
            assert tokenizer.decode(context) == tokenizer.decode(prompt), kind
            assert context == prompt
            words = [message.get("reasoning"), message["content"], "Oban" if "tool_calls" in message else None]
            found = re.findall(r"(?:ASK|ANSWER|THOUGHT|RESULT)\d|Oban", tokenizer.decode(target))
            assert found == list(filter(None, words)), (kind, tokenizer.decode(target))
            assert [token for token in target if token in data.end_tokens()] == target[-1:], kind


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick(*COMMON)
def test_the_shipped_template_asks_in_the_trained_mode_and_the_answer_reads_back(tmp_path, name):
    for thinks in (False, True):
        tokenizer, messages = tokenizer_with(name), [ask(1), answer(1, thinks)]
        data = load(write_jsonl(tmp_path / "rows.jsonl", [{"messages": messages}]), tokenizer, 99999)
        ((context, target),) = turns_in(data.training.documents())
        tokenizer.chat_template = data.trained_template()
        assert served(tokenizer, as_a_client_sends(name, tokenizer, messages[:1], None)[0]) == context
        prompter = Prompter(["chat"], data.encoder.config, tokenizer, {})
        assert prompter.encode("ASK1", None, None) == context
        whole = ("THOUGHT1" if thinks else "", "ANSWER1")
        assert prompter.read(tokenizer.decode(target[:-1]), is_whole=True) == whole
        for count in range(len(target)):  # no markup shows while it is streamed
            parts = prompter.read(tokenizer.decode(target[:count]), is_whole=False)
            assert whole[1].startswith(parts[1].rstrip()), tokenizer.decode(target[:count])
