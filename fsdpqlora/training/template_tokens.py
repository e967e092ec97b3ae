"""Finds the chat template's tokens that the model has never seen, for `--template_tokens`.

An untrained token's embedding resembles many others, so an adapter alone cannot teach the model to stop with it.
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
    # Another model's template may end a turn with a tag that this tokenizer splits. A split tag cannot stop generation.
    ends = Encoder(data, tokenizer).answers.ends
    return pretrained.with_tokens([end for end in ends if end not in tokenizer.get_vocab()])


def untrained_tokens(data: TrainingData, model: Model) -> list[str]:
    """Returns the tokens whose embedding rows must become trainable. It only warns if the flags forbid training."""
    config = model.spec.config
    pretrained = model.spec.pretrained
    tokens = {token: index for token, index in data.template_tokens().items() if index not in pretrained.added_ids}
    # A full fine-tune trains every embedding row. It lists untrained tokens only to start their rows at the mean.
    if not tokens or config.random_weights or (recipe_of(config).trains_all and config.template_tokens != "auto"):
        return []
    untrained = untrained_rows(model.embedding, list(tokens.values()), data.encoder.added_tokens.values())
    names = sorted(token for token in tokens if tokens[token] in untrained)
    init_adapter = model.adapter_spec.init_adapter if model.adapter_spec else None
    if names and (config.template_tokens != "auto" or (init_adapter and init_adapter.token_ids)):
        log.warning(
            f"The model has not been trained on the template's {', '.join(names)}, and may never learn to stop. "
            "A new run without --template_tokens and --init_adapter trains their rows."
        )
        return []
    if names:
        log.info(f"The model has not been trained on the template's {', '.join(names)}, so their rows are trained too")
    return names


def template_tokens_flag(config: ModelConfig, pretrained: Pretrained) -> str | list[str]:
    """Returns the --template_tokens value that selects the same tokens again."""
    if config.template_tokens != "auto" or pretrained.tokenizer is None:
        return config.template_tokens
    explicit = token_names(config.add_tokens)
    added = pretrained.tokenizer.convert_ids_to_tokens(pretrained.added_ids)
    return [token for token in added if token not in explicit] or "none"
