"""Holds what `--help` says of the program and of each command. The manual's page of commands is made from it too."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Help:
    """Describes one command to its users."""

    summary: str  # for the list of all commands
    description: str
    examples: list[str]


OF_THE_PROGRAM = """\
example:
  grpo train --config quickstart learner.steps=50 rewards.last_number.weight=2

Run `grpo COMMAND --help` for a command's flags and an example.
With no command, `grpo --config FILE` trains.

exit codes:
  0              success, or the run was stopped on request
  1              the run or the command failed
  2              the config, the data or an argument is wrong
  75             the run saved and stopped for run.time_limit
  129, 130, 143  stopped by SIGHUP, SIGINT or SIGTERM
"""

OF_THE_COMMANDS = {
    "init": Help(
        "write a config and a reward for your data",
        "Reads your data and the model's tokenizer, and writes a config and a reward function into the working "
        "directory. A comment explains each setting that it chose. It never overwrites a file.",
        ["grpo init train.csv model.name=Qwen/Qwen2.5-0.5B-Instruct"],
    ),
    "train": Help(
        "train a model, or resume a run",
        "Trains the model, and writes the result to `model/` in the run folder. If the run folder already has a "
        "checkpoint, the run resumes from it. Ctrl-C saves a checkpoint and stops.",
        ["grpo train --config task.yaml", "grpo train --config task.yaml learner.lr=3e-6 run.dir=runs/slower"],
    ),
    "check": Help(
        "find problems before you train, or plan a run for other GPUs",
        "Checks the config, reads the data, tries the rewards and estimates the memory, without loading the model's "
        "weights. It lists every problem that it finds, and writes nothing to the run folder.",
        [
            "grpo check --config task.yaml",
            "grpo check --config task.yaml --sample",
            "grpo check --config task.yaml --gpus 16xH100",
        ],
    ),
    "eval": Help(
        "score a model on the config's evaluation sets",
        "Scores the model in `model.name` on the sets in `data.eval` and `data.holdout`, without training. To score "
        "a trained model, set `model.name` to its folder.",
        ["grpo eval --config task.yaml model.name=runs/task/model"],
    ),
    "generator": Help(
        "run vLLM on this node, for a learner on another",
        "Starts vLLM servers on this node, for a run that sets `generator.nodes`. Give it the same config and the "
        "same `run.dir` as that run. It exits when the run finishes.",
        ["grpo generator --config task.yaml generator.nodes=2 generator.host=0.0.0.0"],
    ),
    "status": Help(
        "show how a run is doing, or compare several runs",
        "Prints a run's state, its latest metrics, its evaluation scores, its warnings and any error. Given several "
        "runs, it prints a table of their states, their best scores and the settings in which they differ. It works "
        "during a run and after it.",
        ["grpo status runs/task", "grpo status runs/task runs/slower"],
    ),
    "pause": Help(
        "pause a run after its current step",
        "Pauses a live run after its current step. The run keeps its processes and its GPU memory.",
        ["grpo pause runs/task"],
    ),
    "resume": Help(
        "continue a paused run",
        "Continues a run that `grpo pause` has paused. To continue a run that has exited, run `grpo train` again.",
        ["grpo resume runs/task"],
    ),
    "checkpoint": Help(
        "make a live run save a checkpoint",
        "Makes a live run save a checkpoint after its current step. The run goes on.",
        ["grpo checkpoint runs/task"],
    ),
    "stop": Help(
        "make a live run save and exit",
        "Makes a live run save a checkpoint and exit. The same `grpo train` command resumes it later.",
        ["grpo stop runs/task"],
    ),
    "dashboard": Help(
        "serve the dashboard of one or several runs",
        "Serves the dashboard from the runs' folders, and prints its link. The runs may be live or over. Several runs "
        "share the same charts. Ctrl-C ends the command, and does not affect the runs.",
        ["grpo dashboard runs/task runs/slower"],
    ),
    "report": Help(
        "save the dashboard as one HTML file",
        "Writes the dashboard of one or several runs as a single HTML file, which needs no server. The file includes "
        "up to about 8 MB of prompts and completions.",
        ["grpo report runs/task --output task.html"],
    ),
    "export": Help(
        "turn a checkpoint into a Hugging Face model",
        "Turns a checkpoint into a model folder that transformers and vLLM can load, with a model card. LoRA adapters "
        "are merged in. It needs no GPU, but the starting model in `model.name` must still be available.",
        ["grpo export runs/task --step best --output best-model"],
    ),
    "chat": Help(
        "talk to a run's model",
        "Lets you talk to the run's model in the terminal, with the run's system prompt and sampling settings. An "
        "empty line starts a new conversation, and Ctrl-D exits. Tools are not run.",
        ["grpo chat runs/task --step best"],
    ),
}
