"""Finds the columns that hold a part of the problem, such as its options or its passage, where a prompt lacks them."""

import json
import re
from typing import Any

from grpo.data.options import LIST_NAME, Options, as_lines, letter_of, listed_options, option_columns
from grpo.data.record import Record, is_empty, normalize_name
from grpo.types import Chat

_STARTER_CODE = re.compile(r"starter[_ ]?code|code[_ ]?stub")
# Such a column is usually meant for the model, but it may be a judge's reference or an environment's secret.
_BEFORE_THE_QUESTION = re.compile(
    r"instructions?|(?:[a-z]+[_ ])?(?:context|body|passage|paragraph|story|article|table|document|premise|background"
    r"|scenario|dialog(?:ue)?|transcript|excerpt|abstract)s?(?:[_ ]?(?:text|\d))?"
    r"|ctx|facts|(?:db|sql|database)[_ ]schema|audios?|videos?"
)
_WHAT_A_QUESTION_IS_ABOUT = re.compile(r"text|content|sentence[_ ]?\d?")  # beside other prompts, often the whole row
_AFTER_THE_QUESTION = re.compile(r"input|hypothesis|statements?|candidates")
_OF_THE_ANSWER = re.compile(r"(?:answer|solution|gold|reference|target|expected|output|response|test|function)[_ ].*")
_NUMBER_OR_FLAG = re.compile(r"\d+|true|false", re.IGNORECASE)  # which only describes a row
_SHORT = 20  # characters; such a text must be in the prompt as whole words, so that the option 1 is not in "12"


class Parts:
    """Gives the options and the starter code that a row's prompt lacks, and notes the other parts that it lacks."""

    def __init__(self, names: list[str], question: str | None, gold: Any) -> None:
        """Chooses among the columns that have no other use. It takes the column `question`, and a row's gold value."""
        self._question = question
        self._own_columns = option_columns(names, gold)
        self._lists = _matching(LIST_NAME, names)
        self._starters = _matching(_STARTER_CODE, names)
        self._texts = _matching(_WHAT_A_QUESTION_IS_ABOUT, names) if question else []
        of_the_answer = _matching(_OF_THE_ANSWER, names)
        self._before = [name for name in _matching(_BEFORE_THE_QUESTION, names) if name not in of_the_answer]
        self._before += self._texts
        self._after = _matching(_AFTER_THE_QUESTION, names)
        self.has_any = any([self._own_columns, self._lists, self._starters, self._before, self._after])
        self.added: set[str] = set()  # the columns that were added to some prompt
        self.left_out: set[str] = set()  # the columns that some prompt lacks

    @property
    def adds_options(self) -> bool:
        return bool(self.added.difference(self._starters))

    def missing_from(self, content: str | Chat, record: Record, gold: Any) -> str:
        """Returns the text to add to the row's question."""
        prompt = content if isinstance(content, str) else "\n".join(message["content"] for message in content)
        for name in (*self._before, *self._after):
            if name not in self.left_out and self._is_a_part(name, record) and not _holds(prompt, record[name]):
                self.left_out.add(name)

        missing = [self._starter_code(name, record.get(name), prompt) for name in self._starters]
        missing += [self._listed(name, record.get(name), prompt, gold) for name in self._lists]
        missing.append(self._of_own_columns(record, prompt, gold))
        return "\n\n".join(filter(None, missing))

    def _is_a_part(self, name: str, record: Record) -> bool:
        value = record.get(name)
        if is_empty(value):
            return False
        if name in self._texts and _holds(str(value), record.get(self._question or "")):  # the row, written out
            return False
        return name in self._after or not _NUMBER_OR_FLAG.fullmatch(str(value))

    def _starter_code(self, name: str, code: Any, prompt: str) -> str:
        if not isinstance(code, str) or _holds(prompt, code):
            return ""
        self.added.add(name)
        return code

    def _listed(self, name: str, value: Any, prompt: str, gold: Any) -> str:
        if is_empty(value):
            return ""
        options = listed_options(value)
        is_there = _offers(prompt, options, gold) if isinstance(options, dict) else _holds(prompt, value)
        if is_there:
            return ""
        if options is None:
            self.left_out.add(name)
            return ""
        self.added.add(name)
        return as_lines(options) if isinstance(options, dict) else options

    def _of_own_columns(self, record: Record, prompt: str, gold: Any) -> str:
        options = {label: record[name] for label, name in self._own_columns.items() if not is_empty(record.get(name))}
        if _offers(prompt, options, gold):
            return ""
        self.added.update(self._own_columns.values())
        return as_lines(options)

    def template(self, given: str | None) -> str:
        """Returns a data.template that also shows the columns that are left out."""
        before = [f"{{{name}}}" for name in self._before if name in self.left_out]
        after = [f"{{{name}}}" for name in (*self._after, *self._lists) if name in self.left_out]
        return "\n\n".join([*before, given or "{prompt}", *after])

    def about_those_left_out(self, given: str | None) -> str:
        """Returns a message with the two lines of which the user has to add one."""
        template = json.dumps(self.template(given), ensure_ascii=False)
        names = ", ".join(sorted(self.left_out))
        return (
            f"the prompts leave out {names}, which may be part of the problem. "
            f"To show that to the model, put this under `data:` in the config:\n"
            f"  template: {template}\nTo keep it from the model, set data.ignore_columns=[{names}]."
        )


def _matching(pattern: re.Pattern[str], names: list[str]) -> list[str]:
    return [name for name in names if pattern.fullmatch(normalize_name(name))]


def _offers(prompt: str, options: Options, gold: Any) -> bool:
    """Says whether the prompt has every option, and their letters too if the gold value is one."""
    if not _holds(prompt, list(options.values())):
        return False
    if letter_of(gold) not in options:
        return True
    return all(re.search(rf"(?<!\w){re.escape(label)}\s?[.):\]]", prompt, re.IGNORECASE) for label in options)


def _holds(prompt: str, value: Any) -> bool:
    """Says whether the prompt already holds all of the value's text, as it does in many converted data sets."""
    if isinstance(value, dict):
        return _holds(prompt, value.get("text") or list(value.values()))
    if isinstance(value, list):
        return all(_holds(prompt, item) for item in value if item is not None)
    text = str(value).strip()
    if len(text) < _SHORT:
        return text in prompt and _words(text) in _words(prompt)
    return text in prompt or " ".join(text.split()) in " ".join(prompt.split())


def _words(text: str) -> str:
    return "".join(f" {word} " for word in re.findall(r"\w+", text, re.ASCII))
