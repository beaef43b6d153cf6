import contextlib
import gc
import os
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from more, and tests run side by side
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")  # as the command does
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # without cached bytecode, vLLM takes twice as long to start
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "support" / "startup"), os.environ.get("PYTHONPATH")])
)

import tests.support.startup.sitecustomize  # noqa: F401 (this Python has started already)

# isort: split
import hypothesis
import psutil
import pytest
import torch
import transformers

from grpo.config import SupervisorConfig
from grpo.storage.paths import RunPaths
from grpo.supervisor import Supervisor
from tests.support import real_vllm, tiny
from tests.support.project import Project, leave_out
from tests.support.real_vllm import real_server, real_url  # noqa: F401

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


def pytest_configure(config):
    """The other tests are for a CPU: they start more ranks than there may be GPUs, and vLLM's CPU build."""
    if config.option.markexpr != "cuda":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that no worker is left alone with one at the end."""
    longest = (
        "test_launch.py",
        "test_hosts.py",
        "test_split.py",
        "test_real_vllm.py",
        "test_torchrun.py",
        "test_runs.py",
    )
    items.sort(key=lambda item: (item.path.name not in longest, item.path.parent.name != "system"))


def pytest_collection_finish():
    gc.freeze()  # the modules stay, so no later collection need look at them


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("vllm") and not real_vllm.PROGRAM:
        leave_out("no vLLM: run scripts/install-test-vllm (Linux, x86-64, libnuma), or set GRPO_TEST_VLLM")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("no GPU in sight: on a machine that has one, `make test` goes on to `pytest -m cuda`")


@pytest.fixture(scope="session")
def smol_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        leave_out(f"can't download {name}: connect to the Hub ({type(error).__name__})")
    return name


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def project(tmp_path, tiny_model):
    project = Project(tmp_path, tiny_model)
    yield project
    for process in project.survivors():  # of a test that failed
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    if project.process:
        project.process.wait(10)


@pytest.fixture
def terse(project, tmp_path):
    """Half of this model's tokens end a turn, so that even its random turns are seldom cut."""
    folder = tiny.save(tmp_path / "terse")
    transformers.GenerationConfig(eos_token_id=[tiny.END_OF_TURN, *range(132, 260)]).save_pretrained(folder)
    project.settings |= {"model.name": str(folder), "rewards": []}
    return project


@pytest.fixture
def paths(tmp_path):
    (paths := RunPaths(tmp_path)).logs.mkdir()
    return paths


@pytest.fixture
async def supervisor():
    async with Supervisor(SupervisorConfig()) as supervisor:
        yield supervisor
