"""The reference's examples work, and its hand-written tables name all that the code has."""

import inspect
import json
import shlex
from typing import Literal, get_args, get_origin
from unittest.mock import Mock

import pytest
import torch

import grpo
import grpo.rewards
import grpo.sandbox
from grpo import main
from grpo.commands.help_texts import OF_THE_COMMANDS
from grpo.config import DataConfig
from grpo.config.files import _parse, apply_override
from grpo.data.rows import read_data
from grpo.learner import objective
from grpo.monitor import diagnoses
from grpo.service.routes import Routes, _EpisodesQuery, _MetricsQuery
from grpo.types import Fate
from scripts import reference
from tests.manual.pages import blocks
from tests.manual.reader import DOCS

PAGES = [page for page in reference.PAGES if page.stem != "benchmarks"]


def text_of(name):
    return (DOCS / "reference" / f"{name}.md").read_text()


def examples(name, language):
    return [block.text for block in blocks(DOCS / "reference" / f"{name}.md") if block.language == language]


def defined_in(name):
    """Returns all that the page's Python examples define."""
    names = {"__name__": "example"}
    for code in examples(name, "python"):
        exec(code, names)
    return names


def least_config():
    return {"model": {"name": "model"}, "data": {"train": "train.csv"}, "rewards": [{"use": "math_answer"}]}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_configs_and_commands_are_accepted(page):
    configs = [least_config() | _parse(text, page.name) for text in examples(page.stem, "yaml")]
    lines = [line for text in examples(page.stem, "sh") for line in text.splitlines() if line.startswith("grpo ")]
    for line in lines:
        _, options = main._parse(shlex.split(line, comments=True)[1:])
        config = least_config()
        for override in getattr(options, "overrides", []):
            apply_override(config, override)
        configs.append(config)
    for config in configs:
        if "tasks" in config:
            del config["data"]
        assert grpo.Config.model_validate(config).by_task


def test_every_section_and_command_has_its_generated_part():
    parts = {part for page in PAGES for part in reference.PART.findall(page.read_text())}
    sections = {("section", name) for name in grpo.Config.model_fields}
    assert parts == sections | {("command", name) for name in OF_THE_COMMANDS}


def test_a_settings_description_names_each_of_its_choices():
    for key, field in reference.settings():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        assert [choice for choice in choices if f"`{choice}`" not in field.description] == [], key


def test_each_built_in_reward_is_listed_with_its_arguments_and_their_defaults():
    text = text_of("rewards")
    for name in grpo.rewards.__all__:
        assert f"| [`{name}`](" in text
        for parameter in inspect.signature(getattr(grpo.rewards, name)).parameters.values():
            if parameter.name == "rubric":
                assert parameter.default in text
            elif parameter.kind is parameter.KEYWORD_ONLY:
                assert f"| `{parameter.name}` | {as_in_yaml(parameter)} |" in text


def as_in_yaml(parameter):
    if parameter.default is parameter.empty:
        return "required"
    return "`" + json.dumps(parameter.default).strip('"') + "`"


def test_the_public_functions_are_shown_with_their_signatures():
    for name in ("train", "train_async", "load_config", "Result"):
        parameters = inspect.signature(getattr(grpo, name)).parameters.values()
        bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
        assert f"`grpo.{name}{bare}`" in text_of("python")
    arguments = inspect.signature(grpo.sandbox.run).parameters
    assert [name for name in arguments if f"| `{name}` |" not in text_of("sandbox")] == []


def test_every_route_and_parameter_is_named():
    routes = [f"{route.method} {route.path}" for route in Routes(Mock()).table() if route.path != "/view"]  # the page's
    names = [*routes, *_EpisodesQuery.model_fields, *_MetricsQuery.model_fields]
    assert [name for name in names if f"`{name}`" not in text_of("http")] == []


def test_every_warning_and_fate_has_a_row():
    tables = [table for name, table in vars(diagnoses).items() if name.startswith("OF_")]
    names = {diagnosis.name.replace("{it.name}", "NAME") for table in tables for diagnosis in table}
    warnings = text_of("metrics").partition("\n## Warnings")[2]
    assert names
    assert [name for name in names if f"| `{name}` |" not in warnings] == []
    assert [fate for fate in Fate if f"| `{fate}` |" not in text_of("run-folder")] == []


def test_the_examples_of_data_are_read(tmp_path):
    files = [(block.file, block.text) for block in blocks(DOCS / "reference" / "data.md") if block.file]
    assert files
    for name, text in files:
        (tmp_path / name).write_text(text)
        rows = read_data(DataConfig(train=str(tmp_path / name)), can_see=lambda: False).train
        assert len(rows) == 2


def test_the_examples_of_rewards_score_as_they_say():
    names = defined_in("rewards")
    replies = [[{"role": "assistant", "content": text}] for text in ("It is 5", "It is 6")]
    assert names["ends_with_the_answer"](replies, answer=["5", "5"]) == [1, 0]
    assert names["compute_score"]("", "It is 5", "5")["score"] == 1
    lengths = [[0] * tokens for tokens in (400, 450, 500)]
    assert grpo.rewards.length_penalty(lengths, max_tokens=500) == [0, -0.5, -1]
    assert grpo.rewards.json_fields(['{"name": "Ada", "age": 63}'], [{"name": "Ada", "age": 36}]) == [0.5]


def test_the_examples_of_tests_pass_only_a_right_program():
    rows = [json.loads(line) for text in examples("rewards", "json") for line in text.splitlines()]
    right = ["print(sum(map(int, input().split())))", "print(input()[::-1])", "def add(a, b):\n    return a + b"]
    wrong = "def add(a, b):\n    return 5\nprint(5)"
    for row, program in zip(rows, right, strict=True):
        replies = [f"```python\n{code}\n```" for code in (program, wrong)]
        assert grpo.rewards.python_tests(replies, tests=[row["tests"]] * 2) == [1, 0]


def test_the_examples_of_environments_can_be_won():
    names = defined_in("episodes")
    game = names["Guess"]()
    game.reset(seed=0)
    assert sorted(game.step(str(guess))[1] for guess in range(1, 6)) == [0, 0, 0, 0, 1]
    counter = names["Counter"]()
    counter.reset()
    counter.add(7)
    assert counter.get_reward() == 1


def test_the_examples_of_an_advantage_and_a_loss_work(tmp_path):
    assert defined_in("python")["leave_one_out"]([1.0, 0.0, 0.0]) == [1, -0.5, -0.5]
    file = tmp_path / "my_loss.py"
    file.write_text("\n".join(examples("python", "python")[1:]))
    logprobs = torch.tensor([-1.0, -2.0], requires_grad=True)
    tokens = objective.Tokens(
        logprobs, logprobs.detach(), torch.tensor([2.0, -1.0]), torch.arange(2), torch.ones(2), 0, 0
    )
    loss, metrics = objective.find(f"{file}:unclipped")(tokens)
    assert loss.tolist() == [-2, 1]
    assert metrics["loss_ratio"].tolist() == [1, 1]
