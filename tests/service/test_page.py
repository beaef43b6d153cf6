"""The page in real Chromium, on made-up steps. test_live_run.py opens it on a real run."""

import asyncio
import contextlib
import json
import re
import shutil
import subprocess

import pytest
import pytest_asyncio
from playwright.async_api import expect

from grpo.commands.report import write_report
from grpo.config import RolloutConfig
from grpo.errors import RunError
from grpo.monitor.timing import TimeBreakdown
from grpo.supervisor import Stop
from tests.service.browser import FAINT_TEXTS, GONE, PHONE, chart, chromium, drawn, opened, press, spot
from tests.service.showcase import showcase
from tests.service.staged import HOSTILE, Staged, dashboard_of
from tests.support.project import ROOT, read_lines
from tests.test_promises import moved_here

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.xdist_group("page")]

SHOWN = HOSTILE.partition(" \x1b")[0]
NO_IMAGE = "404"


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return showcase(tmp_path_factory.mktemp("runs") / "mix")


@pytest.fixture(scope="module")
def urls(folder):
    with dashboard_of(folder) as url:
        yield {"dashboard": url, "report": write_report([folder], None).as_uri()}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def pages(browser, urls):
    async with opened(browser, urls["dashboard"], NO_IMAGE) as served, opened(browser, urls["report"]) as report:
        yield {"dashboard": served, "report": report}


@pytest_asyncio.fixture(loop_scope="module")
async def page(pages, request):
    """The showcase as `grpo dashboard` serves it, or as a report. Tests share it, and each finds it as it opened."""
    page = pages[getattr(request, "param", "dashboard")]
    await page.evaluate("location.hash = ''")
    await page.mouse.move(0, 0)
    await shows(page, "Step 30", "Step 30", "Step 29", "Step 29")
    return page


in_both = pytest.mark.parametrize("page", ["dashboard", "report"], indirect=True)


async def shows(page, *steps):
    await expect(page.locator("#groups[aria-busy=false] h3")).to_have_text(list(steps))


async def drag(page, start, end):
    await page.mouse.move(*start)
    await page.mouse.down()
    await page.mouse.move(*end)
    await page.mouse.up()


@contextlib.asynccontextmanager
async def ending(page, service):
    """Ends the service while the page waits for news, as it nearly always does."""
    await page.wait_for_event("request", lambda request: "wait=1" in request.url)
    await asyncio.sleep(0.5)  # for it to arrive
    yield
    await service.aclose()


async def test_the_page_outlasts_a_stop_and_a_resume(browser, tmp_path):
    run = Staged(tmp_path / "<i>run")
    async with contextlib.AsyncExitStack() as service:
        url = (await service.enter_async_context(run.served())).link
        async with opened(browser, url, GONE) as page:
            await expect(page.locator("h1")).to_have_text("<i>run")
            run.add_steps(8, reward=1.0)
            run.folder.update_status(evaluating=True)
            await expect(page.locator("#state")).to_have_text("evaluating")
            await page.get_by_label("Prompt", exact=True).fill("4")
            await page.keyboard.press("Enter")
            await shows(page, "Step 8", "Step 3")
            await page.get_by_text("The agent's calls (2)").first.click()

            async with ending(page, service):
                run.supervisor.request_stop(Stop("request", 0))
            await expect(page.locator("#state")).to_have_text("stopped")
            await expect(page.locator("#episodes-note")).to_contain_text(f"grpo dashboard {run.path}")
            await expect(page.locator("#commands button")).to_have_count(0)
            await page.get_by_label("Prompt", exact=True).fill("3")
            await page.keyboard.press("Enter")
            await expect(page.locator("#search-trouble")).to_contain_text("The search failed")
            await shows(page, "Step 8", "Step 3")
            await expect(page.locator("details[open] .turn")).to_contain_text([SHOWN, SHOWN])

            assert (await service.enter_async_context(run.served(step=5))).link == url
            run.add_steps(5, reward=0.0)
            await expect(page.locator("#state")).to_have_text("running")
            await shows(page, "Step 7", "Step 2")
            await page.mouse.move(*await spot(page, "Reward", 6, steps=10))
            await expect(chart(page, "Reward")).to_have_text(re.compile(r"step 6\s*0$"))


async def test_the_episodes_of_steps_that_a_resume_or_a_rollback_takes_back_go(browser, tmp_path):
    run = Staged(tmp_path)
    async with contextlib.AsyncExitStack() as service:
        await service.enter_async_context(run.served())
        run.add_steps(8)
        async with opened(browser, run.link, GONE) as page:
            await shows(page, "Step 8", "Step 8", "Step 7", "Step 7")
            run.step = 6
            run.folder.update_status(step=6, rollbacks=[{"from_step": 8, "to_step": 6, "lr": 1e-7}])
            run.rewind()
            await shows(page, "Step 6", "Step 6", "Step 5", "Step 5")
            await service.aclose()
            await service.enter_async_context(run.served(step=3))
            await shows(page, "Step 3", "Step 3", "Step 2", "Step 2")


async def test_a_failure_leads_to_its_episodes_after_the_server_has_gone(browser, tmp_path):
    async with contextlib.AsyncExitStack() as service:
        run = await service.enter_async_context(Staged(tmp_path).served())
        run.add_steps(3)
        async with opened(browser, run.link, GONE) as page:
            await shows(page, "Step 3", "Step 3", "Step 2", "Step 2")
            async with ending(page, service):
                run.folder.write_episodes(run.folder.paths.unfinished_step, [run.group(7)])
                run.supervisor.fail("rewards", RunError("The judge is gone."))
            await expect(page.locator(".alert.bad")).to_contain_text(["The judge is gone."])
            await shows(page, "Step 3", "Step 3", "Step 2", "Step 2")
            await press(page, "Read the episodes that were dropped after the last step")
            await shows(page, "After the last step")
            await expect(page.locator(".episode").first).to_contain_text("Reply 3 to 7.")
            await press(page, "Read the last step's episodes")
            await expect(page.locator(".group h3").first).to_have_text("Step 3")


async def test_the_focus_outlasts_updates_and_without_its_link_the_page_asks_for_the_token(browser, tmp_path):
    async with Staged(tmp_path / "private").served() as run, opened(browser, run.url, "401") as page:
        run.add_steps(2)
        warning = {"kind": "entropy", "message": "It is 0.2.", "episodes": [{"step": 1, "group_id": 1}]}
        run.folder.update_status(warnings=[warning])
        for token, sign in [("guess", "That was not this run's token."), (f"{run.token} ", "private")]:
            await page.get_by_label("Token", exact=True).fill(token)
            await page.keyboard.press("Enter")
            await expect(page.get_by_text(sign, exact=True)).to_be_visible()
        await page.get_by_text("It is 0.2.").press("Enter")
        link = page.get_by_role("button", name="Read group 1 of step 1")
        await link.focus()
        new = {"kind": "new", "message": HOSTILE, "episodes": []}
        run.folder.update_status(warnings=[new, warning | {"message": "It is 0.1."}])
        await expect(page.locator(".alert.warn")).to_contain_text([SHOWN, "It is 0.1."])
        await expect(link).to_be_focused()
        await page.get_by_role("button", name="Pause").press("Enter")
        await expect(page.locator(":focus")).to_have_text("Pausing…")
        run.folder.update_status(state="paused")
        await expect(page.locator(":focus")).to_have_text("Resume")


async def test_the_command_compares_live_killed_and_old_runs_and_shows_no_value_that_one_lacks(browser, tmp_path):
    old = shutil.copytree(ROOT / "tests" / "format-1" / "run", tmp_path / "old")
    judged = [Staged(tmp_path / name, rewards=[{"use": "judge", "args": {"key": f"hush-{name}"}}]) for name in "ab"]
    with judged[0].opened() as live, judged[1].opened() as killed, subprocess.Popen(["true"]) as gone:
        for run, steps in [(live, 12), (killed, 8)]:
            run.rewind()
            run.add_steps(steps, reward=steps)
        gone.wait()
        killed.folder.update_status(pid=gone.pid)
        with dashboard_of(live.path, killed.path, old) as url:
            async with opened(browser, url, "500") as page:

                def row(label):
                    return page.locator("tr", has=page.get_by_text(label, exact=True)).locator("td + td")

                await expect(row("State")).to_have_text(["running", "killed", "finished"])
                await expect(row("data.train")).to_have_text(["rows.jsonl"] * 2 + ["/tmp/project/train.jsonl"])
                await expect(row("rewards.low_ids.use").last).to_have_text("/tmp/project/reward.py:low_ids")
                keys = await row("rewards.judge.args.key").all_inner_texts()
                assert len(set(keys)) == 3
                assert "hush" not in await page.content()
                await expect(row("learner.updates_per_step")).to_have_count(0)  # which the old release lacked

                legend = chart(page, "Reward").locator(".legend > span")
                await expect(legend).to_have_text(["a 12", "b 8 at step 8", re.compile(r"old 0\.\d+ at step 4")])
                live.add_steps(4, reward=12)
                await expect(row("Step")).to_have_text(["16", "8", "4"])
                await page.mouse.move(*await spot(page, "Reward", 6, steps=16))
                await expect(legend).to_have_text(["a 12", "b 8", "old \N{EN DASH}"])
                await page.mouse.click(*await spot(page, "Reward", 3, steps=16, height=0.95))
                await expect(page.locator("h1")).to_have_text("old")
                await expect(page.locator(".prompt").first).to_contain_text("Say ")

                shutil.rmtree(old)
                await expect(page.locator("#trouble")).to_contain_text("has no status.json")
                await expect(row("State").first).to_have_text("running")


@in_both
async def test_an_evaluation_shows_its_error_its_best_step_and_its_own_completions(page):
    await expect(page.locator("#figures")).to_contain_text(re.compile(r"sums/holdout0.375 ± 0.3[78] from 0"))
    await expect(chart(page, "Evaluation").locator(".mark.good")).to_have_text("best")
    place = await spot(page, "Evaluation", 12)
    await page.mouse.move(*place)
    await expect(chart(page, "Evaluation").locator(".legend")).to_have_text(re.compile(r"holdout 0.125 ± 0.1[23]$"))
    await page.mouse.click(*place)
    await shows(page, "Step 10", "Step 10", "Step 0", "Step 0")
    await expect(page.locator(".episode .text").first).to_have_text("Held out, at 10.")
    await page.locator(".figure", has_text="Best step").get_by_role("button").click()
    await expect(page.locator(".episode .text").first).to_have_text("Held out, at 20.")
    await press(page, "This prompt over the run")
    await expect(page.locator(".answer")).to_contain_text([f"Held out, at {step}." for step in (0, 10, 20, 30)])


@in_both
async def test_the_best_step_has_its_score_beside_the_controls(page):
    await expect(page.locator(".figure", has_text="Best step")).to_contain_text("20 score 0.75")
    heads = ["The commonest answer", "Untouched", "Untouched, read leniently", "After the warm start"]
    await expect(page.locator("#scores th")).to_have_text(["Set", *heads, "Best step, 20", "Latest, step 30"])
    scores = ["0.5 ± 0.5", "0.01 ± 0.02", "0.2 ± 0.1", "0 ± 0", "0.75 ± 0.25", re.compile("0.375 ± 0.3[78]")]
    await expect(page.locator("#scores td + td")).to_have_text(scores)
    await expect(page.locator("#scores")).to_contain_text("does not clearly beat always '4', the commonest answer")
    await press(page, "0.75 ± 0.25")
    await shows(page, "Step 20", "Step 20")


@in_both
async def test_episodes_are_sorted_searched_and_filtered(page):
    matching = page.locator(".episode:not(.unmatched) > .text")
    await press(page, "Show more")
    await expect(page.locator(".group")).to_have_count(8)
    await page.get_by_label("Order").select_option("worst")
    await shows(page, *(f"Step {step}" for step in (11, 9, 15, 14, 13, 12, 10, 8, 7, 6)))
    await expect(matching.first).to_have_text("This broke the judge.")
    await page.get_by_label("Order").select_option("best")
    await expect(matching.first).to_have_text("Even better.")
    await press(page, "Clear")
    await page.get_by_label("Text").fill("zÜrich (a+")
    await shows(page, "Step 9")
    await expect(page.locator("mark")).to_have_text(["Zürich (a+"])
    await press(page, "Clear")
    await page.get_by_label("Only cut ones").check()
    await expect(matching).to_have_text(["Let me think, and think"])
    await press(page, "Clear")
    await page.get_by_label("Fate").select_option("failed")
    await expect(matching).to_have_text(["This broke the judge."])
    await press(page, "Clear")
    for label, value in {"From step": "3", "Up to step": "4", "Reward from": "0.4", "Reward up to": "0.6"}.items():
        await page.get_by_label(label).fill(value)
    await page.keyboard.press("Tab")
    await shows(page, "Step 4", "Step 3")
    await expect(matching).to_have_count(2)


async def test_a_warning_a_rollback_and_a_skipped_step_are_shown_with_their_episodes(page):
    alerts = [re.compile("Warning: all cut.*sums.*since step 8"), "Rolled back from step 19 to step 15.", "not finite"]
    await expect(page.locator("#alerts .alert")).to_contain_text(alerts)
    await expect(page.locator(".mark span")).to_have_text(["rollback", "best", "skipped", "rollback"])
    await page.get_by_text("Many are cut.").click()
    await press(page, "Read group 14 of step 7")
    await shows(page, "Step 7")
    await expect(page.locator(".episode", has_text="cut")).to_be_in_viewport()


async def test_a_click_survives_an_unsteady_hand_and_the_keyboard_does_the_same(page):
    x, y = await spot(page, "Reward", 12)
    await drag(page, (x, y), (x + 3, y + 1))
    await shows(page, "Step 12", "Step 12", "Step 11", "Step 11")
    await page.mouse.move(0, 0)
    await chart(page, "Reward").get_by_role("group").focus()
    for key in ("ArrowLeft", "ArrowLeft", "Enter"):
        await page.keyboard.press(key)
    await shows(page, "Step 28", "Step 28", "Step 27", "Step 27")


async def test_the_pipeline_names_the_bottleneck_of_the_steps_in_view_as_the_log_does(page, folder):
    async def agrees(name, steps):
        totals = TimeBreakdown()
        for line in read_lines(folder / "metrics.jsonl")[:steps]:
            totals.add({"eval_seconds": 0, "pause_seconds": 0} | line)
        assert f"The bottleneck is {name}:" in totals.summary(RolloutConfig(), uses_vllm=True)
        await expect(page.locator("#bottleneck b")).to_have_text(f"The bottleneck is {name}.")

    await agrees("rewards", 30)
    await drag(page, await spot(page, "Reward", 0.5), await spot(page, "Reward", 9.5))
    await expect(page.locator("#pipeline-note")).to_contain_text("steps 0 to 10 of mix")
    await agrees("the learner", 10)
    await shows(page, "Step 30", "Step 30", "Step 29", "Step 29")


async def test_logged_figures_tasks_the_teacher_and_the_warm_start_are_drawn(page):
    legends = {
        "Logged: sums/parsed": (30, ["1"]),
        "Reward by task": (30, ["sums 0.75", "shop 0.375"]),
        "Teacher KL": (30, ["0.1"]),
        "Warm start loss": (5, ["0.2"]),
    }
    for title, (step, legend) in legends.items():
        await expect(chart(page, title).locator(".legend > span")).to_have_text(legend)
        shown, pixels = await drawn(page, title)
        assert shown == step
        assert pixels > 50
    await page.mouse.click(*await spot(page, "Reward by task", 20, height=0.05))
    await shows(page, "Step 20", "Step 19", "Step 18", "Step 17")
    await expect(page.locator(".group > .line .badge")).to_have_text(["sums"] * 4)


async def test_an_agents_calls_are_a_tree_with_their_tools_and_all_text_stays_text(page):
    await page.get_by_text("The agent's calls (4) · 3 branches · search \N{MULTIPLICATION SIGN}1").first.click()
    titles = ["1 starts a conversation", "2 branches from call 1", "3 branches from call 1", "4 starts a conversation"]
    await expect(page.locator(".call h4")).to_contain_text(titles)
    await expect(page.locator(".call .tool")).to_have_text(['search {"for": "tea"}'])
    await expect(page.locator(".branch .branch .turn")).to_contain_text(["Green", "the green", "Black", "the black"])
    last = await page.locator(".call").last.inner_text()
    assert SHOWN in last
    assert r"\u001b[2J \u202e" in last
    assert await page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]


@in_both
async def test_one_prompt_is_followed_over_the_run_with_its_images(page):
    await page.evaluate("location.hash = 'step=22'")
    await shows(page, "Step 22", "Step 22", "Step 21", "Step 21")
    await press(page, "This prompt over the run")
    await shows(page, *(f"Step {step}" for step in range(27, 0, -5)))  # and not the other task's prompt of that number
    await expect(page.locator("#answers td:nth-child(2)")).to_have_text(["0.25"] * 3 + ["0.75"] * 3)
    await expect(page.locator(".answer:first-child")).to_contain_text(["No idea."] * 3 + ["It is 4."] * 3)
    await expect(page.locator(".prompt img").last).to_have_js_property("naturalWidth", 8)
    await expect(page.locator(".prompt").last.locator(".image")).to_contain_text(["", "no such image", "no thumbnail"])


async def test_the_view_is_in_the_url(page):
    await drag(page, await spot(page, "Reward", 5.5), await spot(page, "Reward", 19.5))
    await page.get_by_label("Smooth").uncheck()
    await page.get_by_label("Episodes of").select_option(label="evaluation: sums/holdout")
    await page.get_by_label("Text").fill("at 20")
    await shows(page, "Step 20", "Step 20")
    await page.reload()
    await shows(page, "Step 20", "Step 20")
    await expect(page.get_by_label("Text")).to_have_value("at 20")
    await expect(page.get_by_label("Smooth")).not_to_be_checked()
    await expect(page.locator("#pipeline-note")).to_contain_text("steps 5 to 20")
    await expect(page.locator(".group").first).to_be_in_viewport()
    await page.go_back()
    await shows(page, "Step 30", "Step 30", "Step 20", "Step 20")
    await expect(page.get_by_label("Text")).to_be_empty()


async def test_a_phone_can_read_tap_and_zoom(browser, urls):
    async with opened(browser, urls["report"] + "#min_reward=0.5&step=9", **PHONE) as page:
        await page.get_by_text("The agent's calls").first.tap()
        for scheme in ("light", "dark"):
            await page.emulate_media(color_scheme=scheme)
            assert await page.evaluate(FAINT_TEXTS) == []
        assert await page.evaluate("document.documentElement.scrollWidth") == 360
        targets = page.locator("button, select, summary, .check, input:not([type=checkbox])").filter(visible=True)
        assert await targets.evaluate_all("all => all.filter(e => e.offsetHeight < 44).map(e => e.outerHTML)") == []

        await page.touchscreen.tap(*await spot(page, "Reward", 12))
        await chart(page, "Reward").get_by_role("button", name="step 12").tap()
        await shows(page, "Step 12", "Step 12", "Step 11", "Step 11")
        finger = await page.context.new_cdp_session(page)
        for kind, step in [("Start", 5.5), ("Move", 12), ("Move", 19.5), ("End", None)]:
            points = [dict(zip("xy", await spot(page, "Reward", step), strict=True))] if step else []
            await finger.send("Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": points})
        await expect(page.locator("#pipeline-note")).to_contain_text("steps 5 to 20")


async def test_a_report_of_a_failed_run_beside_a_long_one(browser, tmp_path):
    short = Staged(tmp_path / "short", learner={"lr": 1e-5})
    long = Staged(tmp_path / "long")
    with short.opened(), long.opened():
        for run in (short, long):
            run.rewind()
        long.add_many_steps(3000)
        short.add_steps(11)
        short.add_steps(1, fates={"failed": 1})
        short.evaluate(0.5, name="<b>test", passes={"right": {"pass@1": 0.0}, "form": {"pass@1": 1.0}})
        short.folder.update_status(state="failed", error={"task": "rewards", "message": HOSTILE})
    episodes = short.folder.paths.episodes_of(12)
    lines = read_lines(episodes)
    lines[-1]["fate"] = "failed"
    episodes.write_text("".join(json.dumps(line) + "\n" for line in lines))
    async with opened(browser, write_report([short.path, long.path], tmp_path).as_uri()) as page:
        await expect(page.locator("tr", has_text="learner.lr")).to_have_text("learner.lr0.000010.000001")
        passed = page.locator("h3", has_text="Passed")
        await expect(passed).to_contain_text(["Passed: <b>test, right", "Passed: <b>test, form"])
        await expect(page.locator("#episodes-note")).to_have_text("All groups of short.")
        await press(page, "Read the failed episodes")
        await expect(page.locator(".episode:not(.unmatched) .fate")).to_have_text(["failed"])
        await page.mouse.click(*await spot(page, "Reward", 2990, steps=3000))
        await expect(page.locator("#episodes-note")).to_have_text("All groups of long.")
        await expect(page.get_by_label("Up to step")).to_have_value(re.compile(r"29\d\d"))


@pytest.mark.parametrize("name", ["format-1", "format-1-tasks"])
async def test_a_run_that_a_release_stored_opens(browser, tmp_path, name):
    with dashboard_of(moved_here(name, tmp_path)) as url:
        async with opened(browser, url) as page:
            await expect(page.locator("#groups[aria-busy=false] h3").first).to_have_text("Step 4")
            await expect(page.locator("#groups")).to_contain_text("Say ")
            step, pixels = await drawn(page)
            assert step == 4
            assert pixels > 0
