"""The HTML page, in Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.answers.jobs import HOSTILE
from tests.archive import synthetic
from tests.archive.helpers import command
from tests.support import require_program


@pytest.fixture(scope="module")
def browser():
    path = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser, tmp_path):
    page, trouble = browser.new_page(viewport={"width": 1400, "height": 900}, offline=True), []
    page.on("pageerror", trouble.append)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))

    def show(archive):
        assert command("export", archive, "-o", tmp_path / "page.html").code == 0
        page.goto((tmp_path / "page.html").as_uri())
        page.wait_for_selector("body[data-ready]")
        return page

    yield show
    page.close()
    assert trouble == []


def first_row(page):
    return page.locator("#functions tr").first


def drag(page, start, end):
    box = page.locator("#overlay").bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 10)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 10, steps=3)
    page.mouse.up()


def test_one_click_selects_the_idle_time(show, job):
    page = show(job)
    expect(page.locator("#figures")).to_contain_text("1,980")
    expect(page.locator("#verdicts")).to_contain_text("decode < load < main")
    for phase, name in (("GPU idle", "decode"), ("GPU busy", "launch")):
        page.get_by_role("button", name=phase).click()
        expect(first_row(page)).to_contain_text(name)
        expect(first_row(page).locator("td").first).to_contain_text("100")


def test_dragging_searching_and_zooming(show, job):
    page = show(job)
    drag(page, 0.633, 0.647)  # from 12.66 s to 12.94 s, while the GPU works
    expect(first_row(page)).to_contain_text("launch")
    page.get_by_role("button", name="Reset").click()
    expect(first_row(page)).to_contain_text("decode")
    page.fill("#search", "launch")
    expect(page.locator("#matched")).to_have_text("39.4% matches")
    page.locator("#flame").click(position={"x": 20, "y": 30})
    expect(page.locator("#focus")).to_contain_text("Esc zooms out")


def test_python_functions_are_rows(show, in_python):
    page = show(in_python)
    assert "pack.py" in page.title() and "_PyEval" not in (rows := page.inner_text("table")) and "squeeze" in rows


def test_light_and_dark(show, job):
    page, colour = show(job), "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.click("#theme")
    assert page.evaluate(colour) != light


def test_hostile_names_stay_text(show, hostile):
    page = show(hostile)
    for row in page.locator("#functions tr").all():
        row.hover()
    expect(page.locator("#functions")).to_contain_text(HOSTILE[0][:8])
    assert page.evaluate("document.body.dataset.hacked") is None and page.locator("img").count() == 0


@pytest.mark.slow
def test_an_hour_of_64_threads(show, tmp_path):
    synthetic.write(tmp_path / "hour", synthetic.busy(3600, 64 * 4, threads=64, stacks=5000, everything=True))
    page = show(tmp_path / "hour")
    whole = page.inner_text("#total")
    drag(page, 0.2, 0.4)
    expect(page.locator("#total")).not_to_have_text(whole)
    assert (tmp_path / "page.html").stat().st_size < 20 << 20
