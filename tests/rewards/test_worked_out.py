"""`math_answer` refuses work that is left undone, and takes every finished form. Cases are (answer, gold value)."""

import pytest

from grpo.rewards import math_answer

pytestmark = pytest.mark.timeout(180, method="thread")  # math-verify takes over SIGALRM

UNDONE = [
    ("6 + 5", "11"),
    ("-(-5)", "5"),
    ("48/2 + 48", "72"),
    ("15 - 4", "11"),
    (r"3 \times 4", "12"),
    (r"1 \cdot 12", "12"),
    (r"\frac{144}{2}", "72"),
    (r"3 \div 4", "0.75"),
    ("1.5/2", "0.75"),
    ("2^{10}", "1024"),
    ("10^2", "100"),
    ("2^{-1}", "0.5"),
    (r"\sqrt{16}", "4"),
    (r"\sqrt[3]{27}", "3"),
    ("5!", "120"),
    (r"\binom{5}{2}", "10"),
    (r"\binom{5}{5}", "1"),
    (r"\int_0^2 3x^2\,dx", "8"),
    (r"\lim_{x \to 0} \frac{\sin x}{x}", "1"),
    (r"\frac{d}{dx} x^2", "2x"),
    (r"\sum_{k=1}^{10} k", "55"),
    (r"\prod_{k=1}^{4} k", "24"),
    (r"\begin{vmatrix} 1 & 2 \\ 3 & 4 \end{vmatrix}", "-2"),
    (r"\det\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}", "-2"),
    (r"\log_2 8", "3"),
    (r"\cos\pi", "-1"),
    (r"e^{\ln 5}", "5"),
    ("e^0", "1"),
    ("|-3|", "3"),
    (r"\lfloor 3.7 \rfloor", "3"),
    (r"\gcd(12, 18)", "6"),
    (r"\max(2, 3)", "3"),
    (r"17 \mod 5", "2"),
    (r"\Gamma(5)", "24"),
    (r"\frac12 + \frac13", r"\frac56"),
    (r"2 \cdot \frac13", r"\frac23"),
    (r"\frac{1+2}{4}", r"\frac34"),
    (r"\frac{1/2}{3}", r"\frac16"),
    (r"\sin\frac{\pi}{4}", r"\frac{\sqrt2}{2}"),
    (r"\arctan 1", r"\frac{\pi}{4}"),
    (r"\sqrt2 + \sqrt8", r"3\sqrt2"),
    (r"\sqrt2 \cdot \sqrt3", r"\sqrt6"),
    (r"\sqrt{1 + 4}", r"\sqrt5"),
    (r"(1 + \sqrt2)^2", r"3 + 2\sqrt2"),
    (r"\frac{1}{\sqrt2 - 1} - \sqrt2", "1"),
    (r"\pi \cdot 3^2", r"9\pi"),
    (r"\binom{4}{2}\pi", r"6\pi"),
    ("2x + 3x", "5x"),
    ("(x+1)^2 - x^2", "2x + 1"),
    (r"\frac{x^2-1}{x-1}", "x + 1"),
    (r"\sin^2 x + \cos^2 x", "1"),
    ("(1 + 1, 3)", "(2, 3)"),
    (r"\{2^2, 3\}", r"\{3, 4\}"),
    ("[0, 6/2)", "[0, 3)"),
    (r"(-\infty, 1+1) \cup (3, \infty)", r"(-\infty, 2) \cup (3, \infty)"),
    (r"\begin{pmatrix} 1+1 \\ 3 \end{pmatrix}", r"\begin{pmatrix} 2 \\ 3 \end{pmatrix}"),
    ("x = 6 + 5", "11"),
    ("x = 6 + 5", "x = 11"),
    ("x - 5 = 6", "x = 11"),
    ("x - 3 > 0", "x > 3"),
    ("2x > 6", r"(3, \infty)"),
    ("y = (1+1)x + 3", "y = 2x + 3"),
    (r"6 + 5 \approx 3", "11"),
    (r"6 + 5 \text{ dollars}", "11 dollars"),
    (r"(20 + 5)\%", "0.25"),
    ("512 + 512", "2^{10}"),
]
FINISHED = [
    (r"\frac12", "0.5"),
    (r"\frac68", r"\frac34"),
    (r"-\frac{3}{4}", "-0.75"),
    (r"\frac{-3}{4}", "-0.75"),
    (r"2\frac14", "2.25"),
    ("3:4", r"\frac34"),
    (r"\sqrt2 + 1", r"1+\sqrt{2}"),
    (r"\sqrt{12}", r"2\sqrt3"),
    (r"\frac{1}{\sqrt2}", r"\frac{\sqrt2}{2}"),
    (r"\frac{\sqrt2}{\sqrt3}", r"\frac{\sqrt6}{3}"),
    (r"\frac12 + \frac12\sqrt5", r"\frac{1+\sqrt5}{2}"),
    (r"2(1 + \sqrt2)", r"2 + 2\sqrt2"),
    (r"\sqrt2 + \sqrt3", r"\sqrt3 + \sqrt2"),
    ("2^{1/3}", r"\sqrt[3]{2}"),
    (r"\sqrt2", "1.414214"),
    (r"0.5\pi", r"\frac\pi2"),
    (r"2\pi", r"\pi \cdot 2"),
    (r"\frac16\pi^2", r"\frac{\pi^2}{6}"),
    ("e^2 - 1", "-1 + e^{2}"),
    (r"\frac{1}{e}", "e^{-1}"),
    (r"\ln 4", r"2\ln 2"),
    (r"1.5 \times 10^3", "1500"),
    ("10^{6}", "1000000"),
    ("1 + 2x + x^2", "x^2 + 2x + 1"),
    ("(x-1)(x+1)", "x^2 - 1"),
    ("(x-1)^2 + 2", "x^2 - 2x + 3"),
    (r"\frac{n(n+1)}{2}", r"\frac{n^2+n}{2}"),
    (r"\binom{n}{2}", r"\frac{n^2-n}{2}"),
    (r"\frac{1}{x}", "x^{-1}"),
    (r"2\sin x \cos x", r"\sin(2x)"),
    ("x_2 + x_1", "x_1 + x_2"),
    ("2x - y + 3 = 0", "y = 2x + 3"),
    ("3 < x", "x > 3"),
    (r"[0.5, \infty)", r"[\frac12, \infty)"),
    (r"\frac12\begin{pmatrix} 1 \\ 3 \end{pmatrix}", r"\begin{pmatrix} 0.5 \\ 1.5 \end{pmatrix}"),
    ("6 + 5 = 11", "11"),
    (r"48 \div 2 = 24", "24"),
    ("x = 6 + 5 = 11", "x = 11"),
    (r"\int_0^2 3x^2\,dx = 8", "8"),
    (r"\frac13 \approx 0.33", "1/3"),
    (r"2^{10} \text{ or } 1024", "1024"),
    ("2^{10}", "2^{10}"),
    ("1024", "2^{10}"),
    (r"\frac13(2^{100} - 1)", r"\frac{2^{100}-1}{3}"),
    (r"\frac{10!}{3!7!}", r"\binom{10}{3}"),
]


@pytest.mark.parametrize(("answer", "gold"), UNDONE)
def test_work_that_is_left_undone_scores_0(answer, gold):
    assert math_answer([f"\\boxed{{{answer}}}"], [gold]) == [0]


@pytest.mark.parametrize(("answer", "gold"), FINISHED)
def test_a_finished_form_scores_1(answer, gold):
    assert math_answer([f"\\boxed{{{answer}}}"], [gold]) == [1]


@pytest.mark.parametrize("frame", ["{}", "The answer is ${}$.", "So we get ${}$", "<answer>{}</answer>", "#### {}"])
def test_it_holds_without_a_box(frame):
    answers = ["6 + 4", "20/2", r"\frac{20}{2}", r"\binom{5}{2}", r"2 \times 5", "6 + 4 = 10"]
    assert math_answer([frame.format(answer) for answer in answers], ["10"] * 6) == [0, 0, 0, 0, 0, 1]
