"""Finds how an architecture takes images, by trying each way on a tiny copy against transformers' own wrapper.

The wrapper gets one sequence at a time, because its own packed batches are wrong for Gemma.
"""

import copy
import inspect
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from fsdpqlora.data.batch import collate
from fsdpqlora.data.document import IGNORED, Document
from fsdpqlora.data.images.image import Expansion, Image
from fsdpqlora.data.images.processor import check_transformers_version
from fsdpqlora.distributed.world import OneProcess, World
from fsdpqlora.errors import UserError, first_line
from fsdpqlora.model.causal_lm import CausalLM
from fsdpqlora.model.hf.meta_model import init_on_meta, report_the_cpu
from fsdpqlora.model.hf.modules import text_modules
from fsdpqlora.model.images.inputs import ImageFeeder
from fsdpqlora.model.parallel.host_memory import HOST
from fsdpqlora.model.probe import TOLERANCE, UNSTABLE_TOLERANCE_FACTOR, differ, tiny_copies
from fsdpqlora.model.spec import ImageRules, ImageUse, ModelSpec
from fsdpqlora.system.logging import log

# A number is a token, and a pair is an image's rows and columns. The first image is wider than the tiny sliding window.
SEQUENCES: list[list[Any]] = [[5, 9, (2, 3), 7, 4, (3, 1), 8, 6], [5, 3, 9], [6, (1, 2), 4, 7]]
IMAGE_TOKEN = 2


def with_probed_images(spec: ModelSpec, most_tokens: int, world: World | OneProcess) -> ModelSpec:
    """Returns the spec of a model that takes images. If flat batches would be wrong, it runs a sequence at a time."""
    attention, rules = world.run_on_main(lambda: _probe(spec))
    if attention != spec.probe.attention:
        spec = replace(spec, probe=replace(spec.probe, attention=attention, shares_prefixes=False))
    return replace(spec, images=ImageUse(rules, most_tokens))


def _probe(spec: ModelSpec) -> tuple[str, ImageRules]:
    hf_config = spec.pretrained.hf_config
    check_transformers_version()
    with tiny_copies(hf_config, spec.config) as tiny:
        try:
            trial = _Trial(tiny.hf_config, text_modules(tiny.reference).state_dict(), spec.config.trust_remote_code)
            for attention in dict.fromkeys((spec.probe.attention, "sdpa")):
                if rules := trial.rules_that_match(tiny.patched(attention)):
                    pad = getattr(hf_config.get_text_config(), "pad_token_id", None) or 0
                    return attention, rules._replace(placeholder_id=pad if 0 <= pad < spec.pretrained.vocab_size else 0)
            cause = "our logits differ from its own"
        except Exception as error:  # whatever the model's code raises
            log.debug("The probe of images failed", exc_info=True)
            cause = first_line(error)
    raise UserError(
        f"The model_type {hf_config.model_type} cannot be used with images: {cause}.",
        "Choose another model, or leave the images out with --ignore_columns.",
    )


class _Trial:
    def __init__(self, tiny_config: Any, text_weights: dict[str, Tensor], trust_remote_code: bool) -> None:
        config = copy.deepcopy(tiny_config)
        config.image_token_id = IMAGE_TOKEN
        self._model = init_on_meta(config, torch.float32, "eager", trust_remote_code, with_vision=True).eval()
        text_modules(self._model).load_state_dict(text_weights, assign=True)
        report_the_cpu(self._model)
        self._takes = inspect.signature(self._model.forward).parameters
        self._merge = getattr(config.vision_config, "spatial_merge_size", 1)
        self._rules = ImageRules(
            levels=1 + len(getattr(config.vision_config, "deepstack_visual_indexes", None) or ())
            if hasattr(self._model.get_decoder(), "_deepstack_process")
            else 1,
            has_mrope=hasattr(self._model.base_model, "get_rope_index"),
            placeholder_id=getattr(config.get_text_config(), "pad_token_id", None) or 0,
        )
        self._features: dict[Image, Tensor] = {}
        self._documents = [self._document(parts, config.get_text_config().hidden_size) for parts in SEQUENCES]
        with torch.no_grad():
            self._expected = torch.cat(list(map(self._reference_logits, self._documents)))

    @torch.no_grad()
    def rules_that_match(self, ours: CausalLM) -> ImageRules | None:
        for bidirectional in (None, "all", "sliding") if ours.supports_varlen else (None,):
            rules = self._rules._replace(bidirectional=bidirectional)  # type: ignore[arg-type]
            feeder = ImageFeeder(rules, self._features.__getitem__, HOST)
            batch, images = feeder.for_batch(collate(self._documents, salt=0), ours.supports_varlen)
            try:
                contexts = ours.contexts(batch.map(torch.tensor), images)
                logits = torch.cat([ours.head(ours.decode(context)[0][0]) for context in contexts])
            except Exception as error:
                log.debug(f"With images and {rules}: {first_line(error)}")
                continue
            if not differ(logits, self._expected, UNSTABLE_TOLERANCE_FACTOR * TOLERANCE):
                return rules
        return None

    def _document(self, parts: list[Any], width: int) -> Document:
        ids: list[int] = []
        images = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
                continue
            expansion = Expansion(part[0] * part[1], part if self._rules.has_mrope else None)
            images.append(image := Image(str(len(self._features)), (0, 0), "", b"", expansion))
            self._features[image] = torch.randn(self._rules.levels, expansion.tokens, width)
            ids += image.placeholder_ids.tolist()
        return Document(np.array([ids, [IGNORED] * len(ids)], np.int32).T, 0, images=tuple(images))

    def _reference_logits(self, document: Document) -> Tensor:
        ids = torch.tensor(document.tokens[:, 0]).long()[None]
        forward = partial(self._model, input_ids=ids.where(ids >= 0, IMAGE_TOKEN), use_cache=False)
        if not document.images:
            return forward().logits[0]
        if "mm_encoder_outputs" not in self._takes:
            raise ValueError("it takes no features from outside")
        inputs = {name: (ids < 0).long() for name in ("token_type_ids", "mm_token_type_ids") if name in self._takes}
        if grids := [image.expansion.grid for image in document.images if image.expansion.grid]:
            inputs["image_grid_thw"] = torch.tensor([[1, *(self._merge * side for side in grid)] for grid in grids])
        first, *deeper = zip(*(self._features[image] for image in document.images), strict=True)

        def logits(pooled: Any) -> Tensor:
            outputs = ModelOutput(pooler_output=pooled, deepstack_features=deeper)
            return forward(**inputs, mm_encoder_outputs={"image": outputs}).logits[0]

        try:
            return logits(first)
        except AttributeError:  # Gemma 3 and Llama 4 take one tensor for all images
            return logits(torch.cat(first)[None])
