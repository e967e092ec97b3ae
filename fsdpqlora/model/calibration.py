"""Finds the scales and the outlier inputs for `--int8_matmul`, by one forward pass of the model before any training."""

import numpy as np
import torch

from fsdpqlora.data.batch import collate
from fsdpqlora.data.document import IGNORED, Document
from fsdpqlora.model.causal_lm import CausalLM
from fsdpqlora.model.parallel.fsdp import reshard
from fsdpqlora.model.quantization.int8 import int8_matmuls
from fsdpqlora.model.spec import ModelSpec

# The text is fixed, so that the outliers depend neither on the training data nor on how a step is split.
SENTENCE = (
    'On 12 March, the harbour master wrote: "High tide is at 6:45, so 3 of the 14 boats (about 21%) must wait."\n\n'
    "Question: How many boats can leave? Answer: 14 - 3 = 11, and they left before the rain began."
)
MAX_TOKENS = 64


@torch.no_grad()
def calibrate_int8(module: CausalLM, spec: ModelSpec, device: torch.device) -> None:
    """Runs while the adapters still add nothing, so that a resumed run finds the same outliers."""
    pretrained = spec.pretrained
    ids = pretrained.tokenizer(SENTENCE)["input_ids"] if pretrained.tokenizer is not None else range(MAX_TOKENS)
    length = min(MAX_TOKENS, pretrained.max_positions or MAX_TOKENS)
    tokens = np.array(ids[:length]) % pretrained.vocab_size
    document = Document(np.stack([tokens, np.append(IGNORED, tokens[1:])], axis=1), 0)
    batch = collate([document], salt=0).map(lambda array: torch.from_numpy(array).to(device))
    for int8 in int8_matmuls(module):
        int8.wants_calibration = True
    with spec.precision.casting(device):
        module.eval()(batch)
    for int8 in int8_matmuls(module):
        int8.is_enabled = not int8.wants_calibration  # a layer that was not called stays exact
        int8.wants_calibration = False
    reshard(module)
