"""Starts the ranks with torchrunx: python examples/with_torchrunx.py FLAGS.yaml [RANKS_A_HOST [HOST ...]]"""

import sys
from pathlib import Path

import torch
import torchrunx
import yaml

import fsdpqlora

if __name__ == "__main__":
    config = fsdpqlora.Config(**yaml.safe_load(Path(sys.argv[1]).read_text()))
    gpus = torch.cuda.device_count()
    launcher = torchrunx.Launcher(
        hostnames=sys.argv[3:] or ["localhost"],
        workers_per_host=int(sys.argv[2]) if sys.argv[2:] else gpus or 2,
        backend=None,  # fsdpqlora then makes the group. It also joins one that exists
        copy_env_vars=(*torchrunx.DEFAULT_ENV_VARS_FOR_COPY, "HF_*", "WANDB_*"),
    )
    print(launcher.run(fsdpqlora.train, config).rank(0)["status"])
