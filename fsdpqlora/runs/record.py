"""Defines `run.json`. docs/formats.md describes its fields."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from fsdpqlora.config.flags import Flags
from fsdpqlora.runs.migrations import FORMAT_VERSION, read_run_json


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    format_version: int = FORMAT_VERSION
    status: str = "running"  # or "stopped", "failed" or "finished"
    config: Flags = field(default_factory=Flags)

    # The machine, and what was chosen for it.
    versions: dict[str, str | None] = field(default_factory=dict)
    device: str = ""
    device_name: str = ""
    world_size: int = 0
    ranks: list[dict[str, Any]] = field(default_factory=list)  # each rank's `host` and `pid`
    kernels: str = ""
    matmuls: dict[str, str] = field(default_factory=dict)
    precision: str = ""
    plan: dict[str, Any] = field(default_factory=dict)
    rows_per_step: int = 0
    rows_per_step_typed: bool = False  # whether explicit flags set `rows_per_step`, instead of the data

    # The identity of the model and the data.
    base_model: str = ""
    model_commit: str | None = None
    model_fingerprint: str | None = None
    init_adapter_fingerprint: str | None = None
    data_fingerprint: str = ""
    eval_fingerprint: str | None = None  # of the data that the losses in metrics.jsonl are from
    metric_fingerprints: dict[str, str] = field(default_factory=dict)  # of what gave the scores in metrics.jsonl
    custom_objective: dict[str, Any] | None = None  # the `name` and `fingerprint` of a loss from Python

    # What resuming, generating, merging and the model card need.
    quantized_experts: bool = False
    unquantized_linears: list[str] = field(default_factory=list)
    base_quant_method: str | None = None
    prompt_formats: list[str] = field(default_factory=list)
    has_own_template: bool = False
    sees_images: bool = False
    image_tokens: int = 0  # of the largest image that the run or its first stage had. 0 if neither had images
    end_tokens: list[int] = field(default_factory=list)

    # Progress and results.
    steps: int = 0
    result_steps: int | None = None
    planned_steps: int | None = None  # of a run that finished early
    load_seconds: float | None = None
    tokens_per_second: float | None = None
    loss: float | None = None
    first_eval_loss: float | None = None
    eval_loss: float | None = None
    test_loss: float | None = None
    int8_gradient_error: float | None = None
    allowances_gib: dict[str, float] = field(default_factory=dict)
    wandb_id: str | None = None
    pushed_to: str | None = None
    files: list[str] = field(default_factory=list)  # each file is listed before it is written
    card_checksums: list[str] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)  # all other keys, such as `reward_accuracy`

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "extra"} | self.extra

    def quantization(self) -> dict[str, Any]:
        """Returns the fields of `ModelConfig` that quantize the same layers as this run did."""
        return {"unquantized_linears": tuple(self.unquantized_linears), "quantized_experts": self.quantized_experts}


# A resumed run keeps these facts from its earlier record.
KEPT_ON_RESUME = ("rows_per_step_typed", "eval_fingerprint", "metric_fingerprints", "int8_gradient_error")


def read_record(folder: Path) -> RunRecord | None:
    """Returns the folder's record, or None if the folder has no `run.json` from fsdpqlora."""
    if not (content := read_run_json(folder)):
        return None
    known = {each.name: content.pop(each.name) for each in fields(RunRecord) if each.name in content.keys() - {"extra"}}
    return RunRecord(config=Flags.from_dict(known.pop("config")), **known, extra=content)
