import json
import os
import shutil

import pytest

from rota.monitoring.html import render_comparison, render_report
from tests.monitoring.folders import HOSTILE, byte_tokenizer, episode, lines, result, rollout, write_run

pytestmark = pytest.mark.browser

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync"""


@pytest.fixture(scope="module")
def browser():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium or not (chromedriver := shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on the PATH")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in *FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as driver:  # given a path, it fetches none
        yield driver


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    tokenizer = byte_tokenizer()
    shaded = rollout(tokenizer.encode_bare("abc"), advantages=[2, 0, -2], values=[0, 1, 0.5], kl=[-1, 0, 1], reward=2)
    hostile = rollout(tokenizer.encode_bare(HOSTILE), instruction=HOSTILE, label=HOSTILE)
    hostile["reward_parts"] = {HOSTILE: 1, "model": 0}
    before, after = ([result(HOSTILE, predict, output=HOSTILE, label=HOSTILE)] for predict in (HOSTILE, "7"))
    folder = write_run(
        tmp_path_factory.mktemp("run"),
        lines(seconds=[{HOSTILE: 1}] * 2, phase_memory_mb=[{"update_critic": 12000}] * 2, truncated_fraction=[1, 1]),
        {0: before, 2: after},
        {2: [shaded, hostile]},
        actor_ckpt_dir="</title><script>document.title = 'ran'</script>",
        system_prompt=HOSTILE + "x" * 200,
    )
    (page := folder / "report.html").write_text(render_report(folder, tokenizer), encoding="utf-8")
    return page.as_uri()


@pytest.fixture
def page(browser, address):
    browser.get_log("performance")  # reading empties it
    browser.get(address)
    return browser


def each(page, selector, expression):
    return page.execute_script(f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})", selector)


def backgrounds(page, selector):
    colours = each(page, selector, r"getComputedStyle(e).backgroundColor.match(/[\d.]+/g)")
    return [[float(part) for part in colour] for colour in colours]


def test_model_and_user_text_stays_text(page):
    assert page.title == "</title><script>document.title = 'ran'</script> · Rota"
    assert each(page, "script, img, #injected", "e.outerHTML") == []
    assert each(page, ".tokens", "e.textContent") == ["abc", HOSTILE]
    assert each(page, "#gained .text", "e.textContent") == [HOSTILE] * 3


def test_nothing_is_requested_or_refused(page, address):
    events = [json.loads(entry["message"])["message"] for entry in page.get_log("performance")]
    requests = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    assert [request["request"]["url"] for request in requests if request["documentURL"] == address] == [address]
    assert page.get_log("browser") == []


def test_the_policy_would_stop_a_script_that_got_in(page):
    page.execute_script(
        "const s = document.createElement('script'); s.text = 'window.ran = true'; document.body.append(s)"
    )
    assert page.execute_script("return window.ran") is None
    assert "Content Security Policy" in page.get_log("browser")[0]["message"]


def test_the_switch_changes_what_the_colours_show(page):
    def choose(name):
        page.find_element("xpath", f"//label[text()='{name}']").click()
        assert sum(each(page, ".legend", "e.checkVisibility()")) == 1
        return backgrounds(page, ".tokens span")[:3]

    def hues(colours):
        return ["blue" if blue > red else "orange" if red > blue else "grey" for red, _, blue, _ in colours]

    assert hues(backgrounds(page, ".tokens span")[:3]) == ["blue", "grey", "orange"]
    assert hues(choose("KL")) == ["orange", "grey", "blue"]
    low, high, middle = (colour[3] for colour in choose("Value"))
    assert low < middle < high
    assert hues(choose("Advantage")) == ["blue", "grey", "orange"]


def test_a_groups_episodes_stand_side_by_side_and_turn_by_turn(browser, tmp_path):
    alike = [episode(["x"], ["y"], group=0)] * 2
    group = [episode(["a", "b"], [HOSTILE, "won"], group=1, reward=2), episode(["c"] * 20, ["no"] * 20, group=1)]
    folder = write_run(tmp_path, lines(turns=[2]), rollouts={1: [*alike, *group]})
    (folder / "report.html").write_text(render_report(folder, byte_tokenizer()), encoding="utf-8")
    browser.get((folder / "report.html").as_uri())
    (left, top), (right, other_top) = each(browser, ".group .card", "[e.offsetLeft, e.offsetTop]")
    assert (left < right, top) == (True, other_top)
    first = ".group .card:first-child"
    assert each(browser, f"{first} .turn .text", "e.lastChild.textContent") == ["a", HOSTILE, "b", "won"]
    assert each(browser, f"{first} .tokens span", "e.title") == ["advantage 1.000", "advantage 2.000"]
    assert backgrounds(browser, ".observation")[0] != backgrounds(browser, ".group .card")[0]
    assert each(browser, ".group .muted", "e.textContent") == ["4 more turns"]
    assert each(browser, "script, img", "e.outerHTML") == []


def test_it_fits_a_phone_in_light_and_dark(page):
    size = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    page.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    each(page, "details", "e.open = true")
    assert each(page, "html", "e.scrollWidth - e.clientWidth") == [0]
    for scheme, is_dark in ("dark", True), ("light", False):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        page.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
        assert (max(backgrounds(page, "body")[0]) < 128) == is_dark
    page.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_each_run_keeps_its_colour_in_a_comparison_and_its_text_stays_text(browser, tmp_path):
    name = '<img src=x onerror="document.title = 1">'
    before, after = ([result(HOSTILE, predict, output=HOSTILE)] for predict in ("8", "7"))
    runs = [
        write_run(tmp_path / "first", lines(kl=[None, None]), {2: before}, system_prompt=HOSTILE),
        write_run(tmp_path / name, lines(kl=[0, 1]), {2: after}, system_prompt="x" * 150),
        write_run(tmp_path / "third", lines(kl=[0, 2]), {2: before}, system_prompt=None),
    ]
    (page := tmp_path / "comparison.html").write_text(render_comparison(runs), encoding="utf-8")
    browser.get_log("browser")
    browser.get(page.as_uri())
    assert browser.title == "3 runs compared · Rota"
    assert each(browser, "script, img, #injected", "e.outerHTML") == browser.get_log("browser") == []
    assert each(browser, "#runs .key", "e.textContent") == ["first", name, "third"]
    assert each(browser, "#differences td", "e.textContent") == ["system_prompt", HOSTILE, "x" * 150, "\u2013"]
    assert each(browser, "#run-1-gained .text", "e.textContent") == [HOSTILE] * 3

    colours = each(browser, "#runs .key", "getComputedStyle(e).color")
    assert len(set(colours)) == 3
    assert each(browser, "svg[aria-label^='Reward by round'] polyline", "getComputedStyle(e).stroke") == colours
    kl_lines = "svg[aria-label^='KL by round'] polyline"
    assert each(browser, kl_lines, "getComputedStyle(e).stroke") == colours[1:]  # the first run has no KL
    to_one, to_two = each(browser, kl_lines, "e.getBBox().height")
    assert to_two == pytest.approx(2 * to_one, abs=0.2)

    size = {"width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    assert each(browser, "html", "e.scrollWidth - e.clientWidth") == [0]
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
