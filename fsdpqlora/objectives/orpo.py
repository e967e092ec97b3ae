"""Implements odds ratio preference optimization, which has no reference. With p an answer's mean `log p` per token:

log_odds = p - log(1 - exp(p))
loss = -beta * log sigmoid(chosen log_odds - rejected log_odds), plus the supervised loss
"""

from dataclasses import replace

import numpy as np

from fsdpqlora.data.document import Document, first_target
from fsdpqlora.objectives.base import Tensor
from fsdpqlora.objectives.pairwise import Answers, PairwiseObjective, logsigmoid
from fsdpqlora.objectives.preference import AnswerBatch

NEARLY_CERTAIN = -1e-7  # a mean log-probability that has rounded to 0 would have infinite odds


class Orpo(PairwiseObjective):
    defaults = {"beta": 0.1, "sft_weight": 1.0}
    adapter_lr = 2e-4
    may_lower_likelihood = False

    def rewards(self, answers: Answers) -> Tensor:
        return self.settings["beta"] * answers.mean_logprobs

    def pair_losses(self, chosen: Answers, rejected: Answers) -> Tensor:
        return -self.settings["beta"] * logsigmoid(_log_odds(chosen) - _log_odds(rejected))

    def collate(self, documents: list[Document], salt: int, shares_prefixes: bool) -> AnswerBatch[np.ndarray]:
        """Makes each chosen answer's prompt a target too, after the targets that `target_counts` counts."""
        batch = super().collate(documents, salt, shares_prefixes)
        starts = np.cumsum([0, *(len(document.tokens) for document in documents[:-1])])
        places = np.concatenate(
            [start + np.arange(1, first_target(each.tokens)) for start, each in zip(starts, documents, strict=True)]
        )
        tokens = np.arange(sum(batch.seq_lens)) if batch.unshare_indices is None else batch.unshare_indices
        places = places[batch.input_ids[tokens[places]] >= 0]  # an image's placeholders are never targets
        return replace(
            batch,
            logit_indices=np.concatenate([batch.logit_indices, tokens[places - 1]]),
            targets=np.concatenate([batch.targets, batch.input_ids[tokens[places]]]),
        )


def _log_odds(answers: Answers) -> Tensor:
    logprobs = answers.mean_logprobs.clamp(max=NEARLY_CERTAIN)
    return logprobs - (-logprobs.expm1()).log()
