"""Start-up time and memory for 100,000 rows with small images and with large ones, as files and inside Parquet."""

import argparse
import io
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq

from grpo.config import DataConfig, VisionConfig
from grpo.data.prompts import Prompts
from grpo.data.rendering import Encoder
from grpo.data.rows import read_data
from grpo.model.source import Source

MODEL, GROUP = "HuggingFaceTB/SmolVLM-256M-Instruct", 100


def noise(side, seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (side, side, 3), dtype=np.uint8)
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def write(folder, kind, rows, side):
    """To spare the disk, a hundred pictures take turns."""
    images = [noise(side, seed) for seed in range(GROUP)]
    if kind == "files":
        for number, data in enumerate(images):
            (folder / f"{number}.png").write_bytes(data)
        lines = (json.dumps({"prompt": f"Question {row}?", "image": f"{row % GROUP}.png"}) for row in range(rows))
        (file := folder / "rows.jsonl").write_text("\n".join(lines))
    else:
        table = pa.table({"prompt": ["Question?"] * GROUP, "image": [{"bytes": data, "path": ""} for data in images]})
        with pq.ParquetWriter(file := folder / "rows.parquet", table.schema, compression="none") as writer:
            for _ in range(rows // GROUP):
                writer.write_table(table)
    return file, rows * len(images[0])


def start_up(file):
    source = Source.open(MODEL, vision=VisionConfig(processor={"do_image_splitting": False}))
    source.expect_images()
    began, config = time.process_time(), DataConfig(train=str(file))
    prompts = Prompts(read_data(config).train, config, Encoder.of(source), 4096)
    seconds = time.process_time() - began
    assert not any(prompts[row].fault for row in prompts.usable_ids[:: len(prompts.usable_ids) // 50])
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    for kind, side in (("files", 16), ("files", 512), ("Parquet", 16), ("Parquet", 128)):
        with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(1) as pool:
            file, size = write(Path(scratch), kind, parser.parse_args().rows, side)
            seconds, peak = pool.apply(start_up, [file])
        print(f"{kind}, {size / 1e9:.2f} GB of images: {seconds:.1f} s of CPU, {peak:.2f} GB at the peak", flush=True)
