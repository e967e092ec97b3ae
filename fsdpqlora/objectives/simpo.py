"""Implements simple preference optimization, which has no reference. With p an answer's mean `log p` per token:

m = beta * (chosen p - rejected p) - gamma
loss = -(1 - e) * log sigmoid(m) - e * log sigmoid(-m), with e the label smoothing
"""

from fsdpqlora.objectives.base import Tensor
from fsdpqlora.objectives.pairwise import Answers, PairwiseObjective, logsigmoid


class Simpo(PairwiseObjective):
    defaults = {"beta": 2.0, "simpo_gamma": 0.5, "label_smoothing": 0.0, "sft_weight": 0.0}

    def rewards(self, answers: Answers) -> Tensor:
        return self.settings["beta"] * answers.mean_logprobs

    def pair_losses(self, chosen: Answers, rejected: Answers) -> Tensor:
        margins = self.rewards(chosen) - self.rewards(rejected) - self.settings["simpo_gamma"]
        flipped = self.settings["label_smoothing"]
        return -(1 - flipped) * logsigmoid(margins) - flipped * logsigmoid(-margins)
