"""Decides whether a run caches its images' features, and gives the model what feeds them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import torch

from fsdpqlora.data.images.image import Image
from fsdpqlora.distributed.world import OneProcess, World
from fsdpqlora.errors import UserError
from fsdpqlora.model.cache.describe import ModelSizes, base_on_meta
from fsdpqlora.model.cache.supply import WeightSupply
from fsdpqlora.model.images.feature_cache import FeatureCache, bytes_per_token
from fsdpqlora.model.images.inputs import ImageFeeder
from fsdpqlora.model.images.probe import with_probed_images
from fsdpqlora.model.images.supply import feeder_with_cache, feeder_with_tower
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.system.logging import log
from fsdpqlora.system.resources import GIB
from fsdpqlora.training.resolve import Job
from fsdpqlora.weights.cache.storage import free_bytes
from fsdpqlora.weights.lazy import LazyStateDict

MAX_DISK_SHARE = 0.5  # of what the model leaves free. Checkpoints and a merge need the rest


def with_run_images(job: Job, spec: ModelSpec, device: torch.device | None, world: World | OneProcess) -> ModelSpec:
    """Returns the spec for the job's images, if it has any. `device` is None for a machine that is only described."""
    if not (most_tokens := world.run_on_main(lambda: _most_tokens(job))):
        return spec
    spec = with_probed_images(spec, most_tokens, world)
    assert spec.images
    setting = job.flags.image_cache
    is_short = job.steps < math.ceil((job.rows or 0) / job.workload.rows_per_step)  # it would use only some features
    if not setting or job.flags.streaming or (is_short and setting == "auto"):
        return spec
    tokens = world.run_on_main(lambda: _tokens_by_image(job, most_tokens))
    size = sum(tokens.values()) * bytes_per_token(spec)
    if device and setting == "auto" and not all(world.all_gather_object(_has_room(spec, tokens, device))):
        log.info(f"The images' features would take {size / GIB:,.1f} GiB of disk, so the tower runs in each step")
        return spec
    return replace(spec, images=replace(spec.images, is_cached=True, cache_bytes=size))


def feeder_for(
    job: Job, spec: ModelSpec, stored: LazyStateDict | None, asked: Iterable[Image], world: World
) -> ImageFeeder | None:
    """Call it before the decoder gets memory. `asked` has the images of the prompts that the run scores."""
    if not spec.images:
        return None
    if spec.images.is_cached:
        return feeder_with_cache(spec, stored, chain(_images_of(job), asked), world)
    return feeder_with_tower(spec, stored, world)


def _most_tokens(job: Job) -> int:
    """Returns the tokens of the largest image. Unread rows are taken to have images if a flag or a read row says so."""
    flags = job.flags
    processor = job.pretrained.image_processor
    found = job.data.most_image_tokens if job.data else 0
    is_all_read = job.data is not None and job.data.training.is_counted
    if flags.max_image_tokens and not processor:
        raise UserError(f"--max_image_tokens is for a model that can see, and {flags.model_name} cannot.", "Remove it.")
    if processor and not is_all_read and (found or flags.max_image_tokens):
        return processor.max_tokens
    for flag, is_given in (("image_cache", flags.image_cache is True), ("fetch_images", flags.fetch_images)):
        if is_given and not found:
            log.warning(f"--{flag} has no effect, because the rows have no images.")
    if flags.max_image_tokens and not found:
        log.warning("The rows have no images, so --max_image_tokens applies only to later prompts.")
    return found


def _images_of(job: Job) -> Iterator[Image]:
    for sampler in (job.data.training, *job.data.held_out.values()) if job.data else ():
        yield from sampler.images()  # type: ignore[union-attr]  # a stream is never cached


def _tokens_by_image(job: Job, most_tokens: int) -> dict[str, int]:
    if job.data:
        return {image.digest: image.expansion.tokens for image in _images_of(job)}
    return {"one in each row": most_tokens * (job.rows or job.steps * job.workload.rows_per_step)}


def _has_room(spec: ModelSpec, tokens: dict[str, int], device: torch.device) -> bool:
    cached = FeatureCache(spec, device)
    needed = sum(count for digest, count in tokens.items() if not cached.has(digest, count)) * bytes_per_token(spec)
    sizes = ModelSizes.of(spec, base_on_meta(spec))
    for_model = sizes.files if spec.pretrained.files.missing() else 0
    if sizes.is_worth_caching and spec.config.weight_cache:
        is_filled = WeightSupply(spec, device, OneProcess()).entry.is_complete()
        for_model = 0 if is_filled else sizes.cache + min(for_model, sizes.few_files)
    return not needed or needed <= MAX_DISK_SHARE * (free_bytes(cached.folder) - for_model)
