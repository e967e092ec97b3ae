"""Writes scikit-learn's digits as pictures and tables. They are UCI's, by E. Alpaydin and C. Kaynak."""

import csv
from pathlib import Path

import numpy as np
import PIL.Image
from sklearn.datasets import load_digits

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE_TOKENS = 16  # one tile of 256 x 256 pixels
QUESTION = "Which digit is this?"
TRAINED = range(160)
HELD_OUT = range(1200, 1260)


def write_digits(folder: Path) -> Path:
    """Writes train.csv and test.csv, and swapped.csv, in which each held-out row has the next row's picture."""
    digits = load_digits()
    for number in (*TRAINED, *HELD_OUT):
        dark_on_white = (255 - digits.images[number] * 255 / 16).astype(np.uint8)
        PIL.Image.fromarray(dark_on_white).save(folder / f"{number}.png")
    tables = {"train": (TRAINED, TRAINED), "test": (HELD_OUT, HELD_OUT)}
    for name, (shown, answered) in (tables | {"swapped": ([*HELD_OUT[1:], HELD_OUT[0]], HELD_OUT)}).items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            rows = ([f"{one}.png", QUESTION, digits.target[other]] for one, other in zip(shown, answered, strict=True))
            csv.writer(file).writerows([["image", "question", "answer"], *rows])
    return folder
