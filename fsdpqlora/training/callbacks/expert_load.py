"""Logs how evenly an MoE's routers spread each step's tokens over the experts."""

import torch

from fsdpqlora.data.batch import Step
from fsdpqlora.model.experts.balance import busiest_expert, take_loads
from fsdpqlora.training.callbacks.base import Callback
from fsdpqlora.training.step import Metrics


class ExpertLoad(Callback):
    def on_train_begin(self) -> None:
        if self.state.model.experts:
            take_loads(self.state.model.experts)  # drops the counts of start-up checks

    def on_step_end(self, step: Step, metrics: Metrics) -> None:
        if self.state.model.experts:
            loads = self.state.world.all_gather_object(take_loads(self.state.model.experts).tolist())
            metrics["busiest_expert"] = busiest_expert(torch.tensor(loads).sum(0))
