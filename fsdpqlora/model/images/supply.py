"""Gives a rank its images' features: from a cache that is filled before the decoder loads, or from the tower."""

from collections.abc import Iterable
from functools import cache, lru_cache, partial
from itertools import islice

from torch import Tensor

from fsdpqlora.data.images.image import Image
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import UserError
from fsdpqlora.model.images.feature_cache import FeatureCache
from fsdpqlora.model.images.inputs import ImageFeeder
from fsdpqlora.model.images.tower import Tower
from fsdpqlora.model.spec import ModelSpec
from fsdpqlora.system.logging import Progress, log
from fsdpqlora.weights.lazy import LazyStateDict

ROUND_IMAGES = 4  # for each rank of a machine
RECENT_IMAGES = 2  # a prompt's image may span two steps of generation


def feeder_with_tower(spec: ModelSpec, stored: LazyStateDict | None, world: World) -> ImageFeeder:
    """Keeps the tower on the device. It reads features that a run has cached, and writes none."""
    assert spec.images
    with world.together():
        tower = Tower(spec, stored, world.device)
    cached = FeatureCache(spec, world.device)

    @lru_cache(RECENT_IMAGES)
    def features_of(image: Image) -> Tensor:
        return cached.read(image) if cached.has(image.digest, image.expansion.tokens) else tower(image)

    return ImageFeeder(spec.images.rules, features_of, world.device)


def feeder_with_cache(
    spec: ModelSpec, stored: LazyStateDict | None, images: Iterable[Image], world: World
) -> ImageFeeder:
    """Fills each machine's cache with rank 0's `images`, and then frees the tower."""
    assert spec.images
    cached = FeatureCache(spec, world.device)
    by_digest = {image.digest: image for image in images}
    wanted = world.broadcast({digest: image.expansion.tokens for digest, image in by_digest.items()})
    own = [digest for digest in wanted if world.local_rank == 0 and not cached.has(digest, wanted[digest])]
    missing = sorted({digest for machine in world.all_gather_object(own) for digest in machine})
    tower = cache(partial(Tower, spec, stored, world.device))

    def fill(images: list[Image]) -> None:
        try:
            for image in images[world.local_rank :: world.local_size]:
                if not cached.has(image.digest, image.expansion.tokens):
                    cached.write(image, tower()(image))
        except OSError as error:
            raise _unwritable(cached, error) from None

    with world.together():
        try:
            cached.hold()
        except OSError as error:
            raise _unwritable(cached, error) from None
    log.info(f"Of {len(wanted):,} distinct images, {len(wanted) - len(missing):,} have their features in the cache")
    size = ROUND_IMAGES * world.broadcast(world.local_size)
    upcoming = (by_digest[digest].to_send("content") for digest in missing)
    with Progress("Running the vision tower" if missing else None, len(missing)) as progress:
        while sent := world.run_on_main(lambda: list(islice(upcoming, size))):
            with world.together():
                fill(sent)
            progress.advance(len(sent))
    tower.cache_clear()
    world.reset_memory_stats()
    return ImageFeeder(spec.images.rules, cached.read, world.device)


def _unwritable(cached: FeatureCache, error: OSError) -> UserError:
    return UserError(
        f"The images' features cannot be written to {cached.folder} ({error.strerror}).",
        "Make room there, set XDG_CACHE_HOME to another disk, or pass --image_cache false.",
    )
