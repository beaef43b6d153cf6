"""A staged run of 30 steps that has one of everything that the page shows."""

import base64
import json

from grpo.envs.agents.history import History, Turn
from grpo.monitor import metrics
from grpo.rollout.advantages import compute_advantages
from grpo.rollout.figures import Score, summarize
from grpo.types import EVALUATION_EPOCH, Completion, Episode, Fate, Group, Prompt, PromptRef
from tests.service.staged import HOSTILE, Staged

IMAGE = f"images/{'a' * 32}.jpg"
MISSING_IMAGE = f"images/{'0' * 32}.jpg"
JPEG = base64.b64decode(  # a grey square of 8 pixels a side
    "/9j/2wBDAAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQH/wAALCAAIAAgBAREA/8QA"
    "FAABAAAAAAAAAAAAAAAAAAAAAP/EABQQAQAAAAAAAAAAAAAAAAAAAAD/2gAIAQEAAD8AP//Z"
)
COMMONEST = {"commonest_answer": "4", "commonest_score": 0.5, "commonest_score_stderr": 0.5}
UNTOUCHED = {"step": -1, "score": 0.01, "score_stderr": 0.02, "lenient_score": 0.2, "lenient_score_stderr": 0.1}
COMPLETION = Completion([1], [1, 2, 3], [-1.0] * 3, "stop", 0)


def answer(text, reward, **more):
    return Episode([COMPLETION], text=text, reward=reward, rewards={"right": reward}, **more)


def sums(step):
    """Its five prompts come in turn, and it gets them right from step 16 on. The best episodes are in step 4."""
    row = step % 5
    right = 3 if step > 15 else 1
    episodes = [answer(f"It is {2 * row}.", 1.0) if n < right else answer("No idea.", 0.0) for n in range(4)]
    odd = {
        4: answer("Even better.", 3.0),
        7: answer("Let me think, and think", 0.0, cut_by="rollout.max_new_tokens"),
        9: answer("Ask the Zürich (a+b) office.", -5.0),
        11: answer("This broke the judge.", None, fate=Fate.FAILED),
    }
    parts = [{"type": "text", "text": f"What is {row} + {row}?"}]
    if row == 2:
        parts += [{"type": "image", "image": name} for name in (IMAGE, MISSING_IMAGE, "../token")]
    return row, [{"role": "user", "content": parts}], [*episodes[:3], odd.get(step, episodes[3])]


def shop(step):
    """The agent searches, tries two ways to go on from there, and then asks something on the side."""
    history = History()
    asked = [{"role": "user", "content": "Buy tea."}]

    def call(messages, content, **more):
        whole = [*messages, {"role": "assistant", "content": content, **more}]
        history.add("", Turn(history.continued_by("", messages)[0], COMPLETION, whole, content, is_whole=True))
        return whole

    search = {"id": "1", "type": "function", "function": {"name": "search", "arguments": '{"for": "tea"}'}}
    searched = call(asked, "", tool_calls=[search])
    call([*searched, {"role": "tool", "content": "Green, $3"}], "I take the green.")
    black = call([*searched, {"role": "tool", "content": "Black, $2"}], "I take the black.")
    call([{"role": "user", "content": "Sum it up."}], HOSTILE)
    played = {"turns": black[1:], "transcript": history.transcript()}
    return step % 5, asked, [answer("I take the black.", reward, **played) for reward in (0.25, 0.5)]


def showcase(path):
    with Staged(path, learner={"steps": 30}, data={"train": "mix.jsonl", "holdout": 2}).opened() as run:
        run.rewind()
        (path / "images").mkdir()
        (path / IMAGE).write_bytes(JPEG)
        losses = [{"step": step, "loss": 1 / step} for step in range(1, 6)]
        run.folder.paths.warm_start_metrics.write_text("".join(json.dumps(line) + "\n" for line in losses))
        for step in range(1, 31):
            _add_step(run, step)
        evaluations = [_evaluate(run, step) | COMMONEST for step in (0, 10, 20, 30)]
        run.folder.write_eval_scores(evaluations)
        run.folder.write_untouched_evaluation([evaluations[0] | UNTOUCHED], {})
        warning = {"name": "all_cut", "message": "Many are cut.", "task": "sums", "step": 8}
        run.folder.update_status(
            warnings=[warning | {"episodes": [{"step": 7, "group_id": 14}]}],
            rollbacks=[{"from_step": 19, "to_step": 15, "lr": 5e-7}],
        )
        run.folder.update_status(state="finished", stop_reason="steps", best_step=20, eval_step=30)
    return path


def _add_step(run, step):
    groups = []
    for place, task in enumerate((sums, shop)):
        row, content, episodes = task(step)
        compute_advantages(episodes, run.config.rollout)
        for episode in episodes:
            episode.fate = episode.fate or Fate.TRAINED
        ref = PromptRef(step // 5, row, task=task.__name__)
        groups.append(Group(2 * step + place, ref, Prompt(content, [1]), step - 1, episodes, 1.0, 3.0))
    line = run.line(step, groups) | {"tasks": metrics.by_task(groups, {"sums": {}, "shop": {}})}
    line |= {"logged": {"sums/parsed": step / 30}, "teacher_kl": 3 / step}
    line |= {"wait_seconds": 9.0} if step > 10 else {"backward_seconds": 5.0}
    if step == 13:
        line = {key: line[key] for key in line if key not in ("loss", "grad_norm", "entropy")} | {"skipped": True}
    run.folder.write_step(line, groups)


def _evaluate(run, step):
    groups = []
    for row, reward in enumerate((step / 40, float(step == 20))):
        ref = PromptRef(EVALUATION_EPOCH, row, task="sums")
        episodes = [answer(f"Held out, at {step}.", reward)]
        groups.append(Group(row, ref, Prompt(f"Unseen {row}?", [1]), step, episodes))
    run.folder.write_eval_episodes(step, {"sums/holdout": groups}, in_training=True)
    return {"step": step, "set": "sums/holdout", **summarize(groups, 1.0, Score({})), "metric": None}
