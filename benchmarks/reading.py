"""Reading made-up archives, which the real writer wrote."""

import shutil
import time

from tests.archive import synthetic


def timed(bench, name, *arguments):
    for _ in bench.rounds:
        cost, wall_s = bench.hrrd(*arguments)
        bench.note(f"{name}: s", wall_s)
        bench.note(f"{name}: MB", cost.peak_mb)


def start_up(bench):
    """hrrd --help"""
    for _ in range(3 * len(bench.rounds)):
        bench.note("ms", 1e3 * bench.hrrd("--help")[1])


def listing(bench):
    """archive ls"""
    batches = list(synthetic.busy(1, 5, stacks=4))
    for count in (2000, 20_000):
        for pid in range(1, count + 1):
            synthetic.write(bench.folder / str(count), batches, synthetic.process(pid))
        timed(bench, f"{count} processes", "archive", "ls", count)


def a_long_life(bench):
    """report, on a process with two busy threads at 19 Hz"""
    for hours in (2.4, 24):
        synthetic.write(bench.folder / f"{hours}", synthetic.busy(round(hours * 3600), 38, stacks=2000))
        timed(bench, f"all of {hours} hours", "report", hours)
    timed(bench, "one minute of 24 hours", "report", 24, "--last", "1m")


def page(bench):
    """an hour of 64 threads at 19 Hz, in Chromium"""
    synthetic.write(bench.folder / "hour", synthetic.busy(3600, 64 * 19, threads=64, stacks=5000, everything=True))
    cost, wall_s = bench.hrrd("export", "hour", "-o", "page.html")
    for name, value in (
        ("s", wall_s),
        ("MB of memory", cost.peak_mb),
        ("MB of file", (bench.folder / "page.html").stat().st_size / 1e6),
    ):
        bench.note(f"export: {name}", value)
    redraw = """async button => {
        const start = performance.now();
        button.click();
        await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
        return performance.now() - start;
    }"""
    from playwright.sync_api import sync_playwright  # which no other benchmark needs

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started_s = time.monotonic()
        tab.goto((bench.folder / "page.html").as_uri())
        tab.wait_for_selector("body[data-ready]")
        bench.note("loading: s", time.monotonic() - started_s)
        for phase in ("idle", "busy", "all") * len(bench.rounds):
            bench.note("a new selection: ms", tab.locator(f"[data-phase={phase}]").evaluate(redraw))


ALL = (start_up, listing, a_long_life, page)
