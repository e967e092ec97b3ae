"""Builds the optimizer that `--optimizer` names."""

import torch
from torch import Tensor

from fsdpqlora.config.defaults import optimizer_settings
from fsdpqlora.config.flags import Config


def make_optimizer(config: Config, steps: int, parameters: list[Tensor]) -> torch.optim.Optimizer:
    name = config.optimizer.removeprefix("fused_")
    settings = optimizer_settings(config, steps)
    lr = settings["lr"]
    decay = settings["wd"]
    if name in ("sgd", "adadelta"):
        return (torch.optim.SGD if name == "sgd" else torch.optim.Adadelta)(parameters, lr=lr, weight_decay=decay)
    kind = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return kind(
        parameters,
        lr=lr,
        betas=(settings["adam_beta1"], settings["adam_beta2"]),
        eps=settings["adam_epsilon"],
        weight_decay=decay,
        fused=True,  # the other form makes a temporary copy of its state
    )
