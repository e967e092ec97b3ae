"""A callback that finishes a run once its evaluation loss is low enough: python examples/stop_at_target.py [YAML]"""

import sys
from pathlib import Path

import yaml

import fsdpqlora


class StopAtLoss(fsdpqlora.Callback):
    def __init__(self, target: float) -> None:
        self.target = target

    def on_evaluate(self, state: fsdpqlora.State) -> None:
        if state.metrics["eval_loss"] < self.target:
            if state.is_main:  # every rank runs the callback
                print(f"The loss is below {self.target} after step {state.step}.")
            state.stop()


flags = yaml.safe_load(Path(sys.argv[1] if sys.argv[1:] else "examples/demo.yaml").read_text())
config = fsdpqlora.Config(**flags | {"eval_steps": 5, "output_dir": f"{flags['output_dir']}-stopped"})
fsdpqlora.train(config, callbacks=[StopAtLoss(0.1)])
