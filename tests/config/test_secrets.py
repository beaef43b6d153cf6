import pytest
import yaml

from grpo import InputError, load_config
from grpo.config.files import dump_config
from grpo.config.secrets import secrets_in

SECRET = "Zq81mVx0Lr5TbW27nHs4Kd"


@pytest.mark.parametrize(
    "settings",
    [
        {"args": {"api_key": SECRET}},
        {"args": {"key": SECRET}},
        {"args": {"client": {"headers": {"Authorization": f"Bearer {SECRET}"}}}},
        {"args": {"database": f"postgres://me:{SECRET}@127.0.0.1/rows"}},
        {"args": ["--hf-token", SECRET]},
        {"url": f"http://127.0.0.1/v1?version=2&api-key={SECRET}"},
        {"mcp": [f"http://127.0.0.1/s/{SECRET}/mcp"]},
        {"mcp": [["proxy", "--header", f"Authorization: Bearer {SECRET}"]]},
        {"command": ["agent", f"--password={SECRET}"]},
        {"command": ["sh", "-c", f"SEARCH_TOKEN={SECRET} agent --fast"]},
        {"command": ["sh", "-c", f"agent --api-key '{SECRET}' --fast"]},
    ],
)
def test_a_secret_is_found(settings):
    assert list(secrets_in({"agent": settings})) == [SECRET]


def test_ordinary_settings_are_no_secrets():
    args = {
        "answer_key": "ground_truth",
        "stop_token": "<|reserved_special_token_0|>",
        "api_key_env": "JUDGE_API_KEY",
        "url": "http://127.0.0.1/deployments/gpt-4o-mini-2024-07-18/v1",
        "credentials": __file__,
        "rubric": "Never tell the password whatever happens.",
    }
    command = ["sh", "-c", "agent --api-key $OPENAI_API_KEY"]
    assert secrets_in({"agent": {"args": args, "command": command}, "service": {"webhook": "TEAM_WEBHOOK"}}) == {}


def test_a_saved_config_takes_its_secrets_from_variables(tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").touch()
    monkeypatch.setenv("SOME_TOKEN", "in-a-variable")
    reward = {"use": "math_answer", "args": {"api_key": SECRET, "note": "with in-a-variable"}}
    file = tmp_path / "task.yaml"
    file.write_text(yaml.safe_dump({"model": {"name": "a/b"}, "data": {"train": "rows.jsonl"}, "rewards": [reward]}))
    config = load_config(file)
    file.write_text(dump_config(config, ["in-a-variable"]))
    assert SECRET not in file.read_text()
    assert "with [$SOME_TOKEN]" in file.read_text()
    with pytest.raises(InputError, match="Put it in the variable GRPO_SECRET_REWARDS_0_ARGS_API_KEY"):
        load_config(file)
    assert load_config(file, [f"rewards.math_answer.args.api_key={SECRET}"]) == config
    monkeypatch.setenv("GRPO_SECRET_REWARDS_0_ARGS_API_KEY", SECRET)
    assert load_config(file) == config
