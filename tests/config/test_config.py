import gzip

import pytest

from grpo import InputError, load_config
from grpo.config.files import dump_config
from tests.support.project import ROOT

MINIMAL = "model: {name: org/model}\ndata: {train: train.jsonl}\nrewards: [math_answer, {use: 'mine.py:brevity'}]\n"


@pytest.fixture
def file(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    for name in ("train.jsonl", "mine.py"):
        (folder / name).touch()
    (folder / "job.yaml").write_text(MINIMAL)
    monkeypatch.chdir(tmp_path)
    return folder / "job.yaml"


def test_inputs_count_from_the_file_and_overrides_from_the_working_directory(file, tmp_path):
    config = load_config("project/job.yaml")
    assert config.data.train == str(file.parent / "train.jsonl")
    assert config.rewards[1].use == f"{file.parent / 'mine.py'}:brevity"
    assert (config.model.name, config.run.dir) == ("org/model", str(tmp_path / "runs" / "job"))
    (tmp_path / "train.jsonl").touch()
    assert load_config(file, ["data.train=train.jsonl"]).data.train == str(tmp_path / "train.jsonl")


def test_overrides_are_yaml_and_address_rewards_by_name(file):
    overrides = ["learner.lr=1e-6", "rewards.brevity.weight=0.5", "rewards.brevity.args.scale=2E3"]
    config = load_config(file, [*overrides, "generator.args=[--max-num-seqs, 64]", "checkpoint.every=null"])
    assert (config.learner.lr, config.checkpoint.every) == (1e-6, None)
    assert (config.rewards[1].weight, config.rewards[1].args) == (0.5, {"scale": 2000.0})
    assert config.generator.args == ["--max-num-seqs", "64"]


def test_an_override_reaches_a_set_that_has_no_name(file):
    file.write_text(MINIMAL.replace("train.jsonl}", "train.jsonl, eval: train.jsonl}"))
    (only,) = load_config(file, ["data.eval.limit=3"]).data.eval.values()
    assert (only.path, only.limit) == (str(file.parent / "train.jsonl"), 3)


def test_an_override_reaches_a_set_that_another_gave(file):
    assert load_config(file, ["data.eval=project/train.jsonl", "data.eval.limit=3"]).data.eval["eval"].limit == 3


@pytest.mark.parametrize("text", ["Put the answer after #### at the end", "#1 rule: be brief", "{a} ####", '"Hi" ####'])
def test_an_override_has_no_comment(file, text):
    for written in (text, f"'{text}'"):
        assert load_config(file, [f"data.system_prompt={written}"]).data.system_prompt == text


def test_another_objective_on_a_saved_config_brings_its_own_defaults(file, tmp_path):
    (saved := tmp_path / "config.yaml").write_text(dump_config(load_config(file, ["learner.clip_low=0.1"])))
    learner = load_config(saved, ["learner.loss=gspo"]).learner
    assert (learner.clip_low, learner.clip_high, learner.normalization) == (0.1, 4e-4, "episode")
    file.write_text(f"{MINIMAL}learner: {{loss: dapo, clip_high: 0.28}}")
    assert load_config(file, ["learner.loss=grpo"]).learner.clip_high == 0.28


def test_an_objective_and_lora_bring_defaults_that_can_be_overridden(file):
    learner = load_config(file, ["learner.loss=dr_grpo", "learner.clip_high=0.3", "model.lora.rank=4"]).learner
    assert (learner.advantage_scaling, learner.normalization, learner.clip_high) == ("none", "constant", 0.3)
    assert (learner.lr, load_config(file, ["model.lora={}", "learner.lr=0.1"]).learner.lr) == (1e-5, 0.1)


@pytest.mark.parametrize("text", ["5400", "90m", "1.5h", "01:30:00", "1:30:00", "0-01:30:00"])
def test_lengths_of_time(file, text):
    assert load_config(file, [f"run.time_limit={text}"]).run.time_limit == 5400


def test_the_saved_config_loads_as_the_same_from_anywhere(file, tmp_path):
    config = load_config(file, ["rewards.brevity.args={a: '1e-6', b: 1e-6, c: é, d: 2026-01-01}"])
    (saved := tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(saved) == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
def test_a_file_saved_on_windows(file, encoding):
    clean = load_config(file)
    file.write_text(f"# café\n{MINIMAL}learner:\n", encoding=encoding, newline="\r\n")
    assert load_config(file) == clean


@pytest.mark.parametrize(("encoding", "text"), [("cp1252", "Réponds"), ("cp1251", "Отвечай")])
def test_a_code_page_is_refused_and_not_misread(file, encoding, text):
    file.write_text(MINIMAL.replace("train.jsonl}", f"train.jsonl, system_prompt: {text}}}"), encoding=encoding)
    with pytest.raises(InputError, match=r"job\.yaml, line 2: is not UTF-8.*code page"):
        load_config(file)


def test_the_size_limit_holds_for_a_gzipped_file(file):
    file.write_bytes(gzip.compress(MINIMAL.encode() + b"#" * 2**20))
    with pytest.raises(InputError, match="over 1 MiB"):
        load_config(file)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("learner.stpes=3", "learner.stpes: unknown key. Did you mean steps?"),
        ("lerner.steps=3", "lerner: unknown key. Did you mean learner?"),
        ("learner.group_size=3", "Did you mean rollout.group_size?"),
        ("rollout.min_p=0.1", "rollout.top_p"),
        ("rollout.choices=[yes, no]", "Quote each"),
        ("rollout.choices=[]", "is empty"),
        ("rollout.json_schema=missing.json", "missing.json"),
        ("model.lora.rnk=16", "model.lora.rnk: unknown key. Did you mean rank?"),
        ("data.eval={a: {limit: 3}}", "data.eval.a.path: is required"),
        ("data.eval=data/gone.csv", "data.eval.eval: there is no file"),
        ("learner.loss=GRPO", "no objective is called GRPO. Did you mean grpo?"),
        ("generator.max_retries=9", "generator.max_retries: unknown key. Remove it: a request"),
        ("checkpoint.keep_best=false", "checkpoint.keep_best: unknown key. Remove it: the checkpoint"),
        ("eval.every=5", "Set data.eval or data.holdout"),
        ("environment={max_turns: 2}", "either `use`, a class, or `tools`"),
        ("environment={tools: [mine.py:f], weight: 2}", "have no effect on `tools`"),
        ("run.allow_changes=[lerner.lr]", "Did you mean learner.lr?"),
        ("environment.tools=[gone.py:f]", "environment.tools: there is no file"),
        ("learner.steps=many", "learner.steps: should be a whole number"),
        ("learner.steps=true", "learner.steps: should be a whole number"),
        ("learner.lr=.nan", "learner.lr: should be"),
        ("rollout.group_size=1", "rollout.group_size: should be greater than or equal to 2"),
        ("rollout.temperature=0", "rollout.temperature: should be greater"),
        ("rollout.truncated=cut", "should be 'keep', 'penalize', 'mask' or 'drop_group'"),
        ("rollout.truncated_reward=-1", "set rollout.truncated=penalize"),
        ("rewards=[]", "rewards: should"),
        ("rewards=[a, a]", "two are named a"),
        ("rewards=[{weight: 1}]", "rewards.0.use: is required"),
        ("rewards=[3]", "rewards.0: should hold keys"),
        ("rewards.brevty.weight=1", "Did you mean brevity?"),
        ("rewards.brevity.use=gone.py:f", "there is no file"),
        ("generator={backend: transformers, replicas: 2}", "generator.backend=vllm"),
        ("generator.urls=[localhost:8000]", "Write it like http://"),
        ("generator.args=[--dtype=half]", "set model.dtype"),
        ("data.train=gone.jsonl", "data.train: there is no file"),
        ("model.name=./gone", "model.name: there is no model"),
        ("model={}", "model.name: is required"),
        ("model.name.x=1", "name is a value"),
        ("run.time_limit=soon", "not a length of time"),
        ("learner.steps", "Write section.key=value"),
        ("learner.betas=[0.9", "learner.betas, line 1: not valid YAML"),
    ],
)
def test_a_bad_override_names_the_key_and_the_cure(file, override, message):
    with pytest.raises(InputError) as caught:
        load_config(file, [override])
    assert message in str(caught.value)


def test_an_override_of_a_named_evaluation_set_needs_its_name(file):
    with pytest.raises(InputError, match=r"as in data\.eval\.test\.limit"):
        load_config(file, ["data.eval={test: org/set}", "data.eval.limit=5"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        (MINIMAL + "model: {name: b}", "line 4: not valid YAML: model is given twice"),
        (MINIMAL + "learner:\n\tsteps: 3", "Indent with spaces"),
        ("[" * 10_000, "not valid YAML"),
        ("a: " + "b" * 2**20, "over 1 MiB"),
    ],
    ids=["empty", "twice", "tabs", "deep", "large"],
)
def test_a_bad_file_is_named(file, text, message):
    file.write_text(text)
    with pytest.raises(InputError, match=f"job.yaml.*{message}"):
        load_config(file)


@pytest.mark.parametrize("path", [*ROOT.glob("configs/*.yaml"), *ROOT.glob("examples/*/*.yaml")], ids=lambda p: p.stem)
def test_bundled_configs_load_by_name(file, path):
    assert load_config(path.stem) == load_config(path)
    assert load_config(path.stem).run.dir.endswith(f"runs/{path.stem}")
