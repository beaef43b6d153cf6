"""Runs `grpo export`, which turns a checkpoint into a model folder, on a CPU, whatever number of ranks wrote it."""

from pathlib import Path

from grpo.commands.hub import model_card, upload
from grpo.config.files import read_saved_config
from grpo.config.root import Config
from grpo.errors import InputError
from grpo.storage import disk
from grpo.storage.checkpoints import Checkpoint, Checkpoints
from grpo.storage.lines import all_lines
from grpo.storage.paths import RunPaths
from grpo.storage.run_folder import read_status


def export(run_dir: Path, step: str, output: Path | None, push: str | None = None, public: bool = False) -> str:
    """Writes the model, pushes it to the Hub if a repository is named, and returns a sentence that says where it is."""
    paths = RunPaths(run_dir)
    checkpoints = Checkpoints(paths.checkpoints)
    wanted = _wanted_step(run_dir, step, checkpoints)
    output = (output or paths.export(wanted)).absolute()
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output: {output} exists already. Remove it, or give another folder.")
    config = read_saved_config(paths.config)
    try:
        _write(config, checkpoints.open(wanted), output)
        (output / "README.md").write_text(model_card(config, wanted, all_lines(paths.eval_scores)), encoding="utf-8")
    except OSError as error:
        raise InputError(f"--output: can't write {output}: {error.strerror or error}. Give another folder.") from None
    pushed = f", and at {upload(output, push, public, wanted)}" if push else ""
    return f"The model of step {wanted} is in {output}{pushed}"


def _wanted_step(run_dir: Path, step: str, checkpoints: Checkpoints) -> int:
    """Returns the step of the checkpoint that --step names: a number, `last` or `best`."""
    status = read_status(run_dir)
    if not status:
        raise InputError(f"{run_dir}: has no status.json. Give a run's folder, as in runs/quickstart.")
    steps = checkpoints.trained_steps()
    if not steps:
        raise InputError(f"{run_dir}: has no checkpoint yet. `grpo checkpoint {run_dir}` asks a live run for one.")
    named = {"last": steps[-1], "best": status.get("best_step")}
    wanted = int(step) if step.isdecimal() else named.get(step)
    if wanted is None or wanted not in checkpoints.steps():
        why = " That takes an evaluation after step 0, on data.eval or data.holdout." if step == "best" else ""
        raise InputError(f"--step: {run_dir} has no checkpoint {step}.{why} Choose from: {', '.join(map(str, steps))}.")
    return wanted


def _write(config: Config, checkpoint: Checkpoint, output: Path) -> None:
    import torch

    from grpo.learner.export import export_checkpoint
    from grpo.model.hardware import compute_dtype
    from grpo.model.source import Source
    from grpo.orchestrator.model_setup import learner_settings

    output.parent.mkdir(parents=True, exist_ok=True)
    dtype = compute_dtype(checkpoint.manifest.dtype or config.model.dtype, torch.device("cpu"))
    source = Source.of(config.model)
    with disk.replacing_folder(output) as partial:
        export_checkpoint(checkpoint.folder, source, learner_settings(config, 0), dtype, partial)
