"""The chat templates that TRL ships, on tokenizers that have their tags."""

import re
from datetime import datetime
from itertools import groupby
from pathlib import Path
from unittest.mock import patch

import trl
from transformers import AddedToken, AutoTokenizer

from scripts.support.random_model import byte_tokenizer

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
TAGS = re.compile(r"<[|\uff5c][\w\u2581\"]+[|\uff5c]?>|<\w+\|>|<\w+_of_\w+>|</?(?:think|assistant)>|\[/?[A-Z_]{4,}\]")


def tokenizer_with(name, merges=False):
    """With the template's tags as special tokens, as its own model has them."""
    tokenizer = AutoTokenizer.from_pretrained("gpt2", bos_token="<s>", eos_token="</s>") if merges else byte_tokenizer()
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text()
    tags = sorted(set(TAGS.findall(tokenizer.chat_template)))
    tokenizer.add_tokens([AddedToken(tag, special=True, rstrip=name == "phi3" and merges) for tag in tags])
    return tokenizer


def served(tokenizer, messages, **kwargs):
    """The prompt that a server builds, on the day that training pins."""
    with patch("transformers.utils.chat_template_utils.datetime", now=lambda: datetime(2024, 7, 26)):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, **kwargs)["input_ids"]


def turns_in(documents):
    """Each stretch of targets, with all the tokens before it."""
    for document in (sequence for each in documents for sequence in each.sequences()):
        before = []
        for is_target, pairs in groupby(document.tokens.tolist(), lambda pair: pair[1] != -100):
            ids = [token for token, _ in pairs]
            if is_target:
                yield list(before), ids
            before += ids
