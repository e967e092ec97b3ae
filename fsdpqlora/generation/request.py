"""Defines what a caller asks the generator for, and what it gets back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fsdpqlora.data.images.image import Image
from fsdpqlora.errors import UserError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0  # 0 decodes greedily
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    seed: int | None = None

    @classmethod
    def from_flags(cls, **flags: float | None) -> "Sampling":
        """Refuses a flag that greedy decoding would ignore."""
        sampling = cls(**flags)  # type: ignore[arg-type]
        for flag in ("top_p", "top_k", "min_p", "seed"):
            if not sampling.temperature and getattr(sampling, flag) != getattr(cls, flag):
                raise UserError(f"--{flag} needs a --temperature above 0.", "Pass one, such as 0.7.")
        return sampling


GREEDY = Sampling()


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling = GREEDY
    # With labels, the prompt is scored and not answered. They are unshifted, and `IGNORED` where there is no target.
    labels: list[int] | None = None
    group: int | None = None  # requests with one prompt and one number go to the same replica, which computes it once
    images: Sequence[Image] = ()  # at least those whose placeholders the prompt has


def most_image_tokens(requests: Iterable[Request]) -> int:
    return max((image.expansion.tokens for request in requests for image in request.images), default=0)


@dataclass(eq=False)
class Completion:
    """Holds a request's answer, which grows with each step."""

    request: Request
    tokens: list[int] = field(default_factory=list)  # with the end token
    logprobs: list[float] = field(default_factory=list)  # of the tokens at any temperature above 0, or of the targets
    cached_tokens: int = 0  # how many of the prompt's tokens were in the KV cache already
    is_finished: bool = False
    error: UserError | None = None  # why it finished without a whole answer
