"""Prompts and rewards for toy runs, and what transformers, PEFT and TRL compute from the answers that were sampled."""

import json
import statistics
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from scripts.support.random_model import byte_tokenizer
from tests.support import toys

PROMPTS = ["a", "The tide at Oban is", "flat: all answers get the same", "Two and two make", "partly scored", "b c"]
MANY_ENDS = [toys.END, *range(200, 240)]  # so that a random model's answers differ in length


def write_prompts(path, prompts=PROMPTS):
    return toys.write_jsonl(path, [{"prompt": prompt, "serial": number} for number, prompt in enumerate(prompts)])


def stop_often(base):
    (base / "generation_config.json").write_text(json.dumps({"eos_token_id": MANY_ENDS}))
    return base


def arbitrary(prompts, completion_ids, **_):
    def reward(prompt, ids):
        number = zlib.crc32(repr(ids).encode())
        return (
            0.7
            if prompt.startswith("flat")
            else None
            if prompt.startswith("partly") and number % 3 == 0
            else number % 7
        )

    return list(map(reward, prompts, completion_ids))


def low_tokens(completion_ids):
    """Can be learned: the share of tokens in the lower half of the vocabulary."""
    return [statistics.fmean(token < 129 for token in ids) for ids in completion_ids]


def mean_token(completion_ids):
    return [statistics.fmean(ids) / 258 for ids in completion_ids]


def steps_done(folder):
    """Lets a reward stand in for weights that change. An evaluation's `global_step` is always 0."""
    path = Path(folder, "rollouts.jsonl")
    return max((line["step"] for line in toys.read_jsonl(path)), default=0) if path.exists() else 0


@dataclass
class Recorded:
    """Rewards as `arbitrary` does, and appends each call's answers to a file."""

    path: Path

    def __call__(self, prompts, completion_ids, trainer_state):
        rewards = arbitrary(prompts, completion_ids)
        with self.path.open("a") as file:
            print(
                json.dumps([trainer_state.global_step, list(zip(prompts, completion_ids, rewards, strict=True))]),
                file=file,
            )
        return rewards

    def steps(self):
        """Each step's (prompt, answer, reward)."""
        return list(dict(toys.read_jsonl(self.path)).values())


def answer_logprobs(model, prompt, answer, temperature):
    ids = torch.tensor([byte_tokenizer()(prompt)["input_ids"] + answer], device=toys.DEVICE)
    logits = model(input_ids=ids, use_cache=False).logits[0, -len(answer) - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, ids[0, -len(answer) :, None])[:, 0]


def formula(model, sampled, reference, num_generations, max_new_tokens, **flags):
    """Returns a step's loss. The sampler is the model itself, so the importance weight is 1."""
    variant, temperature = flags.get("grpo_loss", "dapo"), flags.get("temperature", 1)
    scale = flags.get("scale_rewards", "none" if variant == "dr_grpo" else "group")
    everything = [reward for *_, reward in sampled if reward is not None]
    total = 0
    for index, (prompt, answer, reward) in enumerate(sampled):
        group = sampled[index - index % num_generations :][:num_generations]
        rewards = [each for *_, each in group if each is not None]
        advantage = 0 if reward is None else reward - statistics.mean(rewards)
        if advantage and scale != "none":
            advantage /= statistics.stdev(rewards if scale == "group" else everything) + 1e-4
        logprobs = answer_logprobs(model, prompt, answer, temperature)
        losses = -advantage * logprobs
        if flags.get("beta"):
            with torch.no_grad():
                before = answer_logprobs(reference, prompt, answer, temperature)
            kl = (before - logprobs).exp() - (before - logprobs) - 1
            losses = losses + flags["beta"] * kl * (logprobs - logprobs.detach()).exp()
        total = total + (losses.mean() if variant == "grpo" else losses.sum())
    tokens = sum(len(answer) for _, answer, _ in sampled)
    return total / {"dapo": tokens, "grpo": len(sampled), "dr_grpo": len(sampled) * max_new_tokens}[variant]


def step_by_trl(model, sampled, num_generations, lr, **settings):
    """Has GRPOTrainer reward these answers, find their advantages and take one step of SGD on its own loss."""
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token

    def replay(prompts, trainer):
        assert prompts == [prompt for prompt, *_ in sampled]
        answers = [answer for _, answer, _ in sampled]
        return {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": answers, "logprobs": None}

    rows = Dataset.from_list([{"prompt": prompt} for prompt, *_ in sampled[::num_generations]])
    with tempfile.TemporaryDirectory() as folder:
        settings |= {"per_device_train_batch_size": len(sampled), "num_generations": num_generations, "max_steps": 1}
        settings |= {"optim": "sgd", "learning_rate": lr, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
        settings |= {"bf16": False, "use_cpu": toys.DEVICE == "cpu", "shuffle_dataset": False, "logging_steps": 1}
        config = GRPOConfig(output_dir=folder, report_to="none", save_strategy="no", disable_tqdm=True, **settings)
        trainer = GRPOTrainer(model, arbitrary, config, rows, processing_class=tokenizer, rollout_func=replay)
        trainer.train()
    return trainer.state.log_history[0]
