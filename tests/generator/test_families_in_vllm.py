"""The families whose weights or arithmetic the plug-in has a hand in, in real vLLM, against transformers in float32."""

import asyncio
import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from grpo.generator.vllm import plugin
from grpo.model.weights import WeightStream
from tests.generator.test_contract import REQUEST, ROUNDING
from tests.generator.test_gathering import weight_files
from tests.support import families, naive, real_vllm
from tests.support.project import SUPPORT

pytestmark = [pytest.mark.vllm, pytest.mark.xdist_group("families in vllm"), pytest.mark.timeout(900)]
NAMES = ["qwen3_moe", "gpt_oss", "cohere2", "lfm2"]


async def new_case(folder, name, **engine):
    """The server loads the weights that it started with, and then others."""
    model = families.save(folder / name, name)
    async with weight_files(model) as files:
        written = [files._write(WeightStream.of(families.model(name, seed)), f"seed-{seed}") for seed in (0, 1)]
    loads = [{"folder": str(weights), "checksum": checksum} for weights, checksum in written]
    return {"model": str(model), "engine": engine, "loads": loads, "prompt": REQUEST.prompt_ids}


def run_cases(folder, cases):
    """Returns vLLM's log."""
    (folder / "cases.json").write_text(json.dumps(cases))
    environment = os.environ | real_vllm.ENVIRONMENT | {"PYTHONPATH": str(Path(plugin.__file__).parent)}
    environment |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "TMPDIR": str(folder)}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    command = [real_vllm.FORKING[0], SUPPORT / "inside_vllm.py", folder / "cases.json"]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, env=environment, timeout=800, check=False, **streams).stdout


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("families")
    cases = {name: asyncio.run(new_case(folder, name)) for name in NAMES}
    log = run_cases(folder, list(cases.values()))

    def outcome_of(name):
        file = folder / name / "outcome.json"
        assert file.exists(), log
        return cases[name] | json.loads(file.read_text())

    return outcome_of


@pytest.mark.parametrize("name", NAMES)
def test_it_takes_new_weights_whole_and_then_computes_what_transformers_does(outcome_of, name):
    outcome = outcome_of(name)
    (same,), (other,) = outcome["reports"]
    assert same == {"checksum": outcome["loads"][0]["checksum"], "moved": []}
    assert other.get("checksum") == outcome["loads"][1]["checksum"], other
    completions = [SimpleNamespace(**completion) for completion in outcome["completions"]]
    assert naive.gap(families.model(name, seed=1), REQUEST.prompt_ids, completions) < ROUNDING
    assert naive.gap(families.model(name, seed=0), REQUEST.prompt_ids, completions) > 0.1


def test_vllm_loads_all_experts_of_a_layer_at_once(outcome_of):
    assert outcome_of("qwen3_moe")["loads_of_experts"].keys() == {"3"}
