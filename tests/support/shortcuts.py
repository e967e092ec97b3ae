"""Makes toy runs quick. The probe, the trace, the divergence check and the plot are most of a toy run's time."""

from contextlib import contextmanager
from dataclasses import dataclass, fields
from unittest.mock import patch

import fsdpqlora
from fsdpqlora.config.flags import AdapterFlags, ModelFlags, recipe_of
from fsdpqlora.data.batch import START
from fsdpqlora.distributed.dtensor import full_tensor
from fsdpqlora.distributed.rendezvous import join_world
from fsdpqlora.engine import set_up_job
from fsdpqlora.model.build import assemble_from_files, parallelize_and_load
from fsdpqlora.model.cache.supply import WeightSupply
from fsdpqlora.planning.hardware.machine import agree_on_machine
from fsdpqlora.planning.planner import Planner
from fsdpqlora.planning.tracing.trace import _guess
from fsdpqlora.training import setup
from fsdpqlora.training.callbacks import sample_loss
from fsdpqlora.training.preflight import preflight
from fsdpqlora.training.step import TrainStep

_results = {}


@dataclass(frozen=True)
class Steps:
    steps: list[dict]  # each step's metrics
    adapter: dict  # the trained tensors, by PEFT's names
    kernels: str


@contextmanager
def model_for_training(config):
    with join_world(config, config.sharding_strategy) as world:
        job = set_up_job(config, world)
        with WeightSupply(job.spec, world.device, world) as supply:
            plan, kernels, world = preflight(job, agree_on_machine(job.machine, world), supply, world)
            model = assemble_from_files(job.spec, supply.tensors(), kernels, world)
        model.image_feeder = job.image_feeder(model.stored, world)
        parallelize_and_load(model, plan.policy, world)
        yield job, plan, model, world


def take_steps(config, between_steps=lambda model, world: None):
    """Trains without the loop, and so without a folder, checkpoint, plot or model card."""
    with model_for_training(config) as (job, plan, model, world):
        train_step = TrainStep(model, job.objective, job.optimizer, world)
        steps = job.step_source(plan.batch_size, world).training(START, job.steps)
        metrics = []
        for number, step in enumerate(steps, start=1):
            between_steps(model, world)
            metrics.append(train_step.step(number, step))
        adapter = {name: full_tensor(weight).detach().cpu().numpy() for name, weight in train_step.weights.items()}
        return Steps(metrics, adapter, model.module.kernels.name)


@dataclass(frozen=True)
class WithShortcuts:
    """Calls `function(config)` on a rank. A function that patches anything does not fill the cache."""

    function: object

    def __call__(self, config):
        stores = self.function in (fsdpqlora.train, take_steps)
        with (
            _ready_probe_and_plan(config, stores),
            patch.object(sample_loss, "SAMPLE_EXAMPLES", 3),
            patch("matplotlib.figure.Figure.savefig"),  # loss.png is then empty
            patch("os.fsync"),
        ):
            return self.function(config)


@contextmanager
def _ready_probe_and_plan(config, stores):
    probe_model, trace = setup.probe_model, Planner._trace

    def cached(key, compute, *arguments):
        result = _results.get(key) or compute(*arguments)
        if stores:
            _results[key] = result
        return result

    def ready_probe(hf_config, model):
        checkpointing = model.use_gradient_checkpointing is False, model.reentrant_checkpointing
        recipe = recipe_of(model).adds_layers, model.expansion_rate, model.llama_pro_path
        return cached((repr(hf_config), model.context_length, checkpointing, recipe), probe_model, hf_config, model)

    def ready_trace(planner, inputs):
        spec = planner.spec
        has_no_choice = isinstance(config.batch_size, int) and not (inputs.on_gpu or config.host_memory)
        if has_no_choice and spec.pretrained.hf_config.model_type == "llama":
            return _guess(planner.proxy, inputs.tokens)  # any estimate fits, and tests/planning traces Llama
        flags = [getattr(spec.config, field.name) for group in (ModelFlags, AdapterFlags) for field in fields(group)]
        structure = repr((flags, type(planner.objective), spec.pretrained.hf_config, spec.pretrained.added_ids))
        return cached((structure, spec.probe, repr(spec.resumed_adapters), inputs), trace, planner, inputs)

    with patch.object(setup, "probe_model", ready_probe), patch.object(Planner, "_trace", ready_trace):
        yield
