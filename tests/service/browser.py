"""A page in the Chromium on PATH."""

import contextlib
import re
import shutil

from playwright.async_api import async_playwright, expect

from tests.support.project import leave_out

expect.set_options(timeout=30_000)
# What the console says of a server that has ended. Which of Chromium's network errors it names depends on the moment.
GONE = "Failed to load resource: net::ERR_"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.asynccontextmanager
async def chromium():
    program = shutil.which("chromium")
    if not program:
        leave_out("no chromium on PATH: install it, on Debian with `apt-get install chromium`")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=[*_QUIET, "--disable-sync"]) as browser,
    ):
        yield browser


@contextlib.asynccontextmanager
async def opened(browser, url, failing="", **options):
    """Fails if the console shows an error other than `failing`, or the page asks for anything from elsewhere."""
    page = await browser.new_page(**options)
    own_url = re.split("[?#]", url)[0]
    problems = []

    def requested(request):
        if not request.url.removeprefix("blob:").startswith(own_url):
            problems.append(request.url)

    def logged(message):
        if message.type in ("error", "warning") and not (failing and re.search(failing, message.text)):
            problems.append(message.text)

    page.on("console", logged)
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("request", requested)
    try:
        await page.goto(url)
        yield page
    finally:
        await page.close()
        assert problems == [], problems


def chart(page, title):
    return page.locator(".chart", has=page.get_by_role("heading", name=title, exact=True))


COUNT_BLUE_PIXELS = """canvas => {
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);  // reading one canvas twice draws a warning in the console
    const {data} = copy.getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((red, i) => i % 4 == 0 && data[i + 3] > 200 && data[i + 2] > red + 100).length;
}"""


async def drawn(page, title="Reward"):
    """Returns the last step in a chart's legend, and how many of its canvas's pixels have the first curve's colour."""
    pixels = await chart(page, title).locator("canvas").evaluate(COUNT_BLUE_PIXELS)
    legend = await chart(page, title).locator(".step").inner_text()
    step = int(legend.removeprefix("step ").replace(",", ""))
    return step, pixels


async def press(page, name):
    await page.get_by_role("button", name=name, exact=True).first.click()


async def spot(page, title, step, steps=30, height=0.5):
    plot = chart(page, title).locator(".overlay")
    await plot.scroll_into_view_if_needed()
    box = await plot.bounding_box()
    return box["x"] + box["width"] * step / steps, box["y"] + box["height"] * height


# WCAG's contrast of each text against the backgrounds under it, which a canvas mixes.
FAINT_TEXTS = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const paint = (colour, alpha = 1) => {
        Object.assign(canvas, {fillStyle: colour, globalAlpha: alpha}).fillRect(0, 0, 1, 1);
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((c) => ((c / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const styles = (element) => (element ? [...styles(element.parentElement), getComputedStyle(element)] : []);
    return [...document.querySelectorAll("body *")].filter((element) => {
        if (!element.checkVisibility() || ![...element.childNodes].some((node) => node.data?.trim())) return false;
        const all = styles(element), back = all.map((style) => paint(style.backgroundColor)).at(-1);
        const ratio = back / paint(all.at(-1).color, all.reduce((alpha, style) => alpha * style.opacity, 1));
        return Math.max(ratio, 1 / ratio) < 4.5;
    }).map((element) => element.outerHTML);
}"""
