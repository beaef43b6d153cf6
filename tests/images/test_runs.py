"""Whole runs with images: in rows, from environments, tools and agents, and through vLLM."""

import re
from pathlib import Path

import PIL.Image
import pytest
import transformers

import grpo
from grpo.config import EnvironmentConfig
from grpo.data.rendering import Encoder
from grpo.envs.step import Call
from grpo.envs.template import Template
from grpo.envs.tool_worker import Tools
from grpo.errors import InputError
from grpo.model.source import Source
from tests.images.test_data import write_rows
from tests.support import tiny, vision
from tests.system.test_real_vllm import PATIENCE, train_then_kill

USERS_CODE = """
import base64, io, PIL.Image

def square(shade):
    return PIL.Image.new("RGB", (40, 24), (shade, 0, 0))

def sees(prompts, completion_ids, images):
    parts = [part for part in prompts[0][0]["content"] if isinstance(part, dict) and part["type"] == "image"]
    assert [part["image"] for part in parts] == images[0] and all(image.size == (48, 32) for image in images[0])
    return [sum(ids) % 7 for ids in completion_ids]

class Screen:
    def reset(self, answer):
        self.shade = answer
        return ["Now: ", square(self.shade)]

    def step(self, text):
        self.shade += 50
        return square(self.shade), len(text), self.shade > 120

async def agent(base_url, api_key, model, prompt, images):
    import aiohttp

    square(9).save(file := io.BytesIO(), "PNG")
    messages = []
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {api_key}"}) as session:
        for url in [*images, "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()]:
            parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": prompt}]
            messages.append({"role": "user", "content": parts})
            async with session.post(f"{base_url}/chat/completions", json={"messages": messages}) as reply:
                messages.append((await reply.json())["choices"][0]["message"])
    return len(messages[-1]["content"])
"""


@pytest.fixture
def project(project, seeing):
    (project.folder / "own.py").write_text(USERS_CODE)
    for number in range(3):
        vision.picture(number).save(project.folder / f"{number}.png")
    rows = [
        {"prompt": f"Say {row}.", "image": f"{row % 3}.png" if row % 4 else None, "answer": row} for row in range(12)
    ]
    write_rows(project.folder, rows, "seen.jsonl")
    project.settings |= {"model.name": str(seeing("qwen3_vl")), "data.train": "seen.jsonl", "learner.steps": 3}
    project.settings |= {"rewards": [{"use": "own.py:sees", "workers": 1}], "rollout.max_staleness": 0}
    return project


def terse(project, kind, **options):
    """Half of this model's tokens end a turn."""
    folder = vision.save(project.folder / "terse", kind, **options)
    transformers.GenerationConfig(eos_token_id=[tiny.END_OF_TURN, *range(132, 260)]).save_pretrained(folder)
    return {"model.name": str(folder), "rewards": [], "rollout.drop_flat_groups": False, "run.save_tokens": True}


def pictures_in(messages):
    return [
        p["image"] for m in messages if isinstance(m["content"], list) for p in m["content"] if p["type"] == "image"
    ]


def largest_gap(project):
    return max(line["logprob_gap"] for line in project.metrics)


def test_a_run_resumes_exactly_stores_each_image_once_and_exports_its_processor(project):
    vision_settings = {"train": True, "processor": {"size": {"shortest_edge": 256, "longest_edge": 1024}}}
    settings = {"model.vision": vision_settings, "model.lora": {}, "data.holdout": 2}
    project.train(settings | {"learner.steps": 4, "run.dir": str(project.folder / "whole")})
    project.train({"learner.steps": 2, "run.dir": str(project.run_dir)})
    project.train({"learner.steps": 4})
    assert project.weights() == (project.folder / "whole" / "model" / "model.safetensors").read_bytes()
    assert largest_gap(project) < 1e-4
    shown = {name for episode in project.episodes for name in pictures_in(episode["prompt"])}
    assert shown == {f"images/{file.name}" for file in (project.run_dir / "images").iterdir()}
    assert [PIL.Image.open(project.run_dir / name).size for name in shown] == [(48, 32)] * 3
    start, trained = (
        vision.Naive(folder) for folder in (Path(project.settings["model.name"]), project.run_dir / "model")
    )
    assert trained.processor.image_processor.size["longest_edge"] == 1024
    assert not trained.model.model.visual.blocks[0].attn.qkv.weight.equal(
        start.model.model.visual.blocks[0].attn.qkv.weight
    )


def test_pillow_images_from_python_a_warm_start_and_a_teacher(project, seeing):
    rows = [{"prompt": "Q", "completion": "A", "image": vision.picture(row)} for row in range(4)]
    config = {"model": {"name": seeing("gemma3"), "dtype": "float32"}, "data": {"train": rows}}
    config |= {"warm_start": {"data": rows, "steps": 1, "batch_size": 2}, "generator": {"backend": "transformers"}}
    config |= {"teacher": {"name": seeing("gemma3")}, "rollout": {"max_new_tokens": 4, "group_size": 2}}
    grpo.train(config | {"learner": {"steps": 1, "groups_per_step": 2, "lr": 1e-9}, "run": {"dir": project.run_dir}})
    assert abs(project.metrics[0]["teacher_kl"]) < 1e-4  # the teacher is the same model, and sees the same images
    assert len(pictures_in(project.episodes[0]["prompt"])) == 1


def test_an_environment_shows_images_though_the_data_has_none(project):
    settings = {"environment.use": "own.py:Screen", "environment.workers": 1, "environment.max_tokens": 200}
    project.train(terse(project, "gemma3") | settings | {"data.train": "train.jsonl"})
    assert largest_gap(project) < 1e-4
    episode = max(project.episodes, key=lambda episode: len(episode["turns"]))
    assert len(set(pictures_in(episode["prompt"] + episode["turns"]))) == 3
    [sample] = episode["samples"]
    assert sample["token_ids"].count(vision.PLACEHOLDER) >= 3 * 4
    project.settings |= {"model.name": str(tiny.save(project.folder / "blind")), "run.dir": str(project.folder / "b")}
    project.train({"learner.steps": 1})
    assert "[image]" in (project.folder / "b" / "episodes" / "step-000001.jsonl").read_text()


def test_an_agent_gets_the_rows_images_and_sends_its_own(project):
    project.train(terse(project, "qwen3_vl") | {"agent.use": "own.py:agent", "rollout.group_size": 2})
    assert largest_gap(project) < 1e-4
    episode = max(project.episodes, key=lambda episode: (episode["calls"], -len(episode["samples"])))
    assert [len(pictures_in(call["messages"])) for call in episode["transcript"]] == [1, 1]
    assert (len(episode["samples"]), {e["fate"] for e in project.episodes}) == (1, {"trained"})


async def test_a_tool_shows_its_image_and_the_model_is_told_of_one_that_cannot_be_shown(tmp_path, seeing):
    (tmp_path / "own.py").write_text(
        "import PIL.Image\ndef crop(width: int):\n    'Crops.'\n    return ['Here:', PIL.Image.new('RGB', (width, 2))]"
    )
    tools = Tools(EnvironmentConfig(tools=[f"{tmp_path}/own.py:crop"]))
    step = await tools.answer([Call("crop", {"width": 20}), Call("crop", {"width": 1000})])
    source = Source.open(str(seeing("qwen3_vl")))
    template = Template(Encoder.of(source), {})
    shown = template.between_turns(tiny.END_OF_TURN, {}, list(map(template.as_shown, step.messages)))
    assert [attachment.content.size for attachment in shown.media] == [(20, 2)]
    text = template.decode(shown.token_ids)
    assert re.search(r"Here:<\|vision_start.*Error: the image of 1000 by 2 pixels is refused", text)


def test_a_model_that_takes_no_images_is_refused_them(project, tiny_model):
    with pytest.raises(InputError, match="takes no images"):
        project.train({"model.name": str(tiny_model), "data.images": "image"})


@pytest.mark.vllm
@pytest.mark.timeout(PATIENCE)
def test_it_trains_through_vllm_with_its_tower_and_sigkill_leaves_nothing(project):
    """The learning rate is so high that features of an old tower would show in the gap."""
    settings = {"model.vision": {"train": True}, "learner.lr": 0.02}
    train_then_kill(project, settings | {"model.dtype": "float32", "generator.weight_sync": "broadcast"})
    assert max(line["logprob_gap"] for line in project.metrics[:3]) < 0.01
