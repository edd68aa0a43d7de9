"""The page, in Chromium."""

import re
import shlex
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import chunkstore as cs
from tests.support import build
from tests.viewer.pages import MARKUP, mixed_store, serving

api = pytest.importorskip("playwright.sync_api")
expect = api.expect
pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")


@pytest.fixture(scope="module")
def browser():
    quiet = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    expect.set_options(timeout=30_000)
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def page(browser):
    faults = []
    with browser.new_page() as page:
        page.on("pageerror", faults.append)
        yield page
    assert faults == []


def enter(page, box, text):
    page.fill(box, text)
    page.press(box, "Enter")


def numbered(count=130):
    return [
        {"__key__": f"k{n}", "txt": f"A {'dog' if n % 2 else 'cat'} {n}", "cls": n % 10} for n in range(count)
    ]


def test_stored_text_stays_text_and_every_control_works(page):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    with serving(mixed_store()) as server:
        page.goto(server.url)
        expect(page.locator(".card")).to_have_count(60)
        expect(page.locator(".card img").first).to_have_js_property("naturalWidth", 40)
        expect(page.locator(".card").nth(1)).to_contain_text("Cannot")
        expect(page.locator(".card").nth(2)).to_contain_text(MARKUP)
        enter(page, "#find-text", "k100")
        expect(page.locator("#sample-fields")).to_contain_text(MARKUP)
        expect(page.locator("#sample-fields")).to_contain_text("float32")
        expect(page.locator("#sample-fields audio")).to_have_count(1)
        assert page.locator("b:text-is('bold'), img[src=x]").count() == 0
        page.keyboard.press("Escape")
        expect(page).to_have_url(re.compile("#version=2&start=60$"))
        page.click("#next")
        expect(page.locator(".card")).to_have_count(9)
        page.click("#version")
        page.locator("#version-list a").last.click()
        expect(page.locator(".card")).to_have_count(10)
        page.select_option("#view", "three")
        expect(page.locator(".card")).to_have_count(3)
        expect(page.locator("#fields-title")).to_contain_text("whole dataset (129 samples)")
    assert page.title() != "owned"
    assert all(url.startswith((server.url, "data:")) for url in asked)


@pytest.mark.slow
def test_the_filter_box_takes_a_condition_words_or_a_label(page):
    pytest.importorskip("duckdb")
    build(store := cs.MemoryStorage(), numbered())
    with serving(store) as server:
        page.goto(server.url)
        page.locator(".label").nth(3).click()
        expect(page.locator("#status")).to_contain_text("13 of 130 samples match")
        expect(page.locator(".id").nth(1)).to_have_text("k13")
        enter(page, "#filter-text", "DOG")
        expect(page.locator("#status")).to_contain_text("13 of 130 samples match all these words")
        page.click("#status .chip:has-text('cls: 3')")
        expect(page.locator("#status")).to_contain_text("65 of 130 samples match all these words")
        page.keyboard.press("ArrowRight")
        expect(page.locator(".card")).to_have_count(5)
        page.reload()
        expect(page.locator(".id")).to_have_text(["k121", "k123", "k125", "k127", "k129"])
        enter(page, "#filter-text", "clss = 3")
        expect(page.locator("#notice")).to_contain_text("Did you mean cls?")
        expect(page.locator("body")).not_to_have_class("busy")
        expect(page.locator(".card")).to_have_count(5)
        expect(page.locator("#filter-text")).to_have_value("clss = 3")
        page.click("#status a:text-is('Clear')")
        expect(page.locator(".card")).to_have_count(60)
        enter(page, "#filter-text", "txt in a frame")
        page.click("#notice a:text-is('Search for these words')")
        expect(page.locator("#status")).to_contain_text("0 of 130 samples match all these words")


@pytest.mark.slow
def test_a_filter_that_failed_can_be_tried_again(page):
    build(store := cs.MemoryStorage(), numbered())
    with serving(store) as server:
        page.goto(server.url)
        expect(page.locator(".card")).to_have_count(60)
        page.route("**/api/filter?*", lambda route: route.abort(), times=1)
        enter(page, "#filter-text", "dog")
        expect(page.locator("#notice")).to_contain_text("does not answer")
        enter(page, "#filter-text", "dog")
        expect(page.locator("#status")).to_contain_text("65 of 130")


@pytest.mark.slow
def test_a_slow_filter_can_be_left(page):
    pytest.importorskip("duckdb")
    build(store := cs.MemoryStorage(), numbered())
    with serving(store) as server:
        page.goto(server.url)
        enter(page, "#filter-text", "cls < (SELECT sum(hash(range)) FROM range(1000000000000))")
        page.click("#status a:text-is('Cancel')")
        expect(page.locator("body")).not_to_have_class("busy")
        expect(page.locator(".card")).to_have_count(60)
        expect(page.locator("#filter-text")).to_have_value("")


@pytest.mark.slow
def test_no_key_press_is_lost_while_a_page_is_on_its_way(page):
    build(store := cs.MemoryStorage(), numbered())
    with serving(store) as server:
        page.goto(server.url)
        expect(page.locator(".card")).to_have_count(60)
        page.evaluate(
            "keys => keys.forEach(key => "
            "document.body.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true})))",
            ["ArrowRight"] * 3,
        )
        expect(page.locator("#range")).to_have_text("120\N{EN DASH}129 of 130")


def test_a_samples_address_outlasts_a_delete(page):
    build(store := cs.MemoryStorage(), numbered())
    with serving(store) as server:
        page.goto(server.url + "#start=60&sample=99")
        expect(page.locator("#sample-id")).to_have_text("k99")
        page.keyboard.press("ArrowRight")
        expect(page.locator("#sample-id")).to_have_text("k100")
        with cs.edit(store) as writer:
            writer.delete(range(50))
        page.reload()
        expect(page.locator("#sample-position")).to_have_text("#100")
        expect(page.locator("#newer")).to_contain_text("This is version 1. There is a newer one.")
        page.goto(page.url.replace("version=1", "version=2"))
        expect(page.locator("#sample-position")).to_have_text("#50")
        expect(page.locator("#sample-id")).to_have_text("k100")
        with cs.edit(store) as writer:
            writer.delete("k100")
        page.goto(page.url.replace("version=2", "version=3"))
        expect(page.locator("#notice")).to_have_text("No sample has the id 'k100'.")
        expect(page.locator(".card")).to_have_count(60)


def test_splits_have_names_and_a_view_that_is_gone_has_a_way_back(page, tmp_path):
    for split in ("test", "train", "val"):
        build(tmp_path / "pets", numbered(), split=split)
    with serving(tmp_path / "pets") as server:
        page.goto(server.url + "#view=gone")
        page.click("#notice a")
        expect(page.locator("#name")).to_have_text("pets · train")
        page.select_option("#split", "test")
        expect(page).to_have_title("pets · test · chunkstore")
        expect(page.locator("body")).not_to_have_class("busy")
        page.press("#split", "ArrowRight")
        expect(page.locator("#range")).to_have_text("60\N{EN DASH}119 of 130")
        expect(page.locator("#split")).to_have_value("test")


def test_a_narrow_window_shows_samples_first_and_the_end_of_a_long_id(page, tmp_path):
    build(
        store := tmp_path / "data",
        [{"__key__": "folder/" * 60 + "end", "emb": np.arange(100), "txt": "words"}],
    )
    page.set_viewport_size({"width": 390, "height": 800})
    with serving(store) as server:
        page.goto(server.url)
        assert page.locator(".card").bounding_box()["y"] < 400
        box = page.locator(".id").bounding_box()
        text = page.locator(".id bdi").bounding_box()
        assert text["x"] + text["width"] == pytest.approx(box["x"] + box["width"], abs=2)
        expect(page.locator(".id")).to_contain_text("folder/end")
        page.click("#about > summary")
        page.select_option("#caption", "emb")
        expect(page.locator(".caption")).to_contain_text("int64[100]")
        page.click(".card a")
        page.click("text=Show all 100 values")
        expect(page.locator("pre.array")).to_contain_text("50")


@pytest.mark.slow
def test_a_silent_store_gets_a_notice(page):
    answer = threading.Event()

    class Silent(cs.MemoryStorage):
        def read(self, *arguments):
            answer.wait()
            return super().read(*arguments)

    answer.set()
    build(store := Silent(), numbered(3))
    answer.clear()
    with serving(store) as server:
        page.goto(server.url)
        expect(page.locator("#status")).to_contain_text("Still waiting for the store")
        answer.set()
        expect(page.locator(".card")).to_have_count(3)
        expect(page.locator("#status")).to_be_hidden()


@pytest.mark.parametrize(
    "width", [1400, pytest.param(780, marks=pytest.mark.slow), pytest.param(390, marks=pytest.mark.slow)]
)
def test_bad_samples_are_found_marked_and_deleted(page, tmp_path, width):
    samples = [
        {
            "__key__": f"{n:04}",
            "txt": f"一只猫 {n}",
            "json": b'{"score": %d, "lang": "%s"}' % (n, b"de" if n % 2 else b"en"),
        }
        for n in range(200)
    ]
    samples[7]["json"] = b'{"score": '
    del samples[9]["json"]
    samples[198]["__key__"] = "50% é\udcff " + MARKUP
    build(url := tmp_path / "my data", samples)
    page.set_viewport_size({"width": width, "height": 800})

    def download_and_run(button, command):
        with page.expect_download() as started:
            page.click(button)
        started.value.save_as(tmp_path / started.value.suggested_filename)
        words = shlex.split(page.inner_text(command))
        subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, check=True)

    with serving(url) as server:
        page.goto(server.url)
        expect(page.locator(".card")).to_have_count(60)
        enter(page, "#overview-column", "json.lang")
        expect(page.locator(".value bdi")).to_have_text(["en", "de", "missing", "unreadable"])
        page.click(".value >> nth=0")
        expect(page.locator("#status")).to_contain_text("100 of 200 samples match")
        expect(page.locator("#overview .basis")).to_have_text("All 100 samples")
        expect(page.locator(".card .heading .muted")).to_have_count(0)
        enter(page, "#sort", "json.score")
        page.click("#direction")
        expect(page.locator(".card .shown").first).to_have_text("json.score 198")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        page.click(".card .mark >> nth=0")
        page.click(".card .mark >> nth=2", modifiers=["Shift"])
        page.click("#next-below")
        expect(page.locator(".card")).to_have_count(40)
        for key in "jjx":
            page.keyboard.press(key)
        page.keyboard.press("Enter")
        expect(page.locator("#sample-mark")).to_be_checked()
        page.keyboard.press("ArrowRight")
        expect(page.locator("#sample-id")).to_have_text("0074")
        page.keyboard.press("x")
        page.keyboard.press("Escape")
        expect(page).to_have_url(re.compile("start=60"))
        page.reload()
        expect(page.locator(".card .mark:checked")).to_have_count(2)
        page.click("#marked:text-is('5 marked')")
        download_and_run("#download-listed", "#save-command")
        download_and_run("#download-marked", "#delete-command")
        page.reload()
        expect(page.locator(".card .mark:checked")).to_have_count(2)
        page.click("#newer a")
        expect(page.locator("#status")).to_contain_text("95 of 195 samples match")
    assert len(cs.open(url, view="chosen")) == 100
    removed = cs.diff(cs.open(url, version=1), cs.open(url)).removed
    assert removed == [samples[n]["__key__"] for n in (74, 76, 194, 196, 198)]
    assert page.title() != "owned"


@pytest.mark.slow
def test_marks_stay_with_their_samples_through_commits(page, tmp_path):
    build(url := tmp_path / "data", numbered(6))

    def download():
        page.click("#marked")
        with page.expect_download() as started:
            page.click("#download-marked")
        return started.value.path().read_text().split()

    with serving(url) as server:
        page.goto(server.url)
        for place in (1, 2, 3):
            page.click(f".card .mark >> nth={place}")
        with cs.edit(url) as writer:
            writer.delete(["k1", "k2"])
            writer.append({"__key__": "k2", "txt": "another sample"})
        assert download() == ["k1", "k2", "k3"]
        expect(page.locator("#delete-obstacle")).to_contain_text("Version 2 no longer has 2 of these")
        expect(page.locator("#delete-command")).to_be_hidden()
        page.click("#delete-obstacle a")
        expect(page.locator("#marked")).to_have_text("1 marked")
        expect(page.locator(".card:has(.mark:checked) .id")).to_have_text(["k3"])
        assert download() == ["k3"]
        expect(page.locator("#delete-command")).to_contain_text("--ids marked-")

        shutil.rmtree(url)
        build(url, numbered(9))
        page.goto(server.url)
        expect(page.locator(".card")).to_have_count(9)
        expect(page.locator("#marked")).to_have_text("0 marked")


@pytest.mark.slow
def test_a_key_keeps_its_last_space_and_x_marks_the_card_under_the_pointer(page):
    build(store := cs.MemoryStorage(), [{"json": b'{"width ": 5}'}] * 3)
    with serving(store) as server:
        page.goto(server.url)
        expect(page.locator("#columns option[value='json.width ']")).to_have_count(1)
        enter(page, "#overview-column", "json.width ")
        expect(page.locator(".value bdi")).to_have_text(["5", "missing"])
        page.click(".card .mark >> nth=0")
        page.hover(".card >> nth=2")
        page.keyboard.press("x")
        assert [box.is_checked() for box in page.locator(".card .mark").all()] == [True, False, True]


def test_a_grids_address_outlasts_a_delete_and_a_long_page_ends_with_a_pager(page):
    build(store := cs.MemoryStorage(), numbered())
    page.set_viewport_size({"width": 768, "height": 800})
    with serving(store) as server:
        page.goto(server.url)
        page.click("#pager-below >> text=Next")
        first = page.locator(".card").first
        expect(first.locator(".id")).to_have_text("k60")
        assert first.bounding_box()["y"] < 400
        assert page.evaluate("document.documentElement.scrollWidth") <= 768
        with cs.edit(store) as writer:
            writer.delete(range(50))
        page.reload()
        expect(page.locator("#newer")).to_contain_text("There is a newer one.")
        expect(first.locator(".id")).to_have_text("k60")
        expect(first.locator(".heading")).to_contain_text("#60")
        enter(page, "#filter-text", "__key__ = 'k70'")
        expect(page.locator(".card .heading")).to_have_text(["k70"])
