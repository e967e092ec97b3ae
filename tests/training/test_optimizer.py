from functools import partial

import pytest
import torch
from transformers import Trainer, optimization

from fsdpqlora import Config
from fsdpqlora.config.sections import OptimizerConfig
from fsdpqlora.training.optimizer import learning_rate, make_optimizer
from tests.support import oracle, toys

LINEAR = partial(optimization.get_linear_schedule_with_warmup, num_training_steps=50)
COSINE = partial(optimization.get_cosine_with_min_lr_schedule_with_warmup, num_training_steps=50)


@pytest.mark.parametrize(
    ("flags", "reference"),
    [
        ({"lr_scheduler": "constant"}, optimization.get_constant_schedule),
        (
            {"lr_scheduler": "constant", "lr_warmup_steps": 7},
            partial(optimization.get_constant_schedule_with_warmup, num_warmup_steps=7),
        ),
        ({}, partial(LINEAR, num_warmup_steps=5)),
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
    expected, ours = reference(optimizer), OptimizerConfig.of(Config(lr=1e-4, **flags), steps=50)
    for done in range(50):
        assert learning_rate(ours, done) == pytest.approx(expected.get_last_lr()[0])
        optimizer.step()
        expected.step()


@pytest.mark.parametrize("name", ["adam", "fused_adam"])
def test_adam_has_torchs_defaults(name):
    parameters = [torch.nn.Parameter(torch.zeros(1))]
    ours = make_optimizer(OptimizerConfig.of(Config(optimizer=name), 1), {"a": parameters[0]})
    expected = torch.optim.Adam(parameters)
    assert type(ours) is type(expected)
    assert all(ours.defaults[key] == expected.defaults[key] for key in ("betas", "eps", "weight_decay"))


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ({"train_type": "bnb_llama_pro", "lr_scheduler": "constant"}, [2.5e-5] * 4),
        ({"lr": 1, "warmup_ratio": 0.5}, [0, 0.5, 1, 0.5]),
        ({"lr": 1, "warmup_ratio": 0.5, "lr_scheduler": "constant"}, [0, 0.5, 1, 1]),
        ({"lr": 1, "lr_scheduler": "linear", "min_lr_ratio": 0.6}, [1, 0.9, 0.8, 0.7]),
    ],
    ids=str,
)
def test_learning_rates(flags, rates):
    assert [learning_rate(OptimizerConfig.of(Config(**flags), 4), done) for done in range(4)] == pytest.approx(rates)


@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
@pytest.mark.parametrize("decays_all", [False, True])
@pytest.mark.quick("False-gpt2")
def test_weight_decay_spares_what_trainer_spares(train, rows, tmp_path, family, decays_all):
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0) if family == "gpt2" else {}
    base = toys.write_model(tmp_path / "base", family, **dropouts)
    flags = {"optimizer": "sgd", "lr": 0.1, "wd": 0.5, "decay_norms_and_biases": decays_all}
    run = train(toys.TWO, model_name=base, train_type="full", rows_per_step=12, max_steps=1, **flags)
    model = oracle.plain_model(base)
    decayed = Trainer.get_decay_parameter_names(None, model)
    groups = [
        {"params": [weight], "weight_decay": 0.5 * (decays_all or name in decayed)}
        for name, weight in model.named_parameters()
    ]
    oracle.train(model, [rows], lambda _: torch.optim.SGD(groups, lr=0.1))
    torch.testing.assert_close(oracle.plain_model(run.folder).state_dict(), model.state_dict(), atol=1e-5, rtol=0)
