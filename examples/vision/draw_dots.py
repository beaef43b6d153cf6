"""Prints the rows of dots.jsonl: pictures of one to five dots, each with the same question."""

import base64
import io
import json
import random

from PIL import Image, ImageDraw

ROWS, SIDE, CELLS = 90, 96, 3


def picture(count, chance):
    image, cell = Image.new("RGB", (SIDE, SIDE), "white"), SIDE // CELLS
    for place in chance.sample(range(CELLS**2), count):
        x, y = (cell * index + chance.randint(12, cell - 12) for index in divmod(place, CELLS))
        ImageDraw.Draw(image).circle((x, y), 10, chance.choice(["red", "green", "blue", "black", "orange"]))
    image.quantize(6).save(file := io.BytesIO(), "PNG", optimize=True)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


if __name__ == "__main__":
    chance = random.Random(0)
    for row in range(ROWS):
        count = 1 + row % 5
        print(json.dumps({"prompt": "How many dots are there?", "answer": count, "image": picture(count, chance)}))
