"""An environment for verifiers before 0.4."""

import verifiers as vf
from datasets import Dataset


def knows_its_row(answer, info):
    return float(answer == str(info["number"]))


def length(completion):
    return len(completion[-1]["content"] or "") if completion else 0


def load_environment(count=4):
    def rows(numbers):
        return Dataset.from_list([{"question": f"Say {n}.", "answer": str(n), "info": {"number": n}} for n in numbers])

    rubric = vf.Rubric([knows_its_row, length], weights=[2.0, 0.0])
    return vf.SingleTurnEnv(dataset=rows(range(count)), eval_dataset=rows([100, 101]), rubric=rubric)
