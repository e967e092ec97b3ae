"""Maps module names between a vision-language model and its text half.

For some of these models, transformers builds only the text half for training. Users load the whole model, so a saved
adapter has the whole model's names.
"""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from fsdpqlora.model.hf.meta_model import init_on_meta
from fsdpqlora.model.hf.modules import find_decoder, name_of


def is_vision_language(hf_config: Any) -> bool:
    """Returns whether the files hold a whole vision-language model, and not only its text half."""
    if type(hf_config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    return any(not name.endswith("ForCausalLM") for name in hf_config.architectures or ())


@dataclass(frozen=True)
class SavedNames:
    model: Any
    prefixes: dict[str, str]  # maps our prefixes of the decoder and the head to the saved prefixes

    @classmethod
    def around(cls, model: Any, hf_config: Any) -> "SavedNames":
        if not is_vision_language(hf_config) or type(model) is MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(hf_config)]:
            return cls(model, {})
        whole = init_on_meta(hf_config, torch.float32, "eager", trust_remote_code=False, with_vision=True)
        ours, theirs = (
            [f"{name_of(each, part)}." for part in (find_decoder(each), each.get_output_embeddings())]
            for each in (model, whole)
        )
        return cls(whole, dict(zip(ours, theirs, strict=True)))

    def name(self, ours: str) -> str:
        return _renamed(ours, self.prefixes)

    def our_name(self, name: str) -> str:
        """Returns our name for a saved name. A name that is already ours, as in a checkpoint, is unchanged."""
        return _renamed(name, {theirs: ours for ours, theirs in self.prefixes.items()})


def _renamed(name: str, prefixes: dict[str, str]) -> str:
    for old, new in prefixes.items():
        if f"{name}.".startswith(old):
            return (new + f"{name}."[len(old) :]).removesuffix(".")
    return name
