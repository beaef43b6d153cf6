"""Starts and stops the services of a live run: the HTTP server, the command mailbox and the metric sinks."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

from grpo.config import ServiceConfig
from grpo.monitor.console import ONLY_ON_THE_CONSOLE
from grpo.service import page
from grpo.service.controls import COMMANDS, Controls
from grpo.service.listener import answering, listen, url_of
from grpo.service.live import Live, RunInfo
from grpo.service.routes import Routes
from grpo.service.sinks import feeding_sinks
from grpo.storage.mailbox import POLL_SECONDS, Mailbox
from grpo.storage.run_folder import RunFolder
from grpo.storage.secret import link_query, run_token
from grpo.supervisor import Supervisor, Thread

log = logging.getLogger(__name__)

_CANT_LISTEN = "service: {}. Set service.host to an address of this machine, and service.port to a free port, or to 0."


@contextlib.asynccontextmanager
async def serving(
    config: ServiceConfig, info: RunInfo, supervisor: Supervisor, folder: RunFolder, controls: Controls
) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        # Two threads, so that no reader can delay a command.
        reading = await stack.enter_async_context(Thread("dashboard"))
        mail = await stack.enter_async_context(Thread("mailbox"))
        live = Live(info, supervisor, folder, controls, reading)
        logging.getLogger("grpo").addHandler(live.warnings)
        stack.callback(logging.getLogger("grpo").removeHandler, live.warnings)
        await stack.enter_async_context(feeding_sinks(config, info.settings, supervisor, folder))

        token = await mail.call(run_token, folder.path)
        last_port = urlsplit(folder.previous_status.get("url") or "").port
        listener = stack.enter_context(await mail.call(listen, config.host, config.port, last_port, _CANT_LISTEN))
        await mail.call(page.dashboard)  # which caches the page, so that no request reads files on the event loop
        await stack.enter_async_context(answering(Routes(live).table(), listener, config.host, token))
        stack.callback(live.closed.set)

        url = url_of(config.host, listener)
        start_id = secrets.token_hex(8)
        mailbox = Mailbox(folder.paths, token, start_id)
        await mail.call(mailbox.clear)
        await mail.call(folder.update_status, url=url, start_id=start_id)
        await stack.enter_async_context(
            supervisor.service("service", live.follow(), _poll_mailbox(info, live, mailbox, mail))
        )
        log.info("The dashboard is at %s", url, extra={ONLY_ON_THE_CONSOLE: link_query(token)})
        yield


async def _poll_mailbox(info: RunInfo, live: Live, mailbox: Mailbox, thread: Thread) -> None:
    """Answers commands from the mailbox and copies recent warnings to status.json, for the command line."""
    warned = False
    while True:
        await asyncio.sleep(POLL_SECONDS)
        try:
            for name, command in await thread.call(mailbox.take):
                reply: dict[str, Any] = {"error": "it began again, or its token has changed. Try again."}
                if command in COMMANDS and command != "eval":
                    live.controls.request(command)
                    reply = {"step": live.folder.status["step"], "seconds": info.longest_command_seconds}
                await thread.call(mailbox.reply, name, reply)
            if live.warnings.last != live.folder.status["recent_warnings"]:
                await thread.call(live.folder.update_status, recent_warnings=live.warnings.last)
        except OSError as error:
            if not warned:
                log.warning("Commands such as `grpo stop` may not reach this run: %s", error)
            warned = True
