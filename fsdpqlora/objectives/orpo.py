"""Implements odds ratio preference optimization, which has no reference. With p an answer's mean `log p` per token:

log_odds = p - log(1 - exp(p))
loss = -beta * log sigmoid(chosen log_odds - rejected log_odds), beside the supervised loss
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from fsdpqlora.objectives.pairwise import Answers, PairwiseObjective

NEARLY_CERTAIN = -1e-7  # a mean log-probability that has rounded to 0 would have infinite odds


class Orpo(PairwiseObjective):
    def rewards(self, answers: Answers) -> Tensor:
        return self.settings["beta"] * answers.mean_logprobs

    def pair_losses(self, chosen: Answers, rejected: Answers) -> Tensor:
        return -self.settings["beta"] * logsigmoid(_log_odds(chosen) - _log_odds(rejected))


def _log_odds(answers: Answers) -> Tensor:
    logprobs = answers.mean_logprobs.clamp(max=NEARLY_CERTAIN)
    return logprobs - (-logprobs.expm1()).log()
