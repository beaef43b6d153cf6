"""`grpo check --gpus`, on folders that hold nothing but a model's config."""

import re
import shlex

import pytest

import grpo
from grpo import InputError
from grpo.commands.plan import launch, plan
from grpo.commands.plan.cluster import Cluster
from grpo.commands.plan.search import Search
from grpo.commands.plan.workload import Workload
from grpo.commands.split import split
from grpo.config.files import load_settings
from grpo.model.placement import place
from tests.manual.pages import blocks
from tests.support import families, published, tiny
from tests.support.project import ROOT

SMALL, LARGE, EXPERTS = published.SHAPES
SHORT = ["rollout.max_new_tokens=256", "data.max_prompt_tokens=256"]


@pytest.fixture(autouse=True)
def laptop(tmp_path, monkeypatch):
    """It has the models' configs under their names on the Hub, and a task whose data and code are elsewhere."""
    for name in published.SHAPES:
        published.save(tmp_path, name)
    (tmp_path / "task.yaml").write_text(
        f"model: {{name: {SMALL}}}\ndata: {{train: /elsewhere/train.jsonl}}\nrewards: [/elsewhere/mine.py:reward]"
    )
    monkeypatch.chdir(tmp_path)


def search(gpus, file, *overrides):
    cluster = Cluster.named(gpus)
    return Search(Workload(load_settings(file, overrides), cluster.card), cluster)


def assert_the_command_starts(layout, command):
    """Reads the command as the launch scripts do, and has the run's own code place the learner and the servers."""
    words = shlex.split(command)
    variables = dict(word.split("=") for word in words if re.match(r"[A-Z_]+=", word))
    at = next(index for index, word in enumerate(words) if word.startswith(("launch/", "--config")))
    config = load_settings(words[at + 1], words[at + 2 :])
    assert config.learner == layout.training.config
    cluster, sampling = layout.split.cluster, layout.sampling
    gpus = [str(index) for index in range(cluster.per_node)]
    if cluster.nodes == 1:
        placement = place(gpus, config.generator, "owned", int(variables.get("GRPO_RANKS", 1)))
        learners, servers = len(placement.learner.gpus), placement.generators
        assert placement.learner.memory * cluster.card.bytes == layout.learners_room
    else:
        assert {f"--nodes={cluster.nodes}", f"--gpus-per-node={cluster.per_node}"} <= set(words)
        if "GRPO_GENERATOR_GPUS" in variables:
            job = {f"node-{index}": cluster.per_node for index in range(cluster.nodes)}
            nodes = split(job, variables["GRPO_GENERATOR_GPUS"], config)
            assert sum(node.for_generators for node in nodes) == sampling.servers * config.generator.tensor_parallel
            assert sum(node.for_learner for node in nodes) == layout.split.learners
            return
        learners = int(variables["GRPO_NODES"]) * cluster.per_node
        servers = place(gpus, config.generator, "owned", 0).generators * (cluster.nodes - int(variables["GRPO_NODES"]))
    assert learners == layout.split.learners
    expected = [(sampling.tensor_parallel, sampling.share)] * sampling.servers
    assert [(len(server.gpus), server.memory) for server in servers] == expected


@pytest.mark.parametrize(
    ("recipe", "gpus", "billions"),
    [("qwen3-8b", "8xH100", 8.19), ("qwen3-32b", "32xH100", 32.76), ("qwen3-30b-a3b", "16xH100", 30.53)],
)
def test_a_recipe_fits_its_gpus_at_32768_tokens_with_its_generators(recipe, gpus, billions):
    found = search(gpus, recipe, f"model.name={grpo.load_config(recipe).model.name}")
    layout = found.best()
    assert round(found.workload.memory.parameters / 1e9, 2) == billions
    assert found.workload.episode.context == 32768
    assert layout.split.learners + layout.sampling.servers * layout.sampling.tensor_parallel == found.cluster.gpus
    assert found.learner_bytes(layout) < 75e9
    assert layout.sampling.memory.cache(72e9) > 8 * layout.sampling.memory.episode(32768)  # a whole group
    assert f"--config {recipe} --gpus {gpus}" in (ROOT / "configs" / f"{recipe}.yaml").read_text()
    assert_the_command_starts(
        layout, launch.command(found.workload.config, layout, [recipe, f"model.name={found.workload.source.name}"])
    )


def test_the_manuals_plan_and_refusal_are_what_the_command_prints(capsys, tmp_path):
    shown = {block.file or block.title: block.text for block in blocks(ROOT / "docs/how-to/plan.md")}
    (tmp_path / "large.yaml").write_text(shown["large.yaml"])

    def comparable(text):  # the estimates move a little with each release of torch and transformers
        return re.sub(r"(~|estimated )[\d,.]+", "~", text.replace(f"{tmp_path}/", "")).split()

    plan("32xH100", "large.yaml", [])
    assert comparable(capsys.readouterr().out) == comparable(shown["The plan"])
    with pytest.raises(InputError) as refusal:
        plan("4xH100", "large.yaml", [])
    assert comparable(f"Error: {refusal.value}") == comparable(shown["The refusal"])


def test_the_command_needs_no_data_or_tokenizer_and_exits_with_2_if_nothing_fits(project, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # or this process would count as one that the command has left behind
    tiny.model(max_position_embeddings=4096).config.save_pretrained(project.folder / "config-only")
    task = ["--config", tmp_path / "task.yaml", "model.name=config-only"]
    project.grpo("check", "--gpus", "2xH100", *task, "data.system_prompt=Be brief; say $HOME")
    project.expect(0, "fits 2 x H100", "assumes prompts of up to 1,024", "'data.system_prompt=Be brief; say $HOME'")
    project.grpo("check", "--gpus", "1x1GB", *task, "rollout.max_new_tokens=1")
    project.expect(2, "does not fit 1 x 1 GB", "a generator needs", "Take a larger card")
    assert not (project.folder / "runs").exists()


def test_the_users_settings_stand_and_the_command_has_the_rest():
    given = ["generator.tensor_parallel=2", "learner.offload_optimizer=false", "learner.micro_batch_tokens=1000"]
    found = search("8xA100", "task.yaml", *SHORT, *given)
    for gpus in ("8xA100", "4xA100", "24xA100", "3x4xH100"):
        layout = Search(found.workload, Cluster.named(gpus)).best()
        config = layout.training.config
        assert (layout.sampling.tensor_parallel, config.offload_optimizer, config.micro_batch_tokens) == (
            2,
            False,
            1000,
        )
        assert_the_command_starts(layout, launch.command(found.workload.config, layout, ["task.yaml", *SHORT, *given]))


def test_one_gpu_is_shared_and_servers_elsewhere_take_none():
    arguments = ["task.yaml", *SHORT, "model.lora={}"]
    found = search("H100", *arguments)
    layout = found.best()
    assert layout.step_seconds > layout.training.seconds + layout.sampling.seconds
    assert_the_command_starts(layout, launch.command(found.workload.config, layout, arguments))
    attached = search("4xH100", *arguments, "generator.urls=[http://127.0.0.1:8000]").best()
    assert not list(search("B200", *arguments, "generator.gpu_memory=0.9").layouts())  # which a run would refuse
    assert (attached.split.learners, attached.sampling) == (4, None)


def test_a_run_that_does_not_fit_is_told_what_would():
    arguments = [*SHORT, "rollout.max_new_tokens=1", "learner.offload_optimizer=false"]
    with pytest.raises(InputError, match=r"the learner at best needs an estimated [\d.]+ GB a GPU") as refusal:
        plan("2xH100", "task.yaml", [*arguments, "generator.replicas=1"])
    cures = str(refusal.value).split("\n  ")[1:]
    assert cures == [
        "without your learner.offload_optimizer, which the plan then chooses",
        "--gpus 4xH100",
        "model.lora={}",
    ]


def test_a_reference_and_a_teacher_take_two_bytes_a_parameter():
    alone = search("8xH100", "task.yaml", *SHORT).workload.memory
    with_both = search("8xH100", "task.yaml", *SHORT, "learner.kl_coef=0.1", f"teacher.name={LARGE}").workload.memory
    assert with_both.state(8) - alone.state(8) == pytest.approx(2 * (8.19e9 + 32.76e9) / 8, rel=1e-3)


def test_servers_on_other_nodes_make_room_for_the_models_context_if_prompts_have_no_limit():
    assert search("16xH100", "task.yaml").workload.servers_context(on_other_nodes=True) == 40960
    assert search("16xH100", "task.yaml", *SHORT).workload.servers_context(on_other_nodes=True) == 512


@pytest.mark.parametrize("name", ["gpt2", "gpt_oss", "deepseek_v3", "nemotron_h", "gemma4"])
def test_a_family_has_a_plan(name, tmp_path, capsys):
    families.model(name).config.save_pretrained(tmp_path / name)
    plan("2xL4", "task.yaml", [f"model.name={name}", "rollout.max_new_tokens=24", "data.max_prompt_tokens=8"])
    assert "grpo train --config task.yaml" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generator.tensor_parallel=3", r"tensor_parallel: is 3.* 32 attention heads.* one of 1, 2, 4, 8, 16"),
        ("rollout.max_new_tokens=50000", r"rollout.max_new_tokens: 50,000 tokens.* context of 40,960. Lower it"),
        ("data.max_prompt_tokens=40900", r"data.max_prompt_tokens of 40,900 don't fit"),
        ("agent={use: a.py:b, max_context: 50000}", r"agent.max_context: is 50,000.* 40960 or less"),
        ("rewards.reward.workers=1000000", r"rewards.reward.workers: is 1,000,000.* under 51,199"),
        ("learner.context_parallel=3", r"context_parallel: .*32 attention heads. It may be 1, 2, 4, 8"),
        ("teacher.name=./nowhere", r"teacher.name: there is no model"),
    ],
)
def test_a_mistake_is_refused_with_its_cure(override, message):
    with pytest.raises(InputError, match=message):
        plan("8xH100", "task.yaml", [override])


@pytest.mark.parametrize(
    ("text", "nodes", "per_node", "name", "gigabytes"),
    [
        ("16xH100", 2, 8, "H100", 80),
        ("16x80GB", 2, 8, "H100", 80),
        ("16 x 80 gb", 2, 8, "H100", 80),
        ("8\u00d7h200", 1, 8, "H200", 141),
        ("8 H100s", 1, 8, "H100", 80),
        ("H100:4", 1, 4, "H100", 80),
        ("gpu:a100:2", 1, 2, "A100", 80),
        ("4090x2", 1, 2, "RTX 4090", 24),
        ("2xRTX4090", 1, 2, "RTX 4090", 24),
        ("RTX 4090 48G", 1, 1, "RTX 4090", 48),
        ("8*A100_40G", 1, 8, "A100", 40),
        ("8x NVIDIA A100-SXM4-40GB", 1, 8, "A100", 40),
        ("NVIDIA A100 80GB PCIe", 1, 1, "A100 PCIe", 80),
        ("NVIDIA H100 80GB HBM3", 1, 1, "H100", 80),
        ("NVIDIA GH200 480GB", 1, 1, "GH200", 96),
        ("NVIDIA RTX 6000 Ada Generation", 1, 1, "RTX 6000 Ada", 48),
        ("4xL40S", 1, 4, "L40S", 48),
        ("4xA10G", 1, 4, "A10G", 24),
        ("4x4xH100-NVL", 4, 4, "H100 NVL", 94),
        ("12xB200", 2, 6, "B200", 180),
    ],
)
def test_hardware_is_read_as_people_spell_it(text, nodes, per_node, name, gigabytes):
    cluster = Cluster.named(text)
    assert (cluster.nodes, cluster.per_node, cluster.card.name, cluster.card.gigabytes) == (
        nodes,
        per_node,
        name,
        gigabytes,
    )
    assert Cluster.named(cluster.spelling) == cluster


@pytest.mark.parametrize("text", ["", "8", "8x", "8x80", "8xH1000", "0xH100", "8x0GB", "99999xH100", "2x64xH100"])
def test_hardware_that_makes_no_sense_is_refused(text):
    with pytest.raises(InputError, match="--gpus: "):
        Cluster.named(text)


def test_an_unknown_card_is_told_the_known_ones():
    with pytest.raises(InputError, match=r"The known cards are .*H100.*\. Give any other by its memory"):
        Cluster.named("8xMI300X")
