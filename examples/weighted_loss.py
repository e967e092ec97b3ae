"""A loss in which digits count five times as much as other tokens: python examples/weighted_loss.py [YAML]"""

import sys
from pathlib import Path

import torch
import yaml
from transformers import PreTrainedTokenizerBase

import fsdpqlora


class WeightedDigits(fsdpqlora.Objective):
    def setup(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.digits = torch.tensor([index for token, index in tokenizer.get_vocab().items() if token.isdigit()])

    def weights(self, batch: fsdpqlora.Batch) -> torch.Tensor:
        return 1 + 4 * torch.isin(batch.targets, self.digits.to(batch.targets.device))

    def loss(self, logprobs: torch.Tensor, batch: fsdpqlora.Batch) -> torch.Tensor:
        return -self.weights(batch) * logprobs

    def normalizer(self, batch: fsdpqlora.Batch) -> torch.Tensor:
        return self.weights(batch).sum()


flags = yaml.safe_load(Path(sys.argv[1] if sys.argv[1:] else "examples/demo.yaml").read_text())
fsdpqlora.train(fsdpqlora.Config(**flags | {"output_dir": f"{flags['output_dir']}-digits"}), objective=WeightedDigits())
