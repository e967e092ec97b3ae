"""Runs a model's own image processor, with its saved settings lowered to `--max_image_tokens`."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import PIL.Image

from fsdpqlora.config.flags import DEFAULT_IMAGE_TOKENS
from fsdpqlora.data.images.image import Expansion
from fsdpqlora.data.readers.rows import BadRow
from fsdpqlora.errors import UserError, first_line
from fsdpqlora.system.atomic import write_json

SETTINGS_FILES = ("processor_config.json", "preprocessor_config.json")
GEMMA_4_BUDGETS = (1120, 560, 280, 140, 70)
ROUNDING = 1.15  # an image that loses less than this factor of its pixels is only rounded to whole patches


@dataclass(frozen=True)
class ImageProcessor:
    """Loads transformers' processor on first use, so that a run without images never needs it."""

    model_name: str
    revision: str | None
    hf_config: Any
    max_tokens: int = DEFAULT_IMAGE_TOKENS
    trust_remote_code: bool = False
    _expansions: dict[tuple[int, int], Expansion] = field(default_factory=dict, compare=False, repr=False)

    @property
    def identity(self) -> list[Any]:
        """Returns what decides the processor's results, without loading it."""
        files = [] if self.revision else [Path(self.model_name, name) for name in ("config.json", *SETTINGS_FILES)]
        settings = [file.read_text("utf-8") for file in files if file.is_file()]
        has_torchvision = find_spec("torchvision") is not None  # it resizes a little differently from Pillow
        return [self.model_name, self.revision, self.max_tokens, settings, has_torchvision]

    def expand(self, size: tuple[int, int]) -> Expansion:
        """Returns the tokens of any image with this width and height."""
        if size not in self._expansions:
            self._expansions[size] = self._expand(size)
        if (expansion := self._expansions[size]).tokens > self.max_tokens:
            cause = f"takes {expansion.tokens:,} tokens, and this model's processor cannot make it {self.max_tokens:,}."
            raise BadRow("too many image tokens", f"{cause} Train with a higher --max_image_tokens.")
        return expansion

    def inputs(self, image: PIL.Image.Image) -> dict[str, Any]:
        """Returns the tensors that the processor makes of one image, such as `pixel_values`."""
        return dict(self._process(image, return_tensors="pt"))

    def save(self, folder: Path) -> None:
        """Writes the lowered settings, with which transformers and servers make the tokens that were trained on."""
        processor = self._processor
        write_json(folder / SETTINGS_FILES[0], processor.to_dict())
        processor.image_processor.to_json_file(folder / SETTINGS_FILES[1])

    @property
    def settings(self) -> dict[str, Any]:
        return self._processor.image_processor.to_dict()

    def _process(self, image: PIL.Image.Image, **options: Any) -> Any:
        processor = self._processor
        return processor(text=[processor.image_token], images=[[image]], add_special_tokens=False, **options)

    def _expand(self, size: tuple[int, int]) -> Expansion:
        processor = self._processor
        try:
            found = self._process(PIL.Image.new("RGB", size), return_text_replacement_offsets=True)
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            raise BadRow("odd image", f"is refused by the model's processor ({first_line(error)}).") from None
        text = found["text_replacement_offsets"][0][0]["replacement"]
        placeholder = processor.tokenizer.convert_ids_to_tokens(self.hf_config.image_token_id)
        if not (tokens := text.count(placeholder)):
            raise BadRow("odd image", "gets no token from the model's processor.")
        images = processor.image_processor
        grid = None
        if "image_grid_thw" in found:
            _, rows, columns = (int(side) // images.merge_size for side in found["image_grid_thw"][0])
            grid = rows, columns
        pixels = _count_values(found["pixel_values"]) / 3 / getattr(images, "temporal_patch_size", 1)
        return Expansion(tokens, grid, math.prod(size) > ROUNDING * pixels, processor.image_token, placeholder, text)

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoProcessor

        check_transformers_version()
        try:
            processor = AutoProcessor.from_pretrained(
                self.model_name, revision=self.revision, trust_remote_code=self.trust_remote_code
            )
        except Exception as error:  # transformers has no error type of its own
            if "torchvision" in str(error).lower():
                fix = "Run `pip install torchvision`, with the same --index-url as for torch if that had one."
                raise UserError(f"The image processor of {self.model_name} needs torchvision.", fix) from None
            raise UserError(
                f"The processor of {self.model_name} cannot be loaded ({first_line(error)}).",
                f"Check that the model has its {' or '.join(SETTINGS_FILES)}.",
            ) from None
        has_tokens = getattr(processor, "image_token", None) and hasattr(self.hf_config, "image_token_id")
        if not (has_tokens and hasattr(processor, "image_processor")):
            raise UserError(f"The model_type {self.hf_config.model_type} cannot be trained on images.")
        _lower_settings(processor, self.max_tokens)
        return processor


def check_transformers_version() -> None:
    if tuple(map(int, version("transformers").split(".")[:2])) < (5, 27):
        raise UserError("Images need transformers 5.27.", "Run `pip install 'transformers>=5.27,<5.28'`.")


def _count_values(nested: Any) -> int:
    return sum(map(_count_values, nested)) if isinstance(nested, list | tuple) else math.prod(nested.shape)


def _lower_settings(processor: Any, most: int) -> None:
    """Each family has its own setting for an image's size. Some, such as LLaVA and Gemma 3, have only one size."""
    images = processor.image_processor
    if hasattr(images, "max_soft_tokens"):  # Gemma 4
        fitting = next((budget for budget in GEMMA_4_BUDGETS if budget <= most), GEMMA_4_BUDGETS[-1])
        images.max_soft_tokens = processor.image_seq_length = min(images.max_soft_tokens, fitting)
    elif hasattr(images, "merge_size"):  # Qwen, whose two "edges" count pixels
        largest = min(images.size["longest_edge"], most * (images.patch_size * images.merge_size) ** 2)
        # A small image is scaled up to at least the smallest size, and each side is then rounded up.
        _set_size(images, shortest_edge=min(images.size["shortest_edge"], largest // 4), longest_edge=largest)
    elif hasattr(processor, "spatial_merge_size"):  # Mistral 3
        side = math.isqrt(most) * processor.patch_size * processor.spatial_merge_size
        _set_size(images, longest_edge=min(images.size["longest_edge"], side))
    elif hasattr(images, "max_patches") and hasattr(processor, "downsample_ratio"):  # Llama 4, with an overview too
        per_tile = (images.size["height"] // processor.patch_size) ** 2 // processor.downsample_ratio
        images.max_patches = min(images.max_patches, max(1, most // per_tile - 1))
    elif hasattr(images, "do_image_splitting") and hasattr(processor, "image_seq_len"):  # Idefics3 and SmolVLM
        _lower_tiles(processor, most)


def _lower_tiles(processor: Any, most: int) -> None:
    """Takes fewer tiles, then only the overview of the whole image, and then a smaller overview."""
    images = processor.image_processor
    tile = images.max_image_size["longest_edge"]
    across = math.isqrt(max(0, most // processor.image_seq_len - 1))
    if across > 1:
        _set_size(images, longest_edge=min(images.size["longest_edge"], across * tile))
        return
    if most < processor.image_seq_len:
        tile = tile // math.isqrt(processor.image_seq_len) * math.isqrt(most)
        processor.image_seq_len = math.isqrt(most) ** 2
    images.do_image_splitting = False
    images.max_image_size = {"longest_edge": tile}
    _set_size(images, longest_edge=min(images.size["longest_edge"], tile))


def _set_size(images: Any, **size: int) -> None:
    images.size = type(images.size)(**size)
