"""The page's details in real Chromium, on made-up steps. test_live_run.py opens it on a real run."""

import asyncio
import contextlib
import json
import re

import pytest
from playwright.async_api import expect

from grpo.commands import report
from grpo.commands.report import write_report
from grpo.errors import InputError, RunError
from grpo.service import server
from tests.service.browser import chromium, opened
from tests.service.staged import HOSTILE, Staged

SHOWN = HOSTILE.partition(" \x1b")[0]


async def check_episodes(page):
    """Of 12 steps, live or in a report."""
    groups = page.locator(".group > .line")
    await expect(groups).to_contain_text(["Step 12", "Step 12", "Step 11", "Step 11"])
    await page.get_by_role("button", name="Show older").click()
    await expect(groups).to_have_count(8)
    await page.get_by_label("Fate").select_option("flat")
    await expect(groups).to_contain_text(["Step 12", "Step 7", "Step 2"])
    await expect(page.locator(".fate")).to_have_text(["flat"] * 12)
    await page.get_by_role("button", name="Clear").click()
    for label, value in {"Up to step": "10", "Reward from": "14.5", "Reward up to": "14.6"}.items():
        await page.get_by_label(label).fill(value)
    await page.keyboard.press("Tab")
    await expect(page.locator(".episode:not(.unmatched) .advantage")).to_have_text(["advantage +0.387"])
    await page.get_by_role("button", name="This prompt across epochs").click()
    await expect(groups).to_contain_text(["prompt 4 · epoch 1", "prompt 4 · epoch 0"])
    await expect(page.locator(".group").first.locator(".turn")).to_contain_text([SHOWN, SHOWN, "It is 7."])
    await page.get_by_text("The agent's calls (2)").first.click()
    await expect(page.locator("details[open] > .line")).to_contain_text(["1 starts a sample", "2 continues call 1"])
    await expect(page.locator("details[open] .turn")).to_contain_text([SHOWN, SHOWN])
    assert r"\u001b[2J \u202e" in await page.locator(".episode").first.inner_text()
    assert await page.evaluate("[window.hacked, document.images.length, document.scripts.length]") == [None, 0, 2]


async def test_the_dashboard_of_a_run_that_fails_and_a_report_beside_a_long_run(tmp_path):
    run, long = Staged(tmp_path / "<i>short", learner={"lr": 1e-5}), Staged(tmp_path / "long")
    async with chromium() as browser, contextlib.AsyncExitStack() as service:
        await service.enter_async_context(run.served())
        async with opened(browser, run.url, viewport={"width": 360, "height": 700}) as page:
            await expect(page.locator("h1")).to_have_text("<i>short")
            run.add_steps(12)
            run.evaluate(0.5, name="<b>test", passes={"right": {"pass@1": 0.0}, "form": {"pass@1": 1.0}})
            run.folder.update_status(warnings=[{"name": "entropy", "message": HOSTILE}])
            await expect(page.locator(".alert")).to_contain_text([SHOWN])
            await expect(page.locator("#pipeline")).to_contain_text("flat 13%")
            passed = page.locator("h3", has_text="Passed")
            await expect(passed).to_have_text(["Passed: <b>test, right", "Passed: <b>test, form"])
            await check_episodes(page)
            assert await page.evaluate("document.documentElement.scrollWidth") == 360
            await page.wait_for_event("request", lambda request: "/view" in request.url)
            await asyncio.sleep(0.5)  # for it to arrive
            run.supervisor.fail("rewards", RunError("The judge is gone."))
            await service.aclose()
            await expect(page.locator(".alert.bad")).to_contain_text(["The judge is gone."])
            await expect(page.locator("#commands")).to_be_hidden()

        with long.opened():
            long.rewind()
            long.add_many_steps(3000)
        file = write_report([run.path, long.path], tmp_path)
        assert run.token not in file.read_text()
        async with opened(browser, file.as_uri(), color_scheme="dark") as page:
            await expect(page.locator("#comparison td:last-child")).to_have_text(["0.00001", "0.000001"])
            await expect(page.locator(".chart .legend").first).to_contain_text("<i>short")
            await check_episodes(page)
            await page.get_by_role("button", name="long").click()
            await (plot := page.locator(".u-over").nth(0)).drag_to(
                plot, source_position={"x": 200, "y": 50}, target_position={"x": 400, "y": 50}
            )
            await expect(page.locator("#pipeline-note")).to_contain_text(re.compile(r"steps 1,\d+ to 2,\d+ of long"))
            await expect(page.get_by_label("Up to step")).to_be_empty()
            await plot.click()
            await expect(page.get_by_label("Up to step")).to_have_value(re.compile(r"1\d{3}"))


async def test_beyond_loopback_the_page_asks_for_the_token(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "is_loopback", lambda _: False)  # tests listen on nothing else
    async with chromium() as browser, Staged(tmp_path / "private").served() as run:
        await (page := await browser.new_page()).goto(run.url)
        for token, sign in [("guess", "That was not this run's token."), (f"{run.token} ", "private")]:
            await page.get_by_label("Token").fill(token)
            await page.keyboard.press("Enter")
            await expect(page.get_by_text(sign, exact=True)).to_be_visible()


def test_a_report_holds_episodes_from_all_over_a_run_up_to_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_EPISODE_CHARACTERS", 12_000)
    with Staged(tmp_path, rewards=[{"use": "judge", "args": {"key": "hush-hush"}}]).opened() as run:
        run.rewind()
        assert write_report([tmp_path], None) == tmp_path / "report.html"  # with no step yet
        run.add_steps(41)
    text = write_report([tmp_path], None).read_text()
    (shown,) = json.loads(re.search(r'type="application/json">(.*?)</script>', text)[1])
    assert {group["step"] for group in shown["groups"]} >= {1, 11, 21, 31, 41}
    assert (shown["all_groups"], len(json.dumps(shown["groups"])) < 15_000) == (False, True)
    assert "hush-hush" not in text
    for runs, output, cure in [
        ([tmp_path], tmp_path / "no" / "such.html", "--output"),
        ([tmp_path] * 9, None, "fewer"),
    ]:
        with pytest.raises(InputError, match=cure):
            write_report(runs, output)
