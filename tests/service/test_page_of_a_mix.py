"""The page leads to the sick tasks of a mix. It runs in real Chromium, on staged mixes and on one real run."""

import asyncio
import json
import re
import signal

import pytest
import pytest_asyncio
from playwright.async_api import expect

from grpo.commands.report import write_report
from tests.service.browser import FAINT_TEXTS, PHONE, chart, chromium, opened, press, spot
from tests.service.mixes import REAL_TASKS, staged_mix
from tests.service.staged import dashboard_of

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.xdist_group("page of a mix")]

LONG_NAME = "a_task_with_a_name_that_is_nearly_as_long_as_any_may_be"
FEW = ["well", "cut", "broken", "stuck", LONG_NAME]
MANY = ["well", "cut", "broken", *(f"t{number}" for number in range(297))]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return staged_mix(tmp_path_factory.mktemp("runs") / "few", FEW)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return staged_mix(tmp_path_factory.mktemp("runs") / "many", MANY, turns=3)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pages(browser, few):
    with dashboard_of(few) as url:
        async with opened(browser, url) as served, opened(browser, write_report([few], None).as_uri()) as report:
            yield {"dashboard": served, "report": report}


@pytest_asyncio.fixture(loop_scope="module")
async def page(pages, request):
    page = pages[getattr(request, "param", "dashboard")]
    await page.evaluate("location.hash = ''")
    await page.mouse.move(0, 0)
    await shows_tasks(page, *FEW[:4])
    return page


in_both = pytest.mark.parametrize("page", ["dashboard", "report"], indirect=True)


async def shows_tasks(page, *tasks):
    await expect(page.locator("#groups[aria-busy=false] .task")).to_have_text(list(tasks))


def warning(page, kind):
    return page.locator("#alerts .alert", has_text=f"Warning: {kind}")


def column(page, number):
    return page.locator(f"#tasks td:nth-child({number})")


@in_both
async def test_each_warning_and_each_chart_leads_to_the_groups_that_it_is_about(page):
    await warning(page, "flat groups").get_by_role("button", name="stuck").click()
    await shows_tasks(page, *["stuck"] * 4)
    await expect(page.locator("#task-warnings")).to_contain_text("In the task stuck: 100% of the groups are flat")
    await page.locator("#task-warnings .alert", has_text="flat groups").get_by_role("button").click()
    await shows_tasks(page, "stuck")
    await warning(page, "truncation").get_by_role("button", name="cut").click()
    await shows_tasks(page, *["cut"] * 4)
    await expect(page.locator(".episode").first).to_contain_text("cut by agent.max_calls")

    await page.mouse.click(*await spot(page, "Flat groups", 12))
    await shows_tasks(page, *["stuck", LONG_NAME] * 2)
    await expect(page.locator(".group").first).to_contain_text(re.compile("Step 12.*flat group.*trained"))
    for title, task in {"Penalised episodes": "broken", "Truncated": "cut", "Failed episodes": "broken"}.items():
        await page.mouse.click(*await spot(page, title, 12))
        await shows_tasks(page, *[task] * 4)


@in_both
async def test_a_failed_or_penalised_episode_says_why(page):
    await page.get_by_role("button", name="Penalised in broken").click()
    matching = page.locator(".episode:not(.unmatched) .alert")
    await expect(matching).to_contain_text(["The agent timed out.\nIt stood in `ask`."] * 4)
    await press(page, "Clear")
    await page.get_by_label("Fate").select_option("failed")
    await expect(matching).to_have_text(["It has no reward: right gave None for it."] * 4)


@in_both
async def test_a_reward_is_found_as_it_is_shown(page):
    matching = page.locator("#groups[aria-busy=false] .episode:not(.unmatched) > .line b")
    for shown, count in [("0.667", 4), ("0.313", 4), ("1,235", 4), ("-0.267", 1), ("0.312", 0), ("0.3125", 4)]:
        for label in ("Reward from", "Reward up to"):
            await page.get_by_label(label).fill(shown.replace(",", ""))
        await page.keyboard.press("Tab")
        await expect(matching).to_have_text([shown.replace("0.3125", "0.313")] * count)
        await expect(page.locator("#groups")).to_have_attribute("aria-busy", "false")


async def test_the_tasks_are_listed_with_the_sickest_first_and_can_be_sorted(page):
    await expect(column(page, 2)).to_have_text(["failing", "no signal", "no signal", "not rising", "learning"])
    await expect(column(page, 1)).to_have_text(["broken", LONG_NAME, "stuck", "cut", "well"])
    await expect(column(page, 4).last).to_have_text("+0.667")  # from the mean of steps 1 to 10 to that of 21 to 30
    await page.locator("#tasks").get_by_role("button", name="Cut", exact=True).press("Enter")
    await expect(column(page, 1).first).to_have_text("cut")
    await page.keyboard.press("Enter")
    await expect(column(page, 1).last).to_have_text("cut")
    await expect(page.locator("th[aria-sort=ascending]")).to_have_text("Cut")


async def test_the_keyboard_zooms_and_chooses_lines(page):
    by_task = chart(page, "Reward by task")

    async def keys(*names):
        for name in names:
            await page.keyboard.press(name)

    await page.get_by_label("Smooth").focus()
    await keys("Tab", "Tab", "Tab", "Tab", "Tab")
    await expect(by_task.get_by_role("button", name="cut")).to_be_focused()
    await keys("Space")
    await expect(by_task.locator("[aria-pressed=false]")).to_have_text("cut")
    highest = await page.evaluate("charts.get('Reward by task').plot.scales.y.max")
    assert highest < 2  # and not the 617 of the hidden line

    await keys("Tab", "Tab", "Tab", "Tab")
    await expect(by_task.get_by_role("group")).to_be_focused()
    await expect(page.locator(":focus")).to_have_css("outline-style", "solid")
    await keys("+")
    await expect(page.locator("#pipeline-note")).to_contain_text("steps 15 to 30")
    await keys("Home", "ArrowRight", "ArrowDown")
    await expect(by_task.locator(".spoken")).to_have_text("broken 0.333 at step 16")
    await keys("-")
    await expect(page.locator("#pipeline-note")).to_contain_text("all steps")
    await keys("Enter")
    await shows_tasks(page, *["broken"] * 4)
    await expect(page.locator(".group h3").first).to_have_text("Step 16")

    await page.get_by_label("First step shown").focus()
    await keys("5", "Tab", "9", "Tab")
    await expect(page.locator("#pipeline-note")).to_contain_text("steps 5 to 9")
    unnamed = (
        """all => all.filter(e => !(e.ariaLabel || e.labels?.length || e.textContent.trim())).map(e => e.outerHTML)"""
    )
    assert await page.locator("button, input, select, summary, .plot").evaluate_all(unnamed) == []


async def test_with_300_tasks_the_first_screen_has_the_state_each_warning_once_and_the_curves(browser, many):
    async with opened(browser, write_report([many], None).as_uri()) as page:
        kinds = ["truncation", "errors", "constant reward", "flat groups"]
        titles = page.locator("#alerts .line > b")
        await expect(titles).to_have_count(len(kinds))
        assert sorted(await titles.all_inner_texts()) == sorted(f"Warning: {kind}" for kind in kinds)
        for part in (page.locator("#state"), column(page, 1).first, chart(page, "Reward by task").locator("canvas")):
            await expect(part).to_be_in_viewport(ratio=0.75)
        await expect(warning(page, "flat groups")).to_contain_text("in 297 tasks")
        await warning(page, "flat groups").locator("summary").click()
        await warning(page, "flat groups").get_by_role("button", name="t296", exact=True).click()
        await shows_tasks(page, *["t296"] * 4)

        lines = chart(page, "Reward by task").locator(".legend button")
        await expect(lines).to_have_count(8)
        await press(page, "List all 300 tasks")
        await page.get_by_role("button", name="Draw well").press("Enter")
        await expect(lines.first).to_have_text("well")
        await expect(page.locator(":focus")).to_have_attribute("aria-pressed", "true")


OVERFLOWING = """() => [...document.querySelectorAll("#comparison *, .chart *")]
    .filter((element) => element.getBoundingClientRect().right > innerWidth).map((element) => element.outerHTML)"""


async def test_a_phone_shows_a_mix_and_compares_two_with_all_names(browser, few, tmp_path):
    other = staged_mix(tmp_path / "other", ["well", "stuck", "new"])
    async with opened(browser, (write_report([few], tmp_path)).as_uri(), **PHONE) as page:
        await expect(page.locator("#tasks-note")).to_contain_text("4 of 5 not doing well: broken, ")
        await expect(page.locator("#warnings-note")).to_contain_text("flat groups")
        await expect(chart(page, "Reward").locator("canvas")).to_be_in_viewport()
    async with opened(browser, write_report([few, other], tmp_path).as_uri(), **PHONE) as page:

        def row(label):
            return page.locator("#comparison tr", has=page.get_by_text(label, exact=True)).locator("td + td")

        await expect(row("Task: new")).to_have_text(["\N{EN DASH}", "0 no signal"])
        await expect(row("Warnings")).to_contain_text([f"flat groups in stuck, {LONG_NAME}", "groups in stuck, new"])
        await expect(page.locator("#comparison code", has_text="tasks.new")).to_have_text(["tasks.new.data.train"])
        legend = chart(page, "Flat groups by task, stuck").locator(".legend > span")
        await expect(legend).to_have_text(["few 100%", "other 100%"])
        for summary in await page.locator("#health > * > summary").all():
            await summary.tap()
        assert await page.evaluate(OVERFLOWING) == []
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            assert await page.evaluate(FAINT_TEXTS) == []
        await row("Warnings").get_by_role("button", name="new").first.tap()
        await expect(page.locator("h1")).to_have_text("other")
        await shows_tasks(page, *["new"] * 4)


async def reads_the_real_mix(page):
    await expect(page.locator("#tasks tr", has_text="no signal").locator("td").first).to_have_text("flat")
    await warning(page, "flat groups").get_by_role("button", name="flat", exact=True).click()
    await shows_tasks(page, *["flat"] * 4)
    await page.locator("#tasks").get_by_role("button", name="agent", exact=True).click()
    await page.get_by_label("Only penalised").check()
    group = page.locator("#groups[aria-busy=false] .group").first
    await expect(group.locator(".cause").first).to_contain_text("ValueError: the reply has no number")
    await group.focus()
    await expect(group.locator("> .prompt").get_by_text(re.compile(r"What is \d and 1"))).to_be_in_viewport(ratio=1)
    await press(page, "Clear")


async def test_a_real_mix_is_read_and_the_page_outlasts_its_kill_and_resume(browser, project):
    async def train(steps):
        project.start({"learner.steps": steps})
        await asyncio.to_thread(project.expect, 0)

    del project.settings["data.train"]
    project.settings |= {"tasks": REAL_TASKS, "learner.groups_per_step": 3, "rollout.max_new_tokens": 3}
    project.settings |= {"rollout.max_dropped_groups": 8, "rollout.max_staleness": 0, "checkpoint.every": None}
    await train(12)
    # Long ago, so that a new date can't be the same by chance.
    dated = [each | {"time": "2020-06-15T12:00:00+00:00"} for each in project.status["warnings"]]
    (project.run_dir / "status.json").write_text(json.dumps(project.status | {"warnings": dated}))
    with dashboard_of(project.run_dir) as url:
        async with opened(browser, url) as page:
            await reads_the_real_mix(page)
            since = warning(page, "flat groups").locator(".line > .since")
            await expect(since).to_contain_text(re.compile(r"since step 1[012], .*2020"))
            before = await since.inner_text()

            project.start({"learner.steps": 100_000})
            await asyncio.to_thread(project.wait_for, lambda: project.status["step"] >= 15)
            project.process.kill()
            await asyncio.to_thread(project.expect, -signal.SIGKILL)
            await expect(page.locator("#state")).to_have_text("killed")
            await page.get_by_label("From step").fill("14")
            await page.keyboard.press("Enter")
            await expect(page.locator(".group h3").first).to_have_text(f"Step {project.status['step']}")

            await train(13)
            await expect(page.locator("#state")).to_have_text("finished")
            await expect(page.locator("#search")).to_have_text("No episode matches.")
            await expect(page.locator(".group")).to_have_count(0)
            await expect(chart(page, "Reward").locator(".step")).to_have_text("step 13")
            await expect(since).to_have_text(before)
