import asyncio
from collections import Counter
from types import SimpleNamespace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer, unused_port

from grpo.http_client import HttpClient, HttpError, Unavailable, Unreachable, retrying

KEY = "s3cret"


@pytest.fixture
async def server():
    """It answers as the first part of the path says, and plays a proxy too."""
    seen = []

    async def answer(request):
        seen.append(request)
        match request.path.split("/")[1:]:
            case ["status", code]:
                return web.Response(status=int(code), text=f"for {request.headers.get('Authorization')}")
            case ["silent", _]:
                await asyncio.Event().wait()
            case ["slow"]:
                await asyncio.sleep(0.1)
            case ["garbled", _]:
                request.transport.write(b"no HTTP\r\n\r\n")
            case ["large"]:
                return web.Response(body=bytes(101))
            case ["moved"]:
                raise web.HTTPFound("/here")
            case ["circle"]:
                raise web.HTTPFound("/circle")
        return web.Response(text=request.raw_path)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    async with TestServer(app, host="127.0.0.1") as running:
        yield SimpleNamespace(url=f"http://127.0.0.1:{running.port}", seen=seen)


async def get(url, seconds=60, **options):
    async with HttpClient(most_bytes=100, key=KEY, **options) as http:
        return await http.call("GET", url, name="it", seconds=seconds)


@pytest.mark.parametrize(
    ("path", "kind", "cause"),
    [
        ("/status/429", Unavailable, "answered 429: for Bearer [the key]"),
        ("/status/503", Unavailable, "answered 503"),
        ("/status/401", HttpError, "answered 401"),
        ("/moved", HttpError, "answered 302"),
        ("/large", HttpError, "over the limit"),
        (f"/garbled/{KEY}x", Unavailable, "gave no answer"),
    ],
)
async def test_an_error_says_whether_to_try_again_and_holds_no_secret(server, path, kind, cause):
    with pytest.raises(HttpError) as caught:
        await get(server.url + path)
    assert type(caught.value) is kind
    assert cause in str(caught.value)
    assert KEY not in str(caught.value)
    assert server.url not in str(caught.value)


async def test_silence_a_closed_port_and_a_malformed_url_are_told_apart(server):
    with pytest.raises(Unavailable, match=r"^it gave no answer in 0.1 s$"):
        await get(f"{server.url}/silent/hook", seconds=0.1)
    with pytest.raises(Unreachable):
        await get(f"http://127.0.0.1:{unused_port()}/hook")
    with pytest.raises(HttpError, match=r"^it has a malformed URL( or key)?$"):
        await get("http://127.0.0.1:port/hook")


async def test_the_wait_for_a_turn_is_no_part_of_a_requests_time(server):
    async with HttpClient(most_bytes=100, at_once=1) as http:
        calls = [http.call("GET", f"{server.url}/slow", name="it", seconds=1.5) for _ in range(16)]
        assert await asyncio.gather(*calls) == [b"/slow"] * 16


async def test_a_download_follows_redirects_without_the_key_and_keeps_a_signature_as_it_is(server):
    async with HttpClient(most_bytes=100, key=KEY) as http:
        assert await http.download(f"{server.url}/moved", name="it", seconds=60) == b"/here"
        assert await http.download(f"{server.url}/a?sig=%7E%2F", name="it", seconds=60) == b"/a?sig=%7E%2F"
        with pytest.raises(HttpError, match="redirects over 10 times"):
            await http.download(f"{server.url}/circle", name="it", seconds=60)
    assert not any("Authorization" in request.headers for request in server.seen)


async def test_a_proxy_is_used_unless_the_request_is_local_direct_or_exempt(server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.url)
    monkeypatch.setenv("no_proxy", "")
    assert await get(f"{server.url}/a") == b"/a"
    monkeypatch.setattr("grpo.http_client.is_loopback", lambda _: False)  # tests connect to nothing else
    assert await get(f"{server.url}/a") == f"{server.url}/a".encode()  # a proxy is told the whole URL
    assert await get(f"{server.url}/a", direct=True) == b"/a"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert await get(f"{server.url}/a") == b"/a"


async def test_only_what_may_pass_is_tried_again_until_the_pauses_add_up(server):
    for code in (503, 400):
        with pytest.raises(HttpError, match=f"answered {code}"):
            await retrying(0.7)(get, f"{server.url}/status/{code}")
    assert Counter(request.path for request in server.seen) == {"/status/503": 3, "/status/400": 1}
