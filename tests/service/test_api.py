import asyncio
import json
import logging
import os
import re
import socket
import threading
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from grpo.commands.control import run_command
from grpo.errors import InputError
from grpo.service import listener
from grpo.storage import episodes
from tests.service.staged import HOSTILE, Staged, dashboard_of, until
from tests.support.project import read_lines

READS = ("/", "/metrics", "/view", "/api/status", "/api/metrics", "/api/episodes")


async def code(run, method, path, **options):
    async with run.client.request(method, path, **options) as response:
        return response.status


async def pages(run, path, key, **query):
    found = []
    place = {}
    while place is not None:
        page = await run.get(path, **query | place)
        found += page[key]
        place = page["next"]
    return found


def connect(run):
    return asyncio.open_connection("127.0.0.1", urlsplit(run.url).port)


async def test_pages_give_each_step_and_group_once(run, monkeypatch):
    assert await pages(run, "/api/metrics", "metrics") == await pages(run, "/api/episodes", "groups") == []
    run.add_steps(12, tasks={})  # a line without this key is filled in as it is read
    written = read_lines(run.path / "metrics.jsonl")
    assert await pages(run, "/api/metrics", "metrics", limit=5) == written
    for after in range(14):
        assert (await run.get("/api/metrics", after=after, limit=2))["metrics"] == written[after : after + 2]
    newest_first = [number for step in range(12, 0, -1) for number in (2 * step - 2, 2 * step - 1)]
    assert [group["group_id"] for group in await pages(run, "/api/episodes", "groups", limit=3)] == newest_first
    monkeypatch.setattr(episodes, "_SEARCH_SECONDS", 0)  # as on a slow disk
    assert [group["group_id"] for group in await pages(run, "/api/episodes", "groups")] == newest_first


async def test_episodes_are_filtered_and_groups_stay_whole(run):
    run.add_steps(12)
    (run.path / "episodes" / "step-000006.jsonl").unlink()

    async def found(**query):
        groups = await pages(run, "/api/episodes", "groups", **query)
        return {group["group_id"]: [episode["matches"] for episode in group["episodes"]] for group in groups}

    assert list(await found(fate="flat")) == [23, 13, 3]
    assert list(await found(prompt_id=2, step=11)) == [12, 2]
    assert await found(min_reward=7.5, max_reward=8) == {8: [True] + [False] * 3, 7: [False] * 2 + [True] * 2}
    assert list(await found(step=1, offset=7)) == [0, 1]  # in the middle of a line
    group = (await run.get("/api/episodes", prompt_id=4))["groups"][0]
    assert group["episodes"][0]["completion"] == group["episodes"][0]["turns"][0]["content"] == HOSTILE


async def test_pages_in_the_order_of_rewards_merge_into_the_true_order(run, monkeypatch):
    run.add_steps(12)
    for seconds in (60, 0):
        monkeypatch.setattr(episodes, "_SEARCH_SECONDS", seconds)
        for order, first in {"worst": [0, 23, 13], "best": [22, 21, 20]}.items():
            groups = await pages(run, "/api/episodes", "groups", order=order, limit=3)
            assert len(groups) == (3 if seconds else 24)
            assert [group["group_id"] for group in sorted(groups, key=episodes.Filter(order=order).rank)][:3] == first


async def test_episodes_that_an_earlier_start_dropped_are_not_taken_for_this_ones(run):
    file = run.folder.paths.unfinished_step
    run.folder.write_episodes(file, [run.group(7)])
    assert [group["group_id"] for group in await pages(run, "/api/episodes", "groups", unfinished=1)] == [7]
    os.utime(file, (0, 0))
    assert await pages(run, "/api/episodes", "groups", unfinished=1) == []


async def test_only_thumbnails_are_served(run):
    images = run.path / "images"
    images.mkdir()
    for name in ("a" * 32, "A" * 32, "photo"):
        (images / f"{name}.jpg").write_bytes(b"\xff\xd8 and so on")
    (images / f"{'b' * 32}.jpg").write_text("No JPEG.")
    async with run.client.get(f"/images/{'a' * 32}.jpg") as response:
        assert (response.content_type, await response.read()) == ("image/jpeg", b"\xff\xd8 and so on")
    others = [*(f"{letter * 32}.jpg" for letter in "Abc"), "photo.jpg", "..%2ftoken", f"{'a' * 32}.jpg%0a"]
    assert [await code(run, "GET", f"/images/{name}") for name in others] == [404] * len(others)


async def test_a_resume_takes_another_port_if_its_own_is_in_use(tmp_path):
    async with Staged(tmp_path).served() as run:
        port = urlsplit(run.url).port
    with socket.create_server(("127.0.0.1", port)):
        async with run.served():
            assert urlsplit(run.url).port != port
            assert (await run.get("/healthz"))["healthy"]


async def test_a_rollback_takes_points_back_and_counts_no_step_twice(run):
    run.add_steps(8, reward=1.0)
    before = await run.get("/view")
    run.step = 5
    run.folder.update_status(step=5)
    run.rewind()
    assert (await run.get("/view"))["edition"] != before["edition"]
    run.add_steps(2, reward=0.0)
    assert (await run.get("/view"))["training"]["series"]["reward"] == [1] * 5 + [0] * 2
    async with run.client.get("/metrics") as response:
        families = {family.name: family for family in text_string_to_metric_families(await response.text())}
    assert sum(sample.value for sample in families["grpo_episodes"].samples) == (8 + 2) * 8


async def test_a_huge_completion_loses_its_middle(run):
    run.add_steps(1)
    file = run.path / "episodes" / "step-000001.jsonl"
    file.write_text(json.dumps(read_lines(file)[0] | {"completion": "Well" + "." * 10**7 + "42"}) + "\n")
    text = (await run.get("/api/episodes"))["groups"][0]["episodes"][0]["completion"]
    assert text.startswith("Well")
    assert text.endswith("42")
    assert len(text) < 10**5


async def test_bad_requests_are_refused_and_change_nothing(run, capfd, caplog):
    bearer = {"Authorization": f"Bearer {run.token}"}
    refusals = [
        (401, "POST", "/api/stop", {}),
        (401, "POST", "/api/stop", {"headers": {"Authorization": "Bearer é"}}),
        (401, "POST", f"/api/stop?token={run.token}", {}),
        (403, "POST", "/api/stop", {"headers": bearer | {"Origin": "http://elsewhere.example"}}),
        (403, "POST", "/api/stop", {"headers": bearer | {"Origin": "null"}}),
        (403, "GET", "/api/episodes", {"headers": {"Origin": "http://127.0.0.1:1"}}),
        (403, "GET", "/", {"headers": {"Host": "localhost.elsewhere.example"}}),
        (400, "GET", "/", {"headers": {"Host": "[:"}}),
        (405, "GET", "/api/stop", {"headers": bearer}),
        (400, "POST", "/api/stop", {"headers": bearer, "data": "{no json"}),
        (413, "POST", "/api/stop", {"headers": bearer, "data": b" " * 100_000}),
        (413, "POST", "/api/stop", {"headers": bearer, "data": b" " * 100_000, "chunked": True}),
        (409, "POST", "/api/eval", {"headers": bearer}),
        (400, "GET", "/api/metrics?limit=1001", {}),
        (400, "GET", "/api/metrics?after=" + "9" * 5000, {}),
        (400, "GET", "/api/episodes?step=../token", {}),
        (400, "GET", "/api/episodes?fate=lost", {}),
        (400, "GET", "/api/episodes?order=oldest", {}),
        (400, "GET", "/view?run=1", {}),
        (400, "GET", "/api/episodes?min_reward=nan", {}),
        (400, "GET", "/api/episodes?promt_id=1", {}),
        (400, "GET", "/api/status?" + "a" * 20_000, {}),
        (404, "GET", "/token", {}),
        (404, "GET", "/api/..%2ftoken", {}),
    ]
    for expected, method, path, options in refusals:
        assert await code(run, method, path, **options) == expected, (method, path)
    reader, writer = await connect(run)
    writer.write(f"POST /api/stop HTTP/1.1\r\nAuthorization Bearer {run.token}\r\n\r\n".encode())
    assert b" 400 " in await reader.readline()
    writer.close()
    assert not run.supervisor.ending
    assert (capfd.readouterr().err, caplog.text) == ("", "")
    tunnel = {"Host": "localhost:9", "Origin": "http://localhost:9"}
    assert await code(run, "POST", "/api/pause", headers=bearer | tunnel, json={}) == 200
    assert (await run.get("/api/status"))["pending"] == ["pause"]


async def test_a_bad_parameter_is_named_in_the_error(run):
    errors = {
        "/api/metrics?limit=1001": "limit: ",
        "/api/episodes?fate=lost": "fate: ",
        "/api/episodes?promt_id=1": "promt_id: is no parameter. Did you mean prompt_id?",
        "/view?%FF=1": "\N{REPLACEMENT CHARACTER}: is no parameter.",
    }
    for path, start in errors.items():
        async with run.client.get(path) as response:
            assert response.status == 400
            assert (await response.json())["error"].startswith(start)


@pytest.mark.parametrize("host", ["localhost:8000", "node17:8000"])
async def test_a_stranger_reads_nothing_and_the_link_allows_only_reading(tmp_path, monkeypatch, host):
    monkeypatch.setattr(listener, "is_loopback", lambda _: host == "localhost:8000")  # tests listen on nothing else
    async with Staged(tmp_path / "secret-name").served() as run, aiohttp.ClientSession(run.url) as stranger:
        named = {"Host": host}
        in_the_link = urlsplit(run.link).query
        for path in (*READS, f"/images/{'a' * 32}.jpg"):
            for query in ("", "token=", "token=guess"):
                async with stranger.get(f"{path}?{query}", headers=named) as response:
                    assert response.status == 401
                    assert "secret-name" not in await response.text()
        for path in READS:
            assert (await stranger.get(f"{path}?{in_the_link}", headers=named)).status == 200
            assert await code(run, "GET", path, headers=named | {"Authorization": f"Bearer {run.token}"}) == 200
        assert (await stranger.post(f"/api/stop?{in_the_link}", headers=named)).status == 401
        assert (await stranger.get("/healthz", headers=named)).status == 200


async def test_the_commands_print_links_that_work_where_a_bare_address_does_not(run, capsys):
    run.add_steps(1)
    run_command("status", run.path, as_json=False)
    of_the_run = re.search("dashboard +(.*)", capsys.readouterr().out)[1]
    with dashboard_of(run.path) as of_the_command:
        for link in (of_the_run, of_the_command):
            episodes_link = link.replace("/?", "/api/episodes?")
            for url, expected in {link: 200, episodes_link: 200, episodes_link.partition("?")[0]: 401}.items():
                async with aiohttp.request("GET", url) as response:
                    assert response.status == expected


async def test_a_port_in_use_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(InputError, match=r"in use\. Set service"):
        async with Staged(tmp_path, service={"port": other.getsockname()[1]}).served():
            pass


async def test_clients_that_stall_hold_neither_files_nor_other_clients_nor_the_end(tmp_path):
    files = psutil.Process().num_fds
    async with Staged(tmp_path).served() as run:
        before = files()
        half_a_request = b"GET /hea"
        many_requests = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 200
        writers = []
        for sent in [half_a_request] * 298 + [many_requests] * 2:
            _, writer = await connect(run)
            writer.transport.pause_reading()
            writer.write(sent)
            writers.append(writer)
        assert (await run.get("/healthz"))["healthy"]
        assert files() - before - len(writers) < 140
    await until(lambda: files() < before + len(writers), 5)
    for writer in writers:
        writer.transport.abort()


async def test_while_the_disk_hangs_reads_queue_up_to_a_limit_and_commands_work(run, monkeypatch):
    answers = threading.Event()
    monkeypatch.setattr(episodes, "find", lambda *_: answers.wait(30))
    reads = [asyncio.ensure_future(code(run, "GET", "/api/episodes")) for _ in range(40)]
    await until(lambda: sum(read.done() for read in reads) == 8)
    assert await code(run, "POST", "/api/pause", headers={"Authorization": f"Bearer {run.token}"}) == 200
    answers.set()
    assert sorted(await asyncio.gather(*reads)) == [200] * 32 + [429] * 8


async def test_health_fails_without_progress_and_the_status_has_the_diagnosis(tmp_path):
    async with Staged(tmp_path, supervisor={"stall_timeout": 2}).served() as run:
        assert await code(run, "GET", "/healthz") == 200
        await until(lambda: run.folder.status["recent_warnings"])
        assert await code(run, "GET", "/healthz") == 503
        assert "No step has finished" in (await run.get("/api/status"))["recent_warnings"][0]["message"]
    assert not [handler for handler in logging.getLogger("grpo").handlers if "Warnings" in repr(handler)]


async def test_a_resumed_run_shows_nothing_of_the_steps_that_it_takes_again(tmp_path):
    async with Staged(tmp_path).served() as run:
        run.add_steps(8, reward=1.0)
    async with run.served(step=5):
        run.add_steps(2, reward=0.0)
        run.evaluate(0.25, name='a "set"\n')
        run.controls.pipeline = lambda: {"generating": 3}
        run.folder.update_status(warnings=[{"name": "entropy", "message": "It fell."}])
        assert (await run.get("/view"))["training"]["series"]["reward"] == [1] * 5 + [0] * 2
        async with run.client.get("/metrics") as response:
            families = list(text_string_to_metric_families(await response.text()))
    samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    expected = {
        ("grpo_step",): 7,
        ("grpo_reward",): 0,
        ("grpo_state", "running"): 1,
        ("grpo_warning", "entropy"): 1,
        ("grpo_eval_reward", 'a "set"\n'): 0.25,
        ("grpo_pipeline_groups", "generating"): 3,
        ("grpo_episodes_total", "trained"): 12,  # counters begin with the process
        ("grpo_episodes_total", "flat"): 4,
        ("grpo_tokens_total", "flat"): 12,
        ("grpo_reward_timeouts_total",): 0,
    }
    assert {key: samples.get(key) for key in expected} == expected
    assert all(family.documentation and family.type in ("gauge", "counter") for family in families)
