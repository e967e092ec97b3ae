"""The column flags hold from `plan` to `merge`: a run resumes without them, and `eval` reads as it trained."""

import pytest

from fsdpqlora import UserError
from fsdpqlora.cli import main
from fsdpqlora.config.flags import as_arguments
from tests.support import toys
from tests.support.reading import table, write

PORTS = ("Oban", "Mull", "Skye", "Iona", "Bute", "Jura")
# Each has a table, its flags, the same examples in columns that need none, and its objective.
JOBS = {
    "winners": (
        "".join(f"{port}?,no,{port}!,0,{stars}\n" for port in PORTS for stars in (1, 5)),
        {
            "column_names": ["ask", "ours", "theirs", "who", "stars"],
            "prompt_column": "ask",
            "candidate_columns": ["ours", "theirs"],
            "winner_column": "who",
            "winner_values": [1, 0],
            "filter": "stars > 3",
        },
        table("question chosen rejected", *((f"{port}?", f"{port}!", "no") for port in PORTS)),
        "dpo",
    ),
    "labels": (
        "question,alts,answer,why,ok\n" + "".join(f"{p}?,A) x B) y,B,so,{'yn'[n % 2]}\n" for n, p in enumerate(PORTS)),
        {"options_column": "alts", "reasoning_column": "why", "label_column": "ok"},
        table(
            "question options answer cot label",
            *((f"{p}?", "A) x B) y", "B", "so", n % 2 == 0) for n, p in enumerate(PORTS)),
        ),
        "kto",
    ),
}


@pytest.mark.gpu_check
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_a_whole_job(train, llama, as_json, tmp_path, job):
    text, flags, plain_rows, objective = JOBS[job]
    path, plain = write(tmp_path, text), write(tmp_path, plain_rows)
    common = {"rows_per_step": 4, "lr": 1e-3}
    whole = train(dataset=plain, eval_dataset=plain, max_steps=2, **common)
    assert as_json("plan", *as_arguments(flags), model_name=llama, dataset=path, device=toys.DEVICE)["steps"]

    first = train(dataset=path, eval_dataset=path, max_steps=1, **common, **flags)
    run = train(dataset=path, max_steps=2, output_dir=first.folder, **common)
    assert "Resuming after step 1," in run.output and run.record["config"]["objective"] == objective
    tolerance = 0 if toys.DEVICE == "cpu" else 1e-2
    assert [step["loss"] for step in run.steps] == pytest.approx([step["loss"] for step in whole.steps], rel=tolerance)
    with pytest.raises(UserError, match=r"--filter was .* and is now"):
        train(dataset=path, max_steps=3, output_dir=first.folder, filter="ours")

    asking = {"device": toys.DEVICE, "max_new_tokens": 1}
    expected = as_json("eval", whole.folder, **asking)
    names = as_arguments({name: flags[name] for name in flags.keys() & {"column_names"}})
    for more in ([], [f"--dataset={path}", *names], [f"--dataset={plain}"]):
        found = as_json("eval", run.folder, *more, **asking)
        assert (found["rows"], found["loss"]) == (expected["rows"], pytest.approx(expected["loss"], rel=tolerance))
    assert main(["merge", str(run.folder), f"--output_dir={tmp_path}/merged", f"--device={toys.DEVICE}"]) == 0
