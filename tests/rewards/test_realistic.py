"""Replies in the styles of Qwen3, DeepSeek-R1 and Llama. They were written for this file by a model, not sampled."""

import pytest

from grpo.rewards import last_number, math_answer

pytestmark = pytest.mark.timeout(180, method="thread")  # math-verify takes over SIGALRM

QWEN = "<think>\nOkay, let's see. Maybe it's \\boxed{99}? Wait, no.\n</think>\n\n"
R1 = "Alright, so I need to work this out.\n\n**Final Answer**\n\\boxed{99}\n</think>"
RIGHT = [
    (QWEN + "### ✅ Final Answer:\n\n$$\n\\boxed{72}\n$$", "72"),
    (QWEN + "$$\n\\boxed{x = -3} \\quad \\text{or} \\quad \\boxed{x = \\dfrac{1}{2}}\n$$", "-3, 1/2"),
    (QWEN + "The solutions are:\n\n- $x = \\boxed{-1}$\n- $x = \\boxed{4}$", "4, -1"),
    (QWEN + "$$\n48 + 24 = \\boxed{72}\n$$\n\n---\n\n**Answer:** She sold $\\boxed{72}$ clips.", "72"),
    (QWEN + "#### Step 1: May\n$$\\boxed{24}$$\n\n#### Step 2: Total\n$$\\boxed{72}$$", "72"),
    (QWEN + "$$\nr = \\boxed{3}\n$$\n\n### Final Answer\n\n$$\n\\boxed{9\\pi}\n$$", "9\\pi"),
    (QWEN + "$$\n\\boxed{\\text{C. } 3.0 \\times 10^8 \\, \\text{m/s}}\n$$", "C"),
    (QWEN + "The correct answer is:\n\n**B. Mitochondria**\n\nA cell needs them. Option D is a distractor.", "B"),
    (QWEN + "**Answer: (D)** Both A and B are true.", "D"),
    (QWEN + '{"answer": "C"}', "C"),
    (QWEN + "$$\\boxed{3.2 \\times 10^{-19}\\ \\text{J}}$$", "3.2e-19"),
    (QWEN + "$$\\boxed{\\$1{,}250.50}$$", "1250.5"),
    (QWEN + "$$\\boxed{-\\$10}$$", "-10"),
    (QWEN + "$$\\boxed{25^\\circ\\text{C}}$$", "25"),
    (QWEN + "$$\\boxed{9.8\\ \\mathrm{m/s^2}}$$", "9.8 m/s^2"),
    (QWEN + "$$\\boxed{\\text{Yes}}$$", "yes"),
    (QWEN + "$$\\boxed{v \\approx 4.5 \\text{ m/s}}$$", "4.5"),
    (QWEN + "$$\\boxed{\\text{Area} = 24 \\text{ cm}^2}$$", "24"),
    (QWEN + "$$\\boxed{x \\leq -1 \\text{ or } x \\geq 3}$$", "x \\ge 3 \\text{ or } x \\le -1"),
    (QWEN + "Betty needs **$5** more.", "5"),
    (QWEN + "**Answer:** Weng earned **\\$10** for 50 minutes.\n\n$$\\boxed{10}$$", "$10"),
    (QWEN + "$$\\boxed{\\text{The total is } 14}$$", "14"),
    (
        R1 + "Thus, the point is \\(\\boxed{\\left( 3, \\dfrac{\\pi}{2} \\right)}\\).",
        "\\left( 3, \\frac{\\pi}{2} \\right)",
    ),
    (R1 + "The values are \\(\\boxed{3}\\), \\(\\boxed{5}\\), and \\(\\boxed{7}\\).", "3, 5, 7"),
    (R1 + "\\[\n\\boxed{12\\dfrac{3}{5}}\n\\]", "12\\frac{3}{5}"),
    (R1 + "\\[\n\\boxed{\\dfrac{3}{8}} \\quad \\text{or} \\quad \\boxed{37.5\\%}\n\\]", "3/8"),
    (R1 + "\\[ \\boxed{\\dfrac{2}{3}} \\text{ or approximately } 0.667 \\]", "2/3"),
    (R1 + "\\[ \\boxed{4210_5} \\]", "4210_{5}"),
    (R1 + "\\[ \\boxed{4:30 \\text{ p.m.}} \\]", "\\text{4:30 p.m.}"),
    (R1 + "\\[ \\boxed{x \\in [-2, 7]} \\]", "x \\in [-2,7]"),
    (R1 + "\\[ \\boxed{[-2, 7]} \\]", "x \\in [-2,7]"),
    (R1 + "\\[ \\boxed{073} \\]", "73"),
    (R1 + "\\[ \\boxed{f(x) = 2x + 1} \\]", "2x+1"),
    (R1 + "\\[ \\boxed{\\{-2, 1 + \\sqrt{5}, 1 - \\sqrt{5}\\}} \\]", "\\{1\\pm\\sqrt{5},-2\\}"),
    (R1 + "\\[ \\boxed{\\textbf{(A)}\\ \\frac{1}{2}} \\]", "A"),
    (R1 + "Statement I is false.\n\nANSWER: $C$", "C"),
    (R1 + "<answer> The farmer has 18 sheep left. </answer>", "18"),
    (R1 + "<answer>\n\\boxed{\\frac{7}{2}}\n</answer>", "3.5"),
    (R1 + "<answer>$1,200</answer>", "1200"),
    (R1 + "<answer>Total: 45</answer>", "45"),
    (R1 + "<answer>(B) and (D)</answer>", "B, D"),
    ("## Step 1: Add\n3 + 4 = 7\n\nThe final answer is: $\\boxed{7}$", "7"),
    ("Therefore, the final answer is: $\\boxed{\\frac{14}{3}}$. I hope it is correct.", "\\frac{14}{3}"),
    ("Final Answer: The final answer is $2\\sqrt{5}$. I hope it is correct.", "\\sqrt{20}"),
    ("A) is too small, and C) ignores friction.\n\nThe best answer is B.", "B"),
    ("A. Incorrect.\nB. Incorrect.\nC. Correct, as water expands.\nD. Incorrect.\n\nSo the answer is C.", "C"),
    ("I think it's D) Paris.", "D"),
    ("The correct answer is B) vitamin C.", "B"),
    ("That corresponds to choice (e).", "E"),
    ("So, James writes 624 pages a year.", "624"),
    ("He pays 3 x $1.50 = $4.50 in total.", "4.5"),
    ("The answer is 90 minutes, or 1.5 hours.", "90"),
    ("The recipe calls for 3 1/2 cups of flour.", "3.5"),
    ("The mass is approximately 9.11 x 10^-31 kg.", "9.11e-31"),
    ("The discount is 20%.\n#### 20", "20%"),
    ("The total comes to $70,000.", "70000"),
    ("Therefore x = 2 or x = -3.", "-3, 2"),
    ("The answer is **42**.", "42"),
    ("The slope is \\( -\\frac{3}{4} \\).", "-0.75"),
    ("It falls on a **Tuesday**.", "Tuesday"),
    ("The answer is \\boxed{6}.\n\nLet me double-check: 2*3+1 = 7.\n\nSo the answer is \\boxed{7}.", "7"),
    ("The answer is (C) I and II only.", "C"),
    ("The correct answer is **C) E. coli**", "C"),
    ("\\boxed{\\sqrt 2 \\cdot 10^2}", "100\\sqrt2"),
    ("\\boxed{2i}", "2\\mathrm{i}"),
    ("\\boxed{3 + 2i}", "3+2 i"),
    ("\\boxed{1 - 0.5i}", "1-\\frac{i}{2}"),
    ("\\boxed{\\emptyset}", "\\varnothing"),
]
WRONG = [
    (QWEN + "$$\\boxed{12} \\quad \\text{(or } \\boxed{13} \\text{ if we round up)}$$", "13"),
    (QWEN + "If order matters, the answer is $\\boxed{20}$. If it doesn't, the answer is $\\boxed{10}$.", "10"),
    (QWEN + "If we count the ends we get $\\boxed{20}$; if we leave them out we get $\\boxed{18}$.", "18"),
    (QWEN + "I could not finish.", "99"),
    (QWEN + "The result is $\\boxed{12", "12"),
    (R1 + "Both (B) and (C) seem plausible.", "C"),
    (R1 + "\\boxed{A}\n\nHowever, \\boxed{B} is also possible.", "B"),
    (R1 + "\\boxed{3}\n\nHowever, \\boxed{4} is also possible.", "4"),
    (R1 + "\\boxed{x > 5}", "5"),
    (R1 + "\\boxed{3; 4}", "4"),
    ("The answer is probably 3 or 4, given the 5 boxes.", "3"),
    ("It could be 1/2 or 2/3.", "2/3"),
    ("The answer is $3$ or $4$.", "4"),
    ("The answer is 3 and/or 4.", "4"),
    ("Let A be the area and B the base.", "B"),
    ("\\boxed{e - 1}", "e"),
    ("\\boxed{a/2}", "a"),
    ("The answer is (A) (B)", "A"),
    ("It is 3, but it could be 4.", "4"),
]


@pytest.mark.parametrize(("text", "gold"), RIGHT, ids=lambda value: value[-40:])
def test_a_right_reply_scores_1(text, gold):
    assert math_answer([text], [gold]) == [1]


@pytest.mark.parametrize(("text", "gold"), WRONG, ids=lambda value: value[-40:])
def test_a_wrong_or_hedged_reply_scores_0(text, gold):
    assert math_answer([text], [gold]) == [0]


def test_an_or_in_the_working_is_no_hedge():
    assert last_number(["He scores 30 or more points, so $\\boxed{2}$", "It is 3/4 or 75%"], ["2", "75"]) == [1, 1]


@pytest.mark.parametrize("reward", [math_answer, last_number])
@pytest.mark.parametrize(
    "text",
    [
        "It costs $5, so it could be bought 4 times.",
        "With 20 eggs, the cartons could be 4.",
        "Each gets 2 if there are not any left, so 4",
    ],
)
def test_a_doubtful_word_in_a_step_is_no_hedge(reward, text):
    assert reward([text], ["4"]) == [1]
