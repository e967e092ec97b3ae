"""Toy vision-language models, rows with images, and what transformers and PEFT make of them, a row at a time."""

import PIL.Image
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoProcessor

from scripts.support.random_model import END
from scripts.support.vision_model import write_noise
from tests.support import oracle, toys

SIZES = {"wide.png": (40, 24), "tall.png": (16, 32), "other.png": (40, 24)}


def write_pictures(folder):
    for seed, (name, size) in enumerate(SIZES.items()):
        write_noise(folder / name, size, seed)
    return folder


def chat(*turns, images=()):
    """Takes the turns' texts, in which @ stands for an image."""

    def content(text):
        parts = [[{"type": "image"}, {"type": "text", "text": each}] for each in text.split("@")]
        return [part for pair in parts for part in pair if part.get("text") != ""][1:]

    roles = ("user", "assistant") * len(turns)
    messages = [{"role": role, "content": content(text)} for role, text in zip(roles, turns, strict=False)]
    return {"messages": messages, "images": list(images)}


# The first two share their image and the start of the question, and the third has other pixels under equal tokens.
ROWS = [
    chat("@What is in this picture of mine?", "A boat.", images=["wide.png"]),
    chat("@What is in this picture, please?", "A red boat.", images=["wide.png"]),
    chat("@What is in this picture of mine?", "Nets.", images=["other.png"]),
    chat("Compare @ with this.", "With what?", "@ That.", "Taller.", images=["wide.png", "tall.png"]),
    chat("No picture here, only a long question about the tides.", "High at six."),
]


def plain_model(folder):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model.to(toys.DEVICE)


def write_adapter(folder, base):
    torch.manual_seed(1)
    model = plain_model(base)
    targets = [name for name in oracle.text_linears(model) if not oracle.is_tiny(name)]
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=targets))
    model.peft_config["default"].target_modules = targets
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.05)
    model.save_pretrained(folder)
    return folder


def processed(processor, messages, images, pictures, **options):
    text = processor.apply_chat_template(messages, tokenize=False, **options)
    opened = [[PIL.Image.open(pictures / name) for name in images]] if images else None
    inputs = processor(text=[text], images=opened, add_special_tokens=False, return_tensors="pt")
    return inputs.to(toys.DEVICE, torch.float32)  # Llama 4's pixels come in bf16


def answer_logprobs(model, processor, row, pictures):
    """Returns the log-probability of each token of the row's answers."""
    inputs = processed(processor, row["messages"], row["images"], pictures)
    ids = inputs["input_ids"][0]
    ends = (ids == END).nonzero().flatten().tolist()
    targets = [at for start, stop in zip(ends[::2], ends[1::2], strict=True) for at in range(start + 12, stop + 1)]
    logprobs = model(**inputs, use_cache=False).logits[0].log_softmax(-1)
    return torch.stack([logprobs[at - 1, ids[at]] for at in targets])  # 12 tokens lie before an answer


def take_a_step(model, processor, rows, pictures):
    return step_on(model, -torch.cat([answer_logprobs(model, processor, row, pictures) for row in rows]).mean())


def step_on(model, loss):
    loss.backward()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    norm = torch.nn.utils.clip_grad_norm_(weights, float("inf"))
    oracle.sgd(weights).step()
    return [{"loss": loss.item(), "grad_norm": norm.item()}]


def processor_of(folder):
    return AutoProcessor.from_pretrained(folder)
