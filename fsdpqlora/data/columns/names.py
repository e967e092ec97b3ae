"""Lists the column names, and the words in names, that suggest each role."""

import re
from functools import lru_cache
from typing import Any

from fsdpqlora.data.readers.rows import plain_name

CHATS = ("messages", "conversations", "conversation", "chat", "contents")
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "user", "human", "request")
INPUTS = ("input", "inputs")  # used as the prompt if no other column is
COMPLETIONS = ("completion", "answer", "response", "output", "solution", "assistant", "target", "targets", "reply")
MASKS = ("labels", "attention_mask", "completion_mask", "assistant_masks")
CHOSEN = re.compile(
    r"(response_)?chosen|selected|accepted|(chosen|preferred|good|better)_(response|answer|output|completion|messages)"
)
REJECTED = re.compile(r"(response_)?rejected|(rejected|non_preferred)_(response|answer|output|completion|messages)")
WORSE = re.compile(r"reject|(bad|worse)_(response|answer|output|completion|messages)")  # needs a chosen column
TOKENIZED_PAIR = ("prompt_ids", "chosen_ids", "rejected_ids")
CONTEXTS = (
    *("context", "contexts", "passage", "passages", "paragraph", "article", "document", "documents", "story"),
    *("background", "evidence", "knowledge", "support", "schema", "sql_context", "ctxs", "retrieved_contexts"),
)
# The optional parts of an example, each with its column names in order of preference.
EXTRA_COLUMNS = {
    "system": ("system", "system_prompt", "system_instruction", "system_message"),
    "tools": ("tools", "functions", "tool_config"),
    "kwargs": ("chat_template_kwargs",),
    "history": ("history", "chat_history", "conversation_history"),
    "input": INPUTS,
    "options": ("options", "choices", "endings", "answer_choices", "answer_options", "option", "choice"),
    "reasoning": ("reasoning", "reasoning_content", "thinking", "cot"),
    "verdict": ("label", "kto_tag", "is_correct", "desirable", "thumbs_up"),
    "weight": ("weight", "loss_weight", "train"),
    "media": ("videos", "video", "audios", "audio"),
}
IMAGES = ("images", "image")
REJECTED_IMAGES = ("rejected_images", "rejected_image")
CAPTIONS = ("caption", "description", "text", "transcription", "label", "class", "category")  # the answer to an image
# These columns may be notes for people, so they are trained on only with --reasoning_column.
EXPLANATIONS = (
    *("thought", "chain_of_thought", "complex_cot", "cot_content", "think", "thoughts", "reasoning_trace"),
    *("rationale", "explanation"),
)
LABEL = re.compile(
    r"(.*_)?(labels?|category|class|sentiment|polarity|intent|emotion|topic|rating|stars|spam|toxic(ity)?|summary"
    r"|translation)(_(text|name|id))?"
)
HAVE_A_ROLE = {
    *CONTEXTS,
    *EXPLANATIONS,
    *IMAGES,
    *(name for part in EXTRA_COLUMNS if part not in ("input", "verdict") for name in EXTRA_COLUMNS[part]),
}

# Each pattern below matches one word of a column's name.
GOOD = re.compile(
    r"good|better|best|(correct|helpful|useful|accept|approv|prefer|verif|scor|reward|judg|select|pick)\w*|harmless"
    r"|(like|upvote|vote)[sd]?|stars?|points|marks|rat(e|ed|ings?)|valid|quality|ok|pass(ed)?|thumbs?|feedback|verdict"
    r"|grade|winner|chosen|choice|decision|label|success"
)
BAD = re.compile(
    r"bad|wors[et]|weaker|wrong|less|un(safe|helpful|desirable)|in(correct|valid)|los(s|er|ing)|rank(ing)?|spam"
    r"|harm(ful)?|(toxic|reject|error|fail|flag|hallucinat|dislike|downvote|delet|exclud|remov|skip|refus|offens)\w*"
)
NEGATING = re.compile(r"not?|non|free|without")
ASKING = re.compile(r"q|src|ask|question|prompt|instruction|query|input|problem|user|human")
ANSWERING = re.compile(r"answers?|responses?|output|completion|solution|reply|target|tgt|assistant")
REWRITTEN = re.compile(r"summary|highlights|translat(ed|ion)|simplified|corrected|rewritten|paraphrased?")
OTHER_ANSWER = re.compile(
    r"generation|prediction|alternative|candidate|correct(ed|ion)?|gold|truth|chosen|rejected|revised"
)
ABOUT_AN_ANSWER = re.compile(
    r"explanation|rationale|reason(ing)?|notes?|comments?|hints?|steps|status|format|style|name|author|start|end"
)
IDENTIFYING = re.compile(r"(q|p|g?uu?)?ids?|unnamed|date|time(stamp)?|ts|at|created|updated|year")
DESCRIPTIVE = re.compile(
    r"idx|index|key|n[or]|num(ber)?|row|line|sample|month|day|source|url|file|title|page|chapter|section|model|version"
    r"|seed|temperature|turn|split|fold|lang(uage)?|category|class|type|topics?|skills?|subject|domain|group|audience"
    r"|sentiment|difficulty|level|tags?|keywords?|len(gth)?|count|tokens|words|chars|ms|latency|cost"
)
PICTURE = re.compile(r"images?|img|photo|picture|screenshot")
LOCATING = re.compile(r"(file)?(path|name)s?|files?|urls?|links?")
ABOUT_THE_SOURCE = re.compile(r"source|avatar|icon|logo|favicon")


def words_in(name: Any) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name))))


def names_only_a_picture(column: str) -> bool:
    """Returns whether the name is one such as `photo` or `image_path_2`, which can mean nothing else."""
    words = [word for word in words_in(column) if not (word.isdigit() or LOCATING.fullmatch(word))]
    return len(words) == 1 and bool(PICTURE.fullmatch(words[0]))


def stem_of(column: str) -> str:
    """Returns the name without its last word, which is `response` for `response_a`."""
    return "_".join(words_in(column)[:-1])


def has_word(column: str, pattern: re.Pattern[str]) -> bool:
    return any(map(pattern.fullmatch, words_in(column)))


@lru_cache(maxsize=4096)
def is_judging(column: str) -> bool:
    return has_word(column, GOOD) or has_word(column, BAD)


def is_inverted(column: str) -> bool:
    """Returns whether true or high is bad, as in `is_toxic` and `not_ok`, and unlike in `no_errors`."""
    return has_word(column, BAD) != has_word(column, NEGATING)


def is_descriptive(column: str) -> bool:
    """Returns whether the name is that of an id, a date, a source, a category, a difficulty or the like."""
    if not (words := [word for word in words_in(column) if not word.isdigit()]):
        return column.strip() == "#"
    if IDENTIFYING.fullmatch(words[-1]) or words[0] in ("id", "date"):
        return True
    return bool(DESCRIPTIVE.fullmatch(words[-1])) and not is_judging(column)  # quality_level judges the answer
