"""Finds the chat template's tokens that the model has never seen, so that their rows train (`--template_tokens`).

An adapter cannot teach a model to write a token whose row is like many others, so the model would never stop.
"""

from pathlib import Path

from fsdpqlora.config.flags import Config, recipe_of
from fsdpqlora.data.chat.chat_template import template_in
from fsdpqlora.data.chat.prompt_formats import is_prompt_format
from fsdpqlora.data.dataset import TrainingData
from fsdpqlora.data.encode import Encoder
from fsdpqlora.errors import UserError, first_line
from fsdpqlora.model.adapters.serialization import SavedAdapter
from fsdpqlora.model.build import Model
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.untrained_tokens import untrained_rows
from fsdpqlora.system.logging import log


def with_template_tokens(config: Config, pretrained: Pretrained, checkpoint: Path | None = None) -> Pretrained:
    """Adds an --init_adapter's template, and the tokens that are known to need training before any weight is read.

    A run's `checkpoint` stands in for an adapter that is gone.
    """
    if (tokenizer := pretrained.tokenizer) is None:
        return pretrained
    folder = Path(config.init_adapter).expanduser() if config.init_adapter else None
    if folder and not config.tokenizer_name and (found := folder if folder.is_dir() else checkpoint):
        _adopt_template(pretrained, found)
    if config.template_tokens != "auto":
        return pretrained
    if folder and (names := SavedAdapter.open(str(folder), 0).token_names()):
        return pretrained.with_tokens(names)
    if not config.chat_template:
        return pretrained
    # A borrowed template may end a turn with a tag that this tokenizer spells in pieces, which can stop nothing.
    ends = Encoder(config, tokenizer, 0, 0).answers.ends
    return pretrained.with_tokens([end for end in ends if end not in tokenizer.get_vocab()])


def untrained_tokens(config: Config, pretrained: Pretrained, data: TrainingData, model: Model) -> list[str]:
    """Returns the tokens whose rows are yet to be made trainable. Where the flags forbid that, it warns."""
    tokens = {token: index for token, index in data.template_tokens().items() if index not in pretrained.added_ids}
    if not tokens or config.random_weights or recipe_of(config).trains_all:
        return []
    untrained = untrained_rows(model.embedding, list(tokens.values()), data.encoder.added_tokens.values())
    names = sorted(token for token in tokens if tokens[token] in untrained)
    has_its_rows = bool(
        model.adapter_spec and model.adapter_spec.init_adapter and model.adapter_spec.init_adapter.token_ids
    )
    if names and (config.template_tokens != "auto" or has_its_rows):
        log.warning(
            f"The model has not been trained on the template's {', '.join(names)}, and may never learn to stop. "
            "A new run without --template_tokens and --init_adapter trains their rows."
        )
        return []
    if names:
        log.info(f"The model has not been trained on the template's {', '.join(names)}, so their rows are trained too")
    return names


def as_flag(config: Config, pretrained: Pretrained) -> str | list[str]:
    """Returns the value that gives the same tokens again."""
    if config.template_tokens != "auto" or pretrained.tokenizer is None:
        return config.template_tokens
    typed = str(config.add_tokens or "").split(",")
    names = [token for token in pretrained.tokenizer.convert_ids_to_tokens(pretrained.added_ids) if token not in typed]
    return names or "none"


def _adopt_template(pretrained: Pretrained, folder: Path) -> None:
    try:
        source = template_in(folder)
    except (OSError, ValueError) as error:
        raise UserError(f"The chat template in {folder} cannot be read ({first_line(error)}).") from None
    # A run on raw pairs says nothing of how chats are written.
    if source and (not is_prompt_format(source) or "### Instruction" in source):
        pretrained.tokenizer.chat_template = source
