"""Two rewards for SmolLM2. Each gets the answers, and any column of their rows that it names."""

import re

END = 2  # SmolLM2's end token. An answer that was cut off lacks it


def right_sum(completions, completion_ids, answer):
    """For sums.csv: the answer has ended, and its last number is right."""
    return [
        float(ids[-1] == END and re.findall(r"\d+", text)[-1:] == [expected])
        for text, ids, expected in zip(completions, completion_ids, answer, strict=True)
    ]


def short_sentence(completions, word):
    """For words.csv: one plain sentence of four to ten words, which uses the word and does not talk about it."""
    rewards = []
    for text, wanted in zip(completions, word, strict=True):
        words = re.findall(r"\w+", text.lower())
        is_plain = re.fullmatch(r"[A-Z][\w ,']+\.", text.strip()) and 4 <= len(words) <= 10
        rewards.append(float(bool(is_plain) and wanted in words and not {"word", "sentence"} & set(words)))
    return rewards
