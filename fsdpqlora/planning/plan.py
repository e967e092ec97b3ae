"""Defines a `Plan`: a run's memory settings, what they need and how fast they are projected to be."""

from dataclasses import dataclass

from fsdpqlora.config.flags import Strategy
from fsdpqlora.model.cache.describe import ModelSizes
from fsdpqlora.model.parallel.memory_policy import MemoryPolicy
from fsdpqlora.planning.generation import GenerationPlan
from fsdpqlora.planning.hardware.machine import Machine
from fsdpqlora.planning.memory import MemoryUse
from fsdpqlora.weights.cache.storage import Storage


@dataclass(frozen=True)
class Plan:
    machine: Machine
    layers: int
    strategy: Strategy
    policy: MemoryPolicy
    rows_per_step: int
    batch_size: int
    micro_steps: int
    max_documents: int  # of a micro-batch
    needs: MemoryUse
    sizes: ModelSizes
    storage: Storage  # the least that the run needs, until a real machine's disks decide
    outputs: int  # the bytes of the checkpoints and the result
    merged: int  # the bytes of the model that `merge` writes
    step_tokens: float  # on average
    step_seconds: float = 0  # a projection
    image_features: int = 0  # their bytes on the disk
    generation: GenerationPlan | None = None  # for a run that generates between its steps
    answers_per_row: int | None = None  # for a run that samples. Its `batch_size` counts answers
    sampling_seconds: float = 0  # the part of `step_seconds` that the rollouts take

    @property
    def tokens_per_second(self) -> float:
        return self.step_tokens / self.step_seconds

    @property
    def gpu_bytes(self) -> int:
        return sum(self.needs.gpu.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.needs.host.values())

    @property
    def disk_parts(self) -> dict[str, int]:
        caches, keeps_sources = self.storage
        files = {"model_files": self.sizes.files} if keeps_sources else {"a_few_model_files": self.sizes.few_files}
        files |= {"image_features": self.image_features} if self.image_features else {}
        return files | {"weight_cache": self.sizes.cache if caches else 0, "checkpoints_and_result": self.outputs}

    @property
    def disk(self) -> int:
        return sum(self.disk_parts.values())

    @property
    def disk_with_merge(self) -> int:
        return self.disk + self.merged

    @property
    def disk_with_gguf(self) -> int:
        """Returns the peak of `merge --gguf`, where the merged model lies beside its equally large conversion."""
        return self.disk + 2 * self.merged

    @property
    def fits_the_gpu(self) -> bool:
        return self.gpu_bytes <= (self.machine.gpu_memory or 0)

    @property
    def trains_within_memory(self) -> bool:
        return self.fits_the_gpu and self.host_bytes <= self.machine.host_memory

    @property
    def fits(self) -> bool:
        return self.trains_within_memory and (not self.generation or self.generation.fits)

    @property
    def shortfall(self) -> float:
        """Returns the bytes that each rank lacks, on its GPU and in RAM together."""
        machine = self.machine
        in_ram = max(0, self.host_bytes - machine.host_memory) / machine.local_ranks
        return in_ram + max(0, self.gpu_bytes - (machine.gpu_memory or 0))

    @property
    def working_bytes(self) -> int:
        """Returns a rank's working memory, which is an upper bound on what slicing can save."""
        return self.needs.gpu["working"] if self.needs.gpu else self.needs.host["working"] // self.machine.local_ranks
