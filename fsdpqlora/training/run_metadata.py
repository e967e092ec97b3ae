"""Gathers the facts that `run.json` holds from the start of a run."""

import os
import platform
import secrets
import socket
from dataclasses import replace
from importlib import metadata

from fsdpqlora.config.defaults import optimizer_defaults
from fsdpqlora.config.flags import Flags, explicit_rows_per_step, method_name, step_size
from fsdpqlora.distributed.world import World
from fsdpqlora.errors import counted
from fsdpqlora.kernels.dispatch import Kernels
from fsdpqlora.model.build import Model
from fsdpqlora.model.hf.vision_language import is_vision_language
from fsdpqlora.model.quantization.experts import QuantizedExperts
from fsdpqlora.planning.plan import Plan
from fsdpqlora.planning.report import as_json
from fsdpqlora.runs.record import KEPT_ON_RESUME, RunRecord
from fsdpqlora.system.version import VERSION
from fsdpqlora.training.setup import TrainingJob
from fsdpqlora.training.template_tokens import template_tokens_flag
from fsdpqlora.weights.fingerprint import fingerprint
from fsdpqlora.weights.quant_methods import quant_method

PACKAGES = ("torch", "transformers", "bitsandbytes", "hqq", "triton")


def describe_run(job: TrainingJob, model: Model, plan: Plan, kernels: Kernels, step: int, world: World) -> RunRecord:
    pretrained = job.pretrained
    earlier = job.resume.record if job.resume else RunRecord()
    start = model.adapter_spec.init_adapter if model.adapter_spec else None
    record = RunRecord(
        config=_resolved_flags(job, model),
        versions={"python": platform.python_version(), "fsdpqlora": VERSION}
        | {package: _version(package) for package in PACKAGES},
        device=world.device.type,
        device_name=world.device_name(),
        world_size=world.size,
        ranks=world.all_gather_object({"host": socket.gethostname(), "pid": os.getpid()}),
        kernels=kernels.name,
        matmuls=kernels.matmuls,
        precision=job.spec.precision.name,
        plan=as_json(plan),
        rows_per_step=plan.rows_per_step,
        rows_per_step_typed=explicit_rows_per_step(job.plan, world.size) is not None,
        base_model=pretrained.files.name,
        model_commit=pretrained.files.commit,
        model_fingerprint=world.run_on_main(lambda: fingerprint(model.stored) if model.stored else None),
        init_adapter_fingerprint=earlier.init_adapter_fingerprint or (fingerprint(start.tensors) if start else None),
        data_fingerprint=job.summary.fingerprint,
        eval_fingerprint=job.summary.eval_fingerprint,
        metric_fingerprints=job.metric_fingerprints,
        custom_objective=job.custom_objective,
        quantized_experts=any(isinstance(module, QuantizedExperts) for module in model.module.modules()),
        unquantized_linears=model.unquantized_linears,
        base_quant_method=quant_method(pretrained.quantization) if pretrained.quantization else None,
        prompt_formats=job.summary.template.formats,
        has_own_template=bool(pretrained.shipped_template),
        sees_images=is_vision_language(pretrained.hf_config),
        image_tokens=job.image_tokens,
        end_tokens=job.summary.template.end_tokens,
        steps=step,
        result_steps=earlier.result_steps if job.resume and job.resume.has_result else None,
        wandb_id=earlier.wandb_id or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4),
    )
    return replace(record, **{name: getattr(earlier, name) for name in KEPT_ON_RESUME}) if job.resume else record


def _resolved_flags(job: TrainingJob, model: Model) -> Flags:
    """Returns the flags with every computed default filled in, so that a resumed run keeps the same values."""
    flags = job.flags
    resolved = optimizer_defaults(flags, job.steps) | job.objective.settings
    resolved |= {"batch_size": job.plan.batch_size, "rows_per_step": job.workload.rows_per_step}
    resolved["template_tokens"] = template_tokens_flag(job.model, job.pretrained)
    converted = replace(flags, **resolved)
    resolved = {flag: getattr(converted, flag) for flag in resolved}
    if model.adapter_spec:  # not converted to a float, because a saved reference is matched by these values' JSON
        resolved |= {"lora_rank": model.adapter_spec.settings.rank, "lora_alpha": model.adapter_spec.settings.alpha}
    if model.experts:
        resolved["router_aux_loss_coef"] = model.module.aux_loss_coef
        if model.adapter_spec:
            resolved["expert_lora_rank"] = model.adapter_spec.expert_rank
    return job.recorded_flags(job.summary.template.formats, job.summary.reasoning_column, **resolved)


def announcement(record: RunRecord, steps: int) -> str:
    config = record.config
    method = method_name(
        config.train_type, record.custom_objective["name"] if record.custom_objective else config.objective
    )
    return (
        f"Training {config.llama_pro_path or config.model_name} by {method} on "
        f"{record.world_size} x {record.device_name}, in {record.precision} with {record.kernels} kernels: "
        f"{counted(steps, 'step')} of {step_size(record.rows_per_step, config.num_generations)}, "
        f"at a learning rate of {config.lr:g}"
    )


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
