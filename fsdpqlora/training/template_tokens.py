"""Finds the chat template's tokens that the model has never seen, so that their rows train (`--template_tokens`).

An adapter cannot teach a model to write a token whose row is like many others, so the model would never stop.
"""

from fsdpqlora.config.flags import recipe_of
from fsdpqlora.config.sections import DataConfig, ModelConfig
from fsdpqlora.config.types import token_names
from fsdpqlora.data.dataset import TrainingData
from fsdpqlora.data.encode import Encoder
from fsdpqlora.model.adapters.serialization import SavedAdapter
from fsdpqlora.model.build import Model
from fsdpqlora.model.hf.pretrained import Pretrained
from fsdpqlora.model.untrained_tokens import untrained_rows
from fsdpqlora.runs.resume import ResumeState
from fsdpqlora.system.logging import log
from fsdpqlora.training.saved_template import find_first_stage


def with_template_tokens(
    config: ModelConfig, data: DataConfig, pretrained: Pretrained, resume: ResumeState | None
) -> Pretrained:
    """Adds an --init_adapter's template, and the tokens that are known to need training before any weight is read."""
    if (tokenizer := pretrained.tokenizer) is None:
        return pretrained
    if first_stage := find_first_stage(config, data, resume):
        tokenizer.chat_template = first_stage.template
    if config.template_tokens != "auto":
        return pretrained
    if config.init_adapter and (names := SavedAdapter.open(config.init_adapter, 0).token_names()):
        return pretrained.with_tokens(names)
    if not data.chat_template:
        return pretrained
    # A borrowed template may end a turn with a tag that this tokenizer spells in pieces, which can stop nothing.
    ends = Encoder(data, tokenizer).answers.ends
    return pretrained.with_tokens([end for end in ends if end not in tokenizer.get_vocab()])


def untrained_tokens(data: TrainingData, model: Model) -> list[str]:
    """Returns the tokens whose rows are yet to be made trainable. Where the flags forbid that, it warns."""
    config = model.spec.config
    pretrained = model.spec.pretrained
    tokens = {token: index for token, index in data.template_tokens().items() if index not in pretrained.added_ids}
    # A full fine-tune trains every row anyway. It names the untrained ones only so that they start at the mean.
    if not tokens or config.random_weights or (recipe_of(config).trains_all and config.template_tokens != "auto"):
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


def as_flag(config: ModelConfig, pretrained: Pretrained) -> str | list[str]:
    """Returns the value that gives the same tokens again."""
    if config.template_tokens != "auto" or pretrained.tokenizer is None:
        return config.template_tokens
    typed = token_names(config.add_tokens)
    names = [token for token in pretrained.tokenizer.convert_ids_to_tokens(pretrained.added_ids) if token not in typed]
    return names or "none"
