"""Draws a small dataset of pictures into a folder: signal flags, each with what it means in a made-up harbour.

python examples/draw_flags.py flags
"""

import csv
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

MEANINGS = {"red": "stay in port", "green": "come in", "blue": "diver below", "black": "wait for the pilot"}
ROWS = {"train": 48, "test": 16}


def draw_flag(colour: str, chance: random.Random) -> Image.Image:
    image = Image.new("RGB", (256, 192), (chance.randint(215, 255),) * 3)
    draw = ImageDraw.Draw(image)
    left, top = chance.randint(20, 90), chance.randint(10, 60)
    right, bottom = left + chance.randint(90, 150), top + chance.randint(60, 100)
    is_pennant = chance.random() < 0.5
    tip = [(right, (top + bottom) // 2)] if is_pennant else [(right, top), (right, bottom)]
    draw.polygon([(left, top), *tip, (left, bottom)], colour)
    draw.line([(left, top), (left, image.height)], "black", 4)
    return image


def main(folder: Path) -> None:
    chance = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, rows in ROWS.items():
        with (folder / f"{split}.csv").open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["image", "question", "answer"])
            for number in range(rows):
                colour, meaning = list(MEANINGS.items())[number % len(MEANINGS)]
                name = f"pictures/{split}-{number}.png"
                draw_flag(colour, chance).save(folder / name)
                writer.writerow([name, "What does this flag mean?", f"{colour.capitalize()}: {meaning}."])


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "flags"))
