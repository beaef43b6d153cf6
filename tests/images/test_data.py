"""Rows with images, as people have them."""

import base64
import functools
import http.server
import io
import json
import os
import threading

import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from grpo.config import DataConfig, VisionConfig
from grpo.data.prompts import Prompts
from grpo.data.rendering import Encoder
from grpo.data.rows import read_data
from grpo.errors import InputError, RunError
from grpo.images import Image, images_in
from grpo.images.decoding import as_data_url, decode, decoded_size, from_data_url
from grpo.model.source import Source
from tests.support import vision

PNG = vision.as_bytes(vision.picture(0))
URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
STRUCT = {"bytes": PNG, "path": "elsewhere.png"}


def write_rows(folder, rows, name="rows.jsonl"):
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(rows), folder / name, row_group_size=7)
    else:
        (folder / name).write_text("\n".join(map(json.dumps, rows)))
    return str(folder / name)


@pytest.fixture
def read(tmp_path, seeing):
    (tmp_path / "a.png").write_bytes(PNG)

    def prompts(rows, name="rows.jsonl", kind="idefics3", processor=None, **settings):
        config = DataConfig(train=rows if isinstance(rows, str) else write_rows(tmp_path, rows, name), **settings)
        data, source = read_data(config), Source.open(str(seeing(kind)), vision=VisionConfig(processor=processor or {}))
        return Prompts(data.train, config, Encoder.of(source), None)

    return prompts


def user(*content):
    return [{"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}]


TEXT = {"type": "text", "text": "Q"}
LAYOUTS = {
    "a path": ("rows.jsonl", {"prompt": "Q", "image": "a.png"}),
    "a data URL": ("rows.jsonl", {"prompt": "Q", "Image ": URL}),
    "base64": ("rows.jsonl", {"prompt": "Q", "image": URL.partition(",")[2]}),
    "an image folder": ("rows.jsonl", {"question": "Q", "file_name": ".\\a.png"}),
    "TRL": ("rows.parquet", {"prompt": user("Q"), "image": STRUCT}),
    "TRL with parts": ("rows.parquet", {"prompt": user({"type": "image"} | {"text": None}, TEXT), "images": [STRUCT]}),
    "verl": ("rows.parquet", {"prompt": user("<image>Q"), "images": [{"bytes": None, "path": "a.png"}]}),
    "verl with files": ("rows.jsonl", {"prompt": user("<image>Q"), "images": [{"image": "a.png"}]}),
    "EasyR1": ("rows.parquet", {"problem": "<image>Q", "images": [PNG]}),
    "OpenAI": ("rows.jsonl", {"messages": user({"type": "image_url", "image_url": {"url": URL}}, TEXT)}),
    "transformers": ("rows.jsonl", {"messages": user({"type": "image", "path": "a.png"}, TEXT)}),
    "ShareGPT": ("rows.jsonl", {"conversations": [{"from": "human", "value": "<image>Q"}], "image": "a.png"}),
    "Ollama": ("rows.jsonl", {"messages": [user("Q")[0] | {"images": ["a.png"]}]}),
}


@pytest.mark.parametrize(("name", "row"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_same_tokens_and_image(read, seeing, name, row):
    prompt = read([row], name)[0]
    assert (
        list(map(int, prompt.token_ids))
        == vision.Naive(seeing()).inputs([vision.picture(0), "Q"]).input_ids[0].tolist()
    )
    assert prompt.columns["images"] == images_in(prompt.content) == [Image(PNG)]


def test_a_csv_may_list_images_and_mix_in_text(read, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,images\nQ,\nQ,a.png\nQ,\"['a.png', 'a.png']\"\n")
    prompts = read(str(tmp_path / "rows.csv"))
    assert [len(prompts[row].columns["images"]) for row in range(3)] == [0, 1, 2]


@pytest.mark.parametrize("kind", vision.KINDS)
def test_prompts_are_measured_with_their_images(read, tmp_path, kind, caplog):
    sizes = [(16, 16), (200, 30), (64, 64), (33, 90), (900, 700)]
    for size in sizes:
        vision.picture(0, size).save(tmp_path / f"{size}.png")
    rows = [{"prompt": "Q", "images": [f"{size}.png"] * (1 + number % 2)} for number, size in enumerate(sizes)]
    lengths = [len(prompt.token_ids) for prompt in map(read(rows, kind=kind).__getitem__, range(5))]
    fitting = read(rows, kind=kind, max_prompt_tokens=max(lengths) - 3).usable_ids
    assert fitting == [row for row, length in enumerate(lengths) if length <= max(lengths) - 3]
    assert "model.vision.processor" in caplog.text


def test_the_processor_can_be_changed(read):
    rows = [{"prompt": "Q", "image": "a.png"}]
    assert read(rows, processor={"do_image_splitting": False})[0].token_ids.count(vision.PLACEHOLDER) == 4
    with pytest.raises(InputError, match=r"no do_splitting.*do_image_splitting"):
        read(rows, processor={"do_splitting": False})


def test_images_come_upright_on_white_and_a_server_gets_the_same_pixels():
    upright, exif = vision.picture(0), PIL.Image.Exif()
    exif[0x0112] = 6
    grey = PIL.Image.new("I;16", (4, 4), 0x8000)
    for data, expected in [
        (vision.as_bytes(upright.rotate(90, expand=True), exif=exif), upright),
        (vision.as_bytes(upright, "WEBP", lossless=True), upright),
        (vision.as_bytes(PIL.Image.new("RGBA", (4, 4))), PIL.Image.new("RGB", (4, 4), "white")),
        (vision.as_bytes(grey), PIL.Image.new("RGB", (4, 4), (128,) * 3)),
    ]:
        sent = from_data_url(as_data_url(Image(data)))
        assert decode(Image(data)) == expected
        assert (PIL.Image.open(io.BytesIO(sent.data)).tobytes(), decode(sent)) == (expected.tobytes(), expected)


def test_an_image_that_comes_again_is_not_decoded_for_its_size(monkeypatch):
    size = decoded_size(Image(PNG))
    monkeypatch.delattr(PIL.Image, "open")
    assert decoded_size(Image(PNG)) == size == vision.picture(0).size


BAD = {
    "gone.png": (None, "is missing from"),
    "cut.png": (PNG[:-40], "is damaged"),
    "cut.jpg": (vision.as_bytes(vision.picture(0, (300, 300)), "JPEG")[:-400], "is damaged"),
    "page.png": (b"<html>Not found</html>", "none of the types"),
    "empty.png": (b"", "none of the types"),
    "vast.png": (vision.as_bytes(PIL.Image.new("1", (8000, 8000))), "50 million pixels"),
    "http://127.0.0.1:9/a.png": (None, "data.fetch_images=true"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_names_its_row_at_the_start_however_late_it_comes(read, tmp_path, name):
    data, cause = BAD[name]
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=rf"rows.jsonl, line 601: the image .*{name} .*{cause}"):
        read([{"prompt": "Q", "image": "a.png"}] * 600 + [{"prompt": "Q", "image": name}])


def test_too_many_bytes_and_too_few_images_are_refused(read, tmp_path):
    os.truncate(tmp_path / "a.png", 40 << 20)
    with pytest.raises(InputError, match=r"line 1: .* has 40 MiB, over the limit of 32"):
        read([{"prompt": "Q", "image": "a.png"}])
    with pytest.raises(InputError, match="line 1: its prompt has places for 2 images, but `image` has 1"):
        read([{"prompt": "<image> <image>", "image": URL}])


def test_a_url_is_fetched_once_that_is_allowed(read, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            row = {"prompt": "Q", "image": f"http://127.0.0.1:{server.server_port}/a.png"}
            prompts = read([row], fetch_images=True)
            assert prompts[0].columns["image"] == Image(PNG)
            (tmp_path / "a.png").unlink()
            assert "line 1: the image http" in prompts[0].fault
        finally:
            server.shutdown()


def test_a_large_parquet_column_stays_on_the_disk_and_a_late_fault_names_its_row(read, tmp_path):
    images = [vision.as_bytes(vision.picture(row)) + os.urandom(900_000) for row in range(40)]
    images[37] = b"no image"
    prompts = read([{"prompt": "Q", "image": {"bytes": data, "path": None}} for data in images], "rows.parquet")
    assert sum(map(len, prompts.rows._dataset.table.records._tail)) < 20_000
    assert [prompts[row].columns["image"].data == images[row] for row in (33, 6, 7, 8, 39)] == [True] * 5
    assert "rows.parquet, row 37 (from 0): an image is damaged" in prompts[37].fault
    with pytest.raises(InputError, match="row 37"):
        prompts.rows.check_every_image()


def test_rows_with_one_text_are_different_prompts_by_their_images(tmp_path):
    rows = [{"prompt": "Q", "image": vision.as_bytes(vision.picture(row % 5))} for row in range(10)]
    data = read_data(DataConfig(train=write_rows(tmp_path, rows, "rows.parquet"), deduplicate=True, holdout=2))
    assert (len(data.train), len(data.evals["holdout"])) == (3, 2)


def test_files_of_one_name_are_told_apart_and_a_changed_one_changes_the_fingerprint(tmp_path):
    for number in range(2):
        (folder := tmp_path / str(number)).mkdir()
        vision.picture(number).save(folder / "0.png")
        write_rows(folder, [{"prompt": "Q", "file_name": "0.png"}])
    before = read_data(config := DataConfig(train=f"{tmp_path}/*/rows.jsonl", deduplicate=True)).train
    vision.picture(7).save(folder / "0.png")
    assert len(before) == 2
    assert before.fingerprint != read_data(config).train.fingerprint


@pytest.mark.parametrize(
    "row",
    [
        {"picture": "a.png"},
        {"image": "a.ppm"},
        {"image": "scans/17"},
        {"scan": "a.heic"},
        {"file_name": "a.pgm"},
        {"photos": ["https://host/1"]},
        {"image_url": "https://host/1"},
        {"image": "a.png", "b": "a.png"},
    ],
)
def test_images_that_the_model_would_not_be_shown_are_refused(read, row):
    column = list(row)[-1]
    with pytest.raises(InputError, match=rf"not shown {column}\. .*data\.images={column}.*ignore_columns=\[{column}\]"):
        read([{"prompt": "Q"} | row])
    assert read([{"prompt": "Q"} | row], ignore_columns=[column]).usable_ids == [0]


def test_a_column_of_images_beside_the_messages_own_is_refused_unless_it_repeats_them(read):
    row = {"messages": user({"type": "image", "path": "a.png"}, TEXT)}
    assert read([row | {"image": "a.png"}])[0].columns["images"] == [Image(PNG)]
    with pytest.raises(InputError, match="line 1: its messages have images of their own"):
        read([row | {"image": URL}])


@pytest.fixture
def left_on_disk(monkeypatch):
    """Makes any Parquet column of images count as a large one."""
    monkeypatch.setattr("grpo.data.parquet_files._HELD_BYTES", 0)


def pictures_of(rows):
    return {row.columns["images"][0] for row in rows}


@pytest.mark.parametrize("stored", ["files", "parquet"])
def test_equal_text_with_an_equal_image_is_on_one_side(tmp_path, left_on_disk, stored):
    images = [vision.as_bytes(vision.picture(row % 6)) for row in range(18)]
    for row, data in enumerate(images):
        (tmp_path / f"{row}.png").write_bytes(data)
    cells = [f"{row}.png" if stored == "files" else {"bytes": images[row], "path": f"{row}.png"} for row in range(18)]
    train = write_rows(tmp_path, [{"prompt": "Q", "image": cell} for cell in cells], "rows.parquet")
    data = read_data(DataConfig(train=train, holdout=2))
    held = pictures_of(data.evals["holdout"])
    assert pictures_of(data.train) == set(map(Image, images)) - held
    assert len(data.train) == 18 - 3 * len(held)

    test = write_rows(tmp_path, [{"prompt": "<image>Q", "image": URL}, {"prompt": "Other", "image": "1.png"}])
    assert list(read_data(DataConfig(train=train, eval=test)).train.withheld) == [0, 6, 12]


@pytest.mark.parametrize("how", ["renamed", "overwritten", "removed"])
def test_a_parquet_file_that_changes_under_a_run_ends_it(read, tmp_path, left_on_disk, how):
    rows = [{"prompt": f"Q{row}", "image": vision.as_bytes(vision.picture(row))} for row in range(9)]
    prompts = read(rows, "rows.parquet")
    assert prompts[1].columns["image"].data == rows[1]["image"]
    write_rows(tmp_path, rows[::-1], "rows.parquet" if how == "overwritten" else "new.parquet")
    if how == "renamed":
        (tmp_path / "new.parquet").replace(tmp_path / "rows.parquet")
    if how == "removed":
        (tmp_path / "rows.parquet").unlink()
    with pytest.raises(RunError, match=r"rows\.parquet (has changed|can no longer be read)"):
        prompts[2]


def test_an_image_file_that_changes_under_a_run_ends_it(read, tmp_path):
    prompts = read([{"prompt": "Q", "image": "a.png"}])
    vision.picture(1).save(tmp_path / "a.png")
    with pytest.raises(RunError, match=r"a\.png has changed"):
        prompts[0]


def test_an_image_token_in_the_text_is_refused_at_the_start(read):
    with pytest.raises(InputError, match="line 1: the rendered chat has 2 of <image> for 1 image"):
        read([{"messages": user({"type": "image", "path": "a.png"}, {"type": "text", "text": "<image>"})}])


@pytest.mark.parametrize(("value", "can_see"), [("gone.png", False), ("gone.ppm", False), ("ubuntu:24.04", True)])
def test_a_column_of_that_name_is_an_ordinary_one_once_it_is_ignored(tmp_path, value, can_see):
    train = write_rows(tmp_path, [{"prompt": "Q", "image": value}])
    with pytest.raises(InputError, match=r"ignore_columns=\[image\]"):
        read_data(DataConfig(train=train), lambda: can_see)
    data = read_data(DataConfig(train=train, ignore_columns=["image"]), lambda: can_see)
    assert (data.train[0].content, data.train[0].columns, data.has_images) == ("Q", {"image": value}, False)


def test_a_text_model_does_not_mind_the_name_of_a_containers_image(tmp_path):
    train = write_rows(tmp_path, [{"prompt": "Q", "image": "ubuntu:24.04"}])
    assert not read_data(DataConfig(train=train), lambda: False).has_images
