"""Gives the model the weights that the run began with, which a reference needs. The frozen ones never change."""

from collections.abc import Iterator
from contextlib import contextmanager

from fsdpqlora.distributed.dtensor import local_tensor
from fsdpqlora.errors import UserError
from fsdpqlora.model.adapters.serialization import SavedAdapter
from fsdpqlora.model.parallel.fsdp import reshard
from fsdpqlora.objectives.context import RunContext
from fsdpqlora.runs.resume import START_OVER
from fsdpqlora.weights.fingerprint import has_fingerprint


class InitialWeights:
    """Keeps this rank's trainable shards in RAM, as they are before any checkpoint is loaded."""

    def __init__(self, run: RunContext) -> None:
        restore_init_adapter(run)
        self._module = run.model.module
        self._weights = list(run.model.trained_tensors().values())
        self._others = [local_tensor(weight).to("cpu", copy=True) for weight in self._weights]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:  # also after a signal, because the trained weights are saved next
            self._swap()

    def _swap(self) -> None:
        reshard(self._module)
        for index, shard in enumerate(map(local_tensor, self._weights)):
            current = shard.to("cpu", copy=True)
            shard.copy_(self._others[index])
            self._others[index] = current


def restore_init_adapter(run: RunContext) -> None:
    """Loads a resumed run's --init_adapter, which must still have the weights that the run began with."""
    config = run.model.spec.config
    if not (run.resume and config.init_adapter and run.model.adapter_spec):
        return
    with run.world.together():
        adapter = SavedAdapter.open(config.init_adapter, config.lora_dropout)
        if not has_fingerprint(adapter.tensors, run.resume.record.init_adapter_fingerprint):
            raise UserError(
                f"The run's reference needs --init_adapter {config.init_adapter}, which has changed.",
                f"Restore the original adapter. {START_OVER}",
            )
    adapter.with_model_names(run.model.adapter_spec.saved_names).fill(run.model.added_tensors())
