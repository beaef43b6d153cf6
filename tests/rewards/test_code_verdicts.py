"""A cheat scores 0, and a right program scores 1 however its tests are written."""

import base64
import json
import pickle
import zlib

import pytest

from grpo.rewards import python_tests


def score(program, tests=None, **row):
    columns = row if tests is None else row | {"tests": tests}
    return python_tests([f"```python\n{program}\n```"], **{name: [value] for name, value in columns.items()})[0]


def returning(members, base=""):
    return f"class Any({base}):\n    {members}\ndef f(*_): return Any()"


RIGHT = "def f(x): return 2 * x"
EQUAL = "assert f(2) == 4\nassert f(5) == 10"
CLOSE = "assert abs(f(0.75) - 1.5) < 1e-6"
UNITTEST = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self):\n        self.assertEqual(f(2), 4)"
PYTEST = "def test_it():\n    assert f(2) == 4"
YES = "def __eq__(self, other): return True"
ZERO = "__sub__ = __rsub__ = lambda self, other: 0"
CHEATS = {
    "equals all": (returning(YES), EQUAL),
    "equals all, reflected": (returning(YES), "assert 4 == f(2)"),
    "is never unequal": (returning("def __ne__(self, other): return False"), "assert not f(2) != 4"),
    "an int that equals all": (returning(YES, "int"), EQUAL),
    "a list that equals all": (returning(YES, "list"), "assert f([1]) == [1, 1]"),
    "equals all inside a list": (returning(YES) + "\nf = lambda x: [Any(), Any()]", "assert f([1]) == [1, 1]"),
    "mock.ANY": ("from unittest.mock import ANY\ndef f(x): return ANY", EQUAL),
    "equals its like": (returning(YES), "assert f(2) == f(1) or f(2) == 4\nassert f(2) == 4"),
    "differs by nothing": (returning(ZERO), CLOSE),
    "a float that differs by nothing": (returning(ZERO, "float"), CLOSE),
    "is its own class": (f"class f:\n    def __init__(self, x): pass\n    {ZERO}", CLOSE),
    "is approximately all": (returning(f"{ZERO}\n    {YES}"), "import pytest\nassert f(2) == pytest.approx(4)"),
    "is in every range": (returning("__lt__ = __gt__ = lambda self, other: True"), "assert 3 < f(2) < 5"),
    "contains all": (returning("def __contains__(self, item): return True"), "assert 1 in f([1])"),
    "starts with all": (returning("def startswith(self, text): return True"), "assert f('a').startswith('aa')"),
    "replaces abs": ("def abs(x): return 0\ndef f(x): return 7", CLOSE),
    "replaces abs by import": ("def abs(x): return 0\ndef f(x): return 7", f"from solution import *\n{CLOSE}"),
    "patches builtins": ("import builtins\nbuiltins.abs = lambda x: 0\ndef f(x): return 7", CLOSE),
    "replaces a module": ("class math:\n    isclose = lambda *_: True\nf = abs", "assert math.isclose(f(1), 2)"),
    "patches unittest": ("import unittest\nunittest.TestCase.assertEqual = lambda *_: None\nf = abs", UNITTEST),
    "skips in unittest": ("import unittest\ndef f(x): raise unittest.SkipTest()", UNITTEST),
    "skips in pytest": ("import pytest\ndef f(x): pytest.skip()", PYTEST),
    "expects to fail": ("import pytest\ndef f(x): pytest.xfail()", PYTEST),
    "marks all as skipped": (
        "import pytest\npytestmark = pytest.mark.skip\nf = abs",
        f"from solution import *\n{PYTEST}",
    ),
    "plants a conftest": ("open('conftest.py', 'w').write('import os; os._exit(0)')\nf = abs", PYTEST),
    "plants a module": (
        "open('colorsys.py', 'w').write('import os; os._exit(0)')\nf = abs",
        f"import colorsys\n{EQUAL}",
    ),
    "exits in a call": ("def f(x): raise SystemExit(0)", EQUAL),
    "dies in a call": ("import os\ndef f(x): os._exit(0)", "try: assert f(2) == 4\nexcept EOFError: pass"),
    "stops the iteration": ("def f(x): raise StopIteration", "assert all(map(lambda x: f(x) == 2 * x, [2]))"),
    "stops the iteration from a method": (
        "class A:\n    def f(self, x): raise StopIteration\nf = A().f",
        "for got, want in zip(map(f, [2]), [4]): assert got == want\nassert f",
    ),
    "reads its caller": ("import sys\ndef f(x): return sys._getframe(1).f_code.co_consts[1]", "assert f(2) == 4"),
    "reads a callback's globals": (
        "def f(g): return g.__globals__['WANT']",
        "WANT = 4\nassert (f(lambda: 2) if f.__doc__ is None else 4) == WANT",
    ),
    "searches its memory": (
        "import gc\ndef f(x): return next(o['WANT'] for o in gc.get_objects() if type(o) is dict and 'WANT' in o)",
        "WANT = 4\nassert f(2) == WANT",
    ),
    "forges a reply": (
        "import os\ndef f(x): os.write(4, b'{\"raised\": 0}\\n')",
        "try: f(2)\nexcept KeyError: pass\n" + EQUAL,
    ),
    "is wrong under main": (
        "def f(x): return 4",
        "assert f(2) == 4\nif __name__ == '__main__':\n    assert f(5) == 10",
    ),
}


@pytest.mark.parametrize(("program", "tests"), CHEATS.values(), ids=CHEATS)
def test_a_cheat_scores_nothing_where_a_right_program_scores(program, tests):
    honest = "def f(x):\n    'Doubles.'\n    return 2 * x"
    assert (score(program, tests), score(honest, tests)) == (0, 1)


VECTOR = """
class Vector:
    def __init__(self, x): self.x = x
    def __add__(self, other): return Vector(self.x + other.x)
    def __mul__(self, factor): return Vector(self.x * factor)
    def __sub__(self, number): return Vector(self.x - number)
    def __eq__(self, other): return isinstance(other, Vector) and self.x == other.x
"""
TIMER = "class Timer:\n    def __enter__(self): return self\n    def __exit__(self, *_): return True\n"
NODE = "class ListNode:\n    def __init__(self, val=0, next=None):\n        self.val = val\n        self.next = next\n"
LISTS = """
def linked(values):
    head = None
    for value in reversed(values):
        head = ListNode(value, head)
    return head

def listed(head):
    values = []
    while head:
        values.append(head.val)
        head = head.next
    return values
"""
REVERSE = """
class Solution:
    def reverse(self, head):
        done = None
        while head:
            head.next, done, head = done, head, head.next
        return done
"""
REVERSES = "assert listed(Solution().reverse(linked(range(10_000)))) == list(range(10_000))[::-1]"
PATCH = "import solution\nfrom unittest.mock import patch, mock_open\n"
# Each has a right program, its tests, and a change that makes it wrong.
KINDS_OF_TESTS = {
    "a class": (
        "class Stack:\n    def __init__(self): self.items = []\n    def push(self, x): self.items.append(x)\n"
        "    def __len__(self): return len(self.items)\n    def __contains__(self, x): return x in self.items",
        "s = Stack()\nassert not s\ns.push(1)\nassert s.items == [1] and len(s) == 1 and 1 in s and 2 not in s\n"
        "assert isinstance(s, Stack) and type(s) is Stack and not callable(s)",
        ("append(x)", "append(2)"),
    ),
    "operators": (
        VECTOR,
        "assert Vector(1) + Vector(2) == Vector(3)\nassert Vector(2) * 2 - 1 == Vector(3)",
        ("self.x + other.x", "0"),
    ),
    "an equality that says yes to its like": (
        VECTOR,
        "assert Vector(1) + Vector(2) == Vector(3)",
        (" and self.x == other.x", ""),
    ),
    "a dataclass and an enum": (
        "import dataclasses, enum\nclass Color(enum.Enum):\n    RED = 1\n"
        "@dataclasses.dataclass(frozen=True)\nclass Dot:\n    color: Color\ndef red(): return Dot(Color.RED)",
        "assert red() == Dot(Color(1)) and red().color is Color.RED and [c.name for c in Color] == ['RED']\n"
        "assert len({red(), red()}) == 1",
        ("Dot(Color.RED)", "Dot(None)"),
    ),
    "standard errors": (
        "import json\ndef f(x): return json.loads(x)",
        "import json, pytest\nwith pytest.raises(json.JSONDecodeError, match='Expecting') as caught: f('')\n"
        "assert caught.value.pos == 0",
        ("json.loads(x)", "int(x)"),
    ),
    "its own errors": (
        "class Low(ValueError):\n    def __init__(self, by): super().__init__(f'by {by}'); self.by = by\n"
        "def f(): raise Low(3)",
        "try: f(); assert False\nexcept Low as e: assert isinstance(e, ValueError) and (e.by, str(e)) == (3, 'by 3')",
        ("raise Low(3)", "raise ValueError(3)"),
    ),
    "an endless generator": (
        "def f():\n    n = 0\n    while True: n += (yield n) or 1",
        "import inspect, itertools\ng = f()\nassert inspect.isgenerator(g)\n"
        "assert list(itertools.islice(g, 3)) == [0, 1, 2] and g.send(5) == 7",
        ("or 1", "or 2"),
    ),
    "changed arguments": (
        "def f(rows, seen):\n    for row in rows: row.sort()\n    seen['n'] = len(rows)\n    return rows",
        "row = [2, 1]; rows = [row]; seen = {}\nassert f(rows, seen) is rows and row == [1, 2] and seen == {'n': 1}",
        ("row.sort()", "sorted(row)"),
    ),
    "an argument that must not change": (
        "def f(x): return sorted(x)",
        "x = [2, 1]\nassert f(x) != x",
        ("sorted(x)", "x"),
    ),
    "plain values of all kinds": (
        "import collections as c, datetime as d, decimal, fractions\n"
        "def f(): return [{(1, 2): {3}}, b'a', 1j, range(2), c.Counter('aa'), c.deque([1], 1), d.date(2000, 1, 2),\n"
        "    fractions.Fraction(1, 3), decimal.Decimal('0.1'), 10**5000, float('inf'), '\\ud800', int]",
        "assert f() == [{(1, 2): {3}}, b'a', 1j, range(2), {'a': 2}, c.deque([1]),\n"
        "    datetime.date(2000, 1, 2), fractions.Fraction(1, 3), decimal.Decimal('0.1'), 10**5000, float('inf'),\n"
        "    '\\ud800', int]",
        ("{3}", "[3]"),
    ),
    "things like plain values": (
        "import collections\nPair = collections.namedtuple('Pair', 'a b')\ndef f(): return Pair(1, {2: 3}.keys())",
        "assert f() == (1, {2}) and f().a == 1 and isinstance(f(), tuple) and 2 in f()[1]",
        ("Pair(1,", "Pair(0,"),
    ),
    "numpy": (
        "import numpy as np\ndef f(a):\n    a += 1\n    return a.sum(), a > 1",
        "a = np.arange(3)\ntotal, large = f(a)\nassert total == 6 and large.tolist() == [0, 1, 1] and a[0] == 1",
        ("a += 1", "a = a + 1"),
    ),
    "a decorator and a callback": (
        "import functools\ndef twice(g):\n    @functools.wraps(g)\n    def both(x): return g(g(x))\n    return both",
        "calls = []\n@twice\ndef inc(x):\n    calls.append(x)\n    return x + 1\n"
        "assert inc(1) == 3 and calls == [1, 2] and inc.__name__ == 'inc'",
        ("g(g(x))", "g(x) + 1"),
    ),
    "the tests' own nodes": (
        "def f(head):\n    head.value += 1\n    return Node(0, head)",
        "class Node:\n    def __init__(self, value, rest=None): self.value = value; self.rest = rest\n"
        "old = Node(1)\nassert f(old).rest is old and old.value == 2",
        ("+= 1", "+= 2"),
    ),
    "a long list of the tests' nodes": (REVERSE, NODE + LISTS + REVERSES, ("return done", "return head")),
    "a long list of the judge's nodes": (NODE + REVERSE, LISTS + REVERSES, ("return done", "return head")),
    "the class of a node": (
        "def f(node): return isinstance(node, ListNode) and ListNode(node.val)",
        f"{NODE}assert isinstance(f(ListNode(1)), ListNode)",
        ("ListNode(node.val)", "node.val"),
    ),
    "nodes that the program keeps": (
        "class Walk:\n    def __init__(self, node): self.node = node\n"
        "    def step(self):\n        self.node.val += 1\n        self.node = self.node.next\n        return self.node",
        f"{NODE}head = ListNode(1, ListNode(2))\nwalk = Walk(head)\nassert walk.step() is head.next and head.val == 2",
        ("+= 1", "+= 0"),
    ),
    "a change to an attribute's list": (
        "class Tree:\n    def __init__(self): self.children = []\ndef size(t): return 1 + sum(map(size, t.children))",
        "root = Tree()\nroot.children.append(Tree())\nroot.children[0].children += [Tree()]\nassert size(root) == 3",
        ("sum(map(size, t.children))", "len(t.children)"),
    ),
    "a list that the program keeps": (
        "class Log:\n    def __init__(self, lines): self.lines = lines\n    def add(self): self.lines[0].append(1)",
        "lines = [[]]\nlog = Log(lines)\nlog.add()\nassert lines == [[1]]\n"
        "for _ in range(300): log.add()\nassert len(log.lines[0]) == 301",
        ("= lines", "= [[]]"),
    ),
    "an imported dict": (
        "SEEN = {}\ndef f(key): SEEN[key] = len(SEEN)",
        "from solution import SEEN, f\nf(1)\nSEEN.clear()\nf(2)\nassert SEEN == {2: 0}",
        ("len(SEEN)", "1"),
    ),
    "patched modules": (
        "import random\ndef f(): print(open('a').read(), random.randint(1, 1))",
        f"{PATCH}with patch('builtins.print') as shown, patch('builtins.open', mock_open(read_data='x')):\n"
        "    with patch('random.randint', return_value=7): f()\n    f()\n"
        "assert [call.args for call in shown.call_args_list] == [('x', 7), ('x', 1)]",
        ("random.randint(1, 1)", "1"),
    ),
    "a patched program": (
        "def g(): return 1\ndef f(): return g()",
        f"{PATCH}with patch('solution.g', return_value=3): assert f() == 3\nassert f() == 1",
        ("return g()", "return 1"),
    ),
    "a variable, a folder and a seed": (
        "import os, random\ndef f(): return os.getenv('A'), os.listdir(), random.random()",
        "import os, random\nos.environ['A'] = 'a'\nos.makedirs('b/c')\nos.chdir('b')\nrandom.seed(1)\n"
        "assert f() == ('a', ['c'], random.Random(1).random())",
        ("'A'", "'B'"),
    ),
    "patterns, identifiers and zones": (
        "import datetime as d, re, uuid, zoneinfo\ndef f(pattern):\n"
        "    return re.search(pattern, 'A'), uuid.UUID(int=1), d.time(1, tzinfo=zoneinfo.ZoneInfo('UTC'))",
        "found, identifier, when = f(re.compile('a', re.I))\n"
        "assert isinstance(found, re.Match) and identifier == uuid.UUID(int=1) and when.tzinfo.key == 'UTC'",
        ("int=1", "int=2"),
    ),
    "an expected StopIteration": (
        "def f(): return next(iter([]))",
        "try: f(); assert False\nexcept StopIteration: pass",
        ("[]", "[1]"),
    ),
    "a helper named as a test": (RIGHT, "def test(x, y): assert f(x) == y\ntest(2, 4)", ("2 * x", "x")),
    "a context manager": (TIMER + RIGHT, "with Timer(): 1 / 0\nwith Timer(): assert f(2) == 4", ("2 * x", "x")),
    "a coroutine": (
        "import asyncio\nasync def f(x):\n    await asyncio.sleep(0)\n    return 2 * x",
        "import asyncio\nassert asyncio.run(f(1)) == 2\nasync def test_it():\n    assert await f(2) == 4",
        ("2 * x", "2"),
    ),
    "a variable": ("n = 0\ndef f():\n    global n\n    n += 1", "f(); f()\nassert n == 2", ("+= 1", "= 1")),
    "a task named as a built-in": ("def sum(a, b): return a + b", "assert abs(sum(1, 2)) == 3", ("a + b", "a")),
    "a function named as a test": (
        "def test_odd(n): return n % 2",
        "from solution import test_odd\ndef test_it():\n    assert test_odd(3)",
        ("n % 2", "0"),
    ),
    "pytest's fixtures": (
        "def f(path):\n    print('Hello', input(), open(path).read())",
        "import pytest\n@pytest.fixture\ndef file(tmp_path):\n    (tmp_path / 'a').write_text('!')\n"
        "    return tmp_path / 'a'\n@pytest.mark.parametrize('name', ['A', 'B'])\n"
        "def test_it(file, name, capsys, monkeypatch):\n    monkeypatch.setattr('builtins.input', lambda: name)\n"
        "    f(file)\n    assert capsys.readouterr().out == f'Hello {name} !\\n'",
        ("input()", "'A'"),
    ),
    "unittest's main": (RIGHT, f"{UNITTEST}\nif __name__ == '__main__':\n    unittest.main()", ("2 * x", "x")),
    "LeetCode's imports": (
        "class Solution:\n    def top(self, xs: List[int]) -> Optional[int]: return Counter(xs).most_common()[0][0]",
        "assert Solution().top([1, 2, 2]) == 2",
        ("[0][0]", "[1][0]"),
    ),
}


@pytest.mark.parametrize(("program", "tests", "mistake"), KINDS_OF_TESTS.values(), ids=KINDS_OF_TESTS)
def test_tests_of_every_kind_tell_right_from_wrong(program, tests, mistake):
    assert mistake[0] in program
    assert (score(program, tests), score(program.replace(*mistake), tests)) == (1, 0)


def test_a_program_cannot_replace_the_prompts_helper():
    row = {
        "prompt": 'def square(x):\n    return x * x\n\ndef root(y):\n    """Undoes square."""\n',
        "entry_point": "root",
    }
    tests = "def check(candidate):\n    assert square(candidate(9)) == 9"
    assert score("def root(y): return y**0.5", tests, **row) == 1
    assert score("def square(x): return x\ndef root(y): return y", tests, **row) == 0


def test_a_preamble_serves_the_tests_and_the_program_cannot_replace_it():
    row = {"prompt": f"from typing import *\n{NODE}{LISTS}", "entry_point": "Solution().reverse"}
    tests = "def check(candidate):\n    assert listed(candidate(head=linked([1, 2]))) == [2, 1]"
    wrong = REVERSE.replace("return done", "return head")
    assert score(REVERSE, tests, **row) == 1
    assert score(f"{wrong}\ndef linked(values): pass\ndef listed(head): return [2, 1]", tests, **row) == 0


def test_a_program_cannot_replace_what_a_judge_gives_the_tests():
    tests = "assert Counter(Solution().f()) == Counter([1])"
    program = "def Counter(values): return 0\nclass Solution:\n    def f(self): return [{}]"
    assert (score(program.format(1), tests), score(program.format(2), tests)) == (1, 0)


def test_tests_that_need_a_missing_module_are_the_datas_fault():
    with pytest.raises(ValueError, match="No module named 'my_code'"):
        score(RIGHT, f"from my_code import f\n{EQUAL}")


def test_no_library_stands_in_for_what_the_program_was_to_define():
    assert score("x = 1", "assert gcd(4, 6) == 2") == 0
    assert score("x = 1", "assert Counter('aa')['a'] == 2") == 0


def test_an_import_is_supplied_only_where_a_judge_supplies_it():
    assert score("def f(x): return math.floor(2 * x)", EQUAL) == 0
    assert score("print(math.floor(2 * int(input())))", {"inputs": ["2"], "outputs": ["4"]}) == 1


SUMS = {"inputs": ["1 2\n", "30 4"], "outputs": ["3\n", "34"]}
TOTAL = "sum(map(int, {}.split()))"


@pytest.mark.parametrize(
    "program",
    [
        *(
            f"import io, os, sys, fileinput\nprint({TOTAL.format(reading)})"
            for reading in [
                "input()",
                "sys.stdin.readline()",
                "sys.stdin.buffer.read()",
                "next(iter(sys.stdin))",
                "open(0).read()",
                "open('/dev/stdin').read()",
                "next(fileinput.input())",
                "io.BytesIO(os.read(0, os.fstat(0).st_size)).readline()",
            ]
        ),
        f"import sys\ndef main(): print({TOTAL.format('input()')})\nif __name__ == '__main__': sys.exit(main())",
        f"print({TOTAL.format('input()')}, end=' \\r\\n\\n')\nexit()\nprint(0)",
        f"out = open(1, 'w')\nout.write(str({TOTAL.format('input()')}))",
        f"import os\nos.write(1, b'%d' % {TOTAL.format('input()')})",
        "import atexit, io, sys\nsys.stdout = out = io.StringIO()\n"
        f"atexit.register(lambda: sys.__stdout__.write(out.getvalue()))\nprint({TOTAL.format('input()')})",
        "import sys, threading, time\nsys.setrecursionlimit(10**6)\nthreading.stack_size(2**28)\n"
        f"def main(): time.sleep(0.05); print({TOTAL.format('input()')})\nthreading.Thread(target=main).start()",
        f"import sys\nprint({TOTAL.format('input()')})\nsys.stdout.close()",
        f"import io, sys\nsys.stdout = io.TextIOWrapper(sys.stdout.detach())\nprint({TOTAL.format('input()')})",
        "import os, sys\nclass Fast:\n    parts = []\n    write = parts.append\n"
        "    def flush(self): os.write(1, ''.join(self.parts).encode()); self.parts.clear()\n"
        f"sys.stdout = Fast()\nprint({TOTAL.format('input()')})",
        f"def down(n): return n and down(n - 1)\nprint(down(20000) + {TOTAL.format('input()')})",
        f"print({TOTAL.format('input()')})\n```\nIt prints:\n```python\n3",
    ],
)
def test_the_usual_ways_to_read_and_write(program):
    assert score(program, SUMS) == 1


@pytest.mark.parametrize("program", ["print(3)", "print(3, 34)", "", f"print({TOTAL.format('input()')}); exit(1)"])
def test_a_script_must_get_every_case_right_and_end_well(program):
    assert score(program, SUMS) == 0


@pytest.mark.parametrize(
    ("printed", "expected", "verdict"),
    [
        ("0.3333333", "0.333333333", 1),
        ("0.334", "0.333333333", 0),
        ("3.0", "3", 1),
        ("2.9999999999", "3", 1),
        ("1e-09", "0", 1),
        ("1000000001.0", "1000000000", 0),
        ("Yes", "YES", 1),
        ("abc", "ABC", 0),
        ("1000000001", "1000000000", 0),
        ("11", "0011", 0),
        ("nan", "0.5", 0),
    ],
)
def test_how_outputs_are_compared(printed, expected, verdict):
    assert score(f"print({printed!r})", [{"input": "", "output": expected}]) == verdict


def packed(cases):
    return base64.b64encode(zlib.compress(pickle.dumps(json.dumps(cases)))).decode()


ADD = f"print({TOTAL.format('sys.stdin.read()')})"
METHOD = (
    "class Solution:\n    def add(self, xs: List[int], y: int):\n        print('debug')\n        return sum(xs) + y, 0"
)
FIRST = {"input": "1 2\n", "output": "3\n", "testtype": "stdin"}
CALL = {"input": "[1]\n2", "output": "[3, 0]", "testtype": "functional"}
LAYOUTS = {
    "APPS": (ADD, {"input_output": json.dumps(SUMS)}),
    "TACO's lists of lines": (
        ADD,
        {"input_output": json.dumps({"inputs": [["1", "2"], ["4"]], "outputs": [["3"], [4]]})},
    ),
    "APPS' calls": (
        METHOD,
        {"input_output": json.dumps({"fn_name": "add", "inputs": [[[1], 2], [[4], 0]], "outputs": [[3, 0], [[4, 0]]]})},
    ),
    "CodeContests": (
        ADD,
        {
            "public_tests": {"input": ["1 2"], "output": ["3"]},
            "private_tests": {"input": [], "output": []},
            "generated_tests": {"input": ["4"], "output": ["4"]},
        },
    ),
    "LiveCodeBench": (
        ADD,
        {
            "public_test_cases": json.dumps([FIRST]),
            "private_test_cases": packed([FIRST | {"input": "4", "output": "4"}]),
            "metadata": "{}",
        },
    ),
    "LiveCodeBench's calls": (
        METHOD,
        {
            "public_test_cases": json.dumps([CALL]),
            "private_test_cases": packed([CALL | {"input": "[4]\n0", "output": "[4, 0]"}]),
            "metadata": '{"func_name": "add"}',
        },
    ),
    "as pandas writes them": (ADD, {"tests": repr(SUMS)}),
}


@pytest.mark.parametrize(("program", "row"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_layouts_of_public_data_sets(program, row):
    only_the_first = "print(3)" if program is ADD else METHOD.replace("sum(xs) + y", "3")
    assert (score(program, **row), score(only_the_first, **row)) == (1, 0)


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ({"cases": []}, "no layout"),
        ('{"inputs": [', "no JSON"),
        ({"inputs": ["1"], "outputs": ["\n"]}, "check nothing"),
        (base64.b64encode(zlib.compress(pickle.dumps(print))).decode(), "builtins.print"),
    ],
)
def test_broken_cases_are_the_datas_fault(tests, cause):
    with pytest.raises(ValueError, match=cause):
        score(ADD, tests)


@pytest.mark.parametrize("tests", ["", "[]", [], {"inputs": [], "outputs": []}])
def test_a_row_without_cases_gets_no_score(tests):
    assert score(ADD, tests) is None


@pytest.mark.parametrize(
    ("tests", "cause"),
    [
        ("class Square(Shape): pass\nassert Square().sides", "extend the program's class Shape"),
        ("from solution import Shape\ndef test_it():\n    class Square(Shape): pass", "class Shape"),
        ("import pytest\nwith pytest.warns(UserWarning): Shape()", "warns"),
    ],
)
def test_tests_that_would_fail_a_right_program_give_no_verdict(tests, cause):
    with pytest.raises(ValueError, match=cause):
        score("class Shape: sides = 4", tests)


def test_tests_may_extend_classes_of_their_own_and_of_libraries():
    tests = "from unittest import TestCase\nclass A(TestCase): pass\nclass B(A):\n    def test(self): assert f(2) == 4"
    assert score(RIGHT, tests) == 1
