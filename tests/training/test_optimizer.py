from functools import partial

import pytest
import torch
from transformers import optimization

from fsdpqlora import Config
from fsdpqlora.optim import Schedule, make_optimizer

LINEAR = partial(optimization.get_linear_schedule_with_warmup, num_training_steps=50)
COSINE = partial(optimization.get_cosine_with_min_lr_schedule_with_warmup, num_training_steps=50)


@pytest.mark.parametrize(
    ("flags", "reference"),
    [
        ({}, optimization.get_constant_schedule),
        ({"lr_warmup_steps": 7}, partial(optimization.get_constant_schedule_with_warmup, num_warmup_steps=7)),
        ({"lr_scheduler": "linear"}, partial(LINEAR, num_warmup_steps=5)),
        ({"lr_scheduler": "linear", "warmup_ratio": 0.58}, partial(LINEAR, num_warmup_steps=29)),
        ({"lr_scheduler": "cosine"}, partial(COSINE, num_warmup_steps=5, min_lr_rate=0.1)),
        (
            {"lr_scheduler": "cosine", "warmup_ratio": 0, "min_lr_ratio": 0.4},
            partial(COSINE, num_warmup_steps=0, min_lr_rate=0.4),
        ),
    ],
)
def test_schedules_are_those_of_transformers(flags, reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-4)
    expected, ours = reference(optimizer), Schedule.from_config(Config(**flags), steps=50)
    for done in range(50):
        assert ours.rate(done) == pytest.approx(expected.get_last_lr()[0])
        optimizer.step()
        expected.step()


@pytest.mark.parametrize("name", ["adam", "fused_adam"])
def test_adam_has_torchs_defaults(name):
    parameters = [torch.nn.Parameter(torch.zeros(1))]
    ours, expected = make_optimizer(Config(optimizer=name), parameters), torch.optim.Adam(parameters)
    assert type(ours) is type(expected)
    assert all(ours.defaults[key] == expected.defaults[key] for key in ("betas", "eps", "weight_decay"))
