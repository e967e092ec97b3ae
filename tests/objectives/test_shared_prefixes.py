"""A chat that is a sequence a turn computes what its turns share only once, and trains as if it did not."""

import pytest
import torch

from tests.parity.test_families import ALONE, FLAT
from tests.support import oracle, toys
from tests.support.reading import said
from tests.support.templates import tokenizer_with


@pytest.mark.parametrize(
    ("family", "shares"), [("llama", True), ("gemma2", True), ("mixtral", True), ("lfm2", False), ("bloom", False)]
)
@pytest.mark.quick("llama-True")
def test_one_step(train, tmp_path, as_json, family, shares):
    settings = (FLAT | ALONE).get(family, {}) | {"max_position_embeddings": 1024, "vocab_size": 320}
    base = toys.write_model(tmp_path / "base", family, **settings)
    tokenizer_with("qwen3").save_pretrained(base)
    chats = [said(*"abcdef"), said(*"gh"), said(*"ijkl")]
    for message in (message for chat in chats for message in chat[1::2]):
        message["reasoning"] = "hm"
    data = toys.write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat} for chat in chats])
    flags = {"model_name": base, "dataset": data, "template_tokens": "none"}
    rows = as_json("data", show=-1, **flags)["examples"]
    assert len(rows) == 6
    coef = {"router_aux_loss_coef": 0.5} if family == "mixtral" else {}
    run = train(toys.TWO, train_type="full", rows_per_step=3, batch_size=2, optimizer="sgd", lr=0.05, **flags, **coef)
    assert (run.steps[0]["tokens"] < sum(len(row["input_ids"]) for row in rows)) == shares

    start, model = oracle.plain_model(base).cpu(), oracle.plain_model(base)
    loss = oracle.mean_loss(model, rows)
    for row in rows if coef else ():
        share = sum(label != -100 for label in row["labels"]) / run.steps[0]["target_tokens"]
        ids = torch.tensor([row["input_ids"]], device=toys.DEVICE)
        loss = loss + 0.5 * share * model(ids, output_router_logits=True).aux_loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.05).step()
    ours = oracle.plain_model(run.folder).cpu()
    assert oracle.relative_distance(start.state_dict(), ours.state_dict(), model.state_dict()) < 1e-4
