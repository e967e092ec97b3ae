"""Implements direct preference optimization. With c and r the answers' `log p - log p_ref`, and d = c - r:

sigmoid  -log sigmoid(beta * d)
hinge    max(0, 1 - beta * d)
ipo      (c / chosen tokens - r / rejected tokens - 1 / (2 * beta)) ** 2
robust   (-(1 - e) * log sigmoid(beta * d) + e * log sigmoid(-beta * d)) / (1 - 2 * e), with e the label smoothing
"""

from fsdpqlora.objectives.base import Tensor
from fsdpqlora.objectives.pairwise import Answers, PairwiseObjective, logsigmoid


class Dpo(PairwiseObjective):
    defaults = {"beta": 0.1, "dpo_loss": "sigmoid", "label_smoothing": 0.0, "sft_weight": 0.0}
    needs_reference = True

    def rewards(self, answers: Answers) -> Tensor:
        return self.settings["beta"] * answers.log_ratios

    def pair_losses(self, chosen: Answers, rejected: Answers) -> Tensor:
        beta = self.settings["beta"]
        margins = beta * (chosen.log_ratios - rejected.log_ratios)
        match self.settings["dpo_loss"]:
            case "hinge":
                return (1 - margins).relu()
            case "ipo":
                per_token = chosen.log_ratios / chosen.lengths - rejected.log_ratios / rejected.lengths
                return (per_token - 1 / (2 * beta)) ** 2
            case "robust":
                flipped = self.settings["label_smoothing"]
                return (-(1 - flipped) * logsigmoid(margins) + flipped * logsigmoid(-margins)) / (1 - 2 * flipped)
            case _:
                return -logsigmoid(margins)
