"""The display of rows and screens in Chromium: narrow screens, contrast, column names and scripts."""

import numpy as np
import pytest
from cli_tools import IS_RARE, N_ROWS, write_csv
from playwright.sync_api import expect

import gpu_sampling as gs

pytestmark = pytest.mark.browser

SCREENS = {
    "start": ".columns",
    "label": "#row",
    "audit": "[name=size]",
    "history": "#history",
    "results": ".results",
}
LONG_PREFIX = "How satisfied were you with the following aspect of your most recent visit"

# Returns the visible texts whose WCAG contrast with their composited background is below 4.5:1.
FIND_LOW_CONTRAST_SCRIPT = """() => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const paintColor = (color) => {
    canvas.fillStyle = color;
    canvas.fillRect(0, 0, 1, 1);
    return [0.2126, 0.7152, 0.0722].reduce((sum, weight, index) => {
      const value = canvas.getImageData(0, 0, 1, 1).data[index] / 255;
      return sum + weight * (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
    }, 0.05);
  };
  const paintBackground = (element) => {
    if (element.parentElement) paintBackground(element.parentElement);
    return paintColor(getComputedStyle(element).backgroundColor);
  };
  return [...document.querySelectorAll("#view *")].flatMap((element) => {
    const texts = [...element.childNodes].filter((node) => node.nodeType === Node.TEXT_NODE);
    const text = element.placeholder || texts.map((node) => node.data).join("").trim();
    if (!text || !element.checkVisibility()) return [];
    const style = getComputedStyle(element, element.placeholder ? "::placeholder" : null);
    const color = element instanceof SVGElement ? style.fill : style.color;
    const ratio = paintBackground(element) / paintColor(color);
    return Math.max(ratio, 1 / ratio) < 4.5 ? [text] : [];
  });
}"""


@pytest.fixture
def page(working_directory, serve_job, open_tab):
    """A job with a dispute, on a row with an outlier."""
    job = gs.Job("parts.csv", directory="job", random_state=0)
    job.learn(range(100), IS_RARE[:100], by="Ada")
    job.learn([7], [0], by="Bo")
    return open_tab(f"{serve_job()}#row/7")


def iter_screens(page):
    page.wait_for_selector(".outliers")
    yield "row"
    for name, selector in SCREENS.items():
        page.locator(f'nav [href="#{name}"]').click()
        page.wait_for_selector(selector)
        yield name


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_text_has_sufficient_contrast(page, color_scheme):
    page.emulate_media(color_scheme=color_scheme)
    for screen in iter_screens(page):
        assert not page.evaluate(FIND_LOW_CONTRAST_SCRIPT), screen


def test_tabs_and_answers_fit_narrow_screen(page):
    page.set_viewport_size({"width": 390, "height": 700})
    for screen in iter_screens(page):
        for control in page.locator("nav a, .choice").all():
            expect(control).to_be_in_viewport(ratio=0.99)
        assert page.evaluate("document.documentElement.scrollWidth") == 390, screen


def test_long_column_names_are_complete_and_filtered(serve_job, open_tab):
    names = [f"{LONG_PREFIX} q{index:03d} (1 to 5)" for index in range(300)]
    write_csv("wide.csv", [names, *np.random.default_rng(0).normal(size=(60, 300)).round(2)])
    page = open_tab(serve_job("wide.csv"))
    page.get_by_label("Filter columns").fill("Q217 visit")
    expect(page.locator(".columns tbody label:visible")).to_have_text([names[217]])
    page.get_by_role("switch").uncheck()
    page.get_by_role("button", name="Save and label").click()
    page.get_by_text("more columns").click()
    page.get_by_label("Filter columns").fill("q217")
    expect(page.locator("details dt:visible")).to_have_text([names[217]])
    page.get_by_text("Its file").click()
    expect(page.locator(".adjacent-rows thead")).to_contain_text(names[217])
    assert len(gs.Job(directory="job").detector.feature_names_in_) == 299


def test_context_table_keeps_direction_of_each_cell(serve_job, open_tab):
    write_csv(
        "mixed.csv", [["note", "size"], *([f"طلب iPhone رقم {row % 5}", row % 50] for row in range(200))]
    )
    page = open_tab(f"{serve_job('mixed.csv')}#row/7")
    page.get_by_text("Its file").click()
    cells = page.locator(".current-row td")
    expect(cells.first).to_have_css("direction", "rtl")
    expect(cells.last).to_have_css("direction", "ltr")


@pytest.mark.parametrize("template", ["{:.1f}%", "{:.1f} kg", "{:.1f} min", "${:.2f}"])
def test_formatted_number_is_marked_as_outlier(serve_job, open_tab, template):
    values = np.random.default_rng(0).normal(20, 1, N_ROWS) + 70 * (np.arange(N_ROWS) == 7)
    write_csv("units.csv", [["load", "size"], *([template.format(v), i % 20] for i, v in enumerate(values))])
    options = gs.ReadOptions(numeric=["load"] if "kg" in template else [])
    gs.Job("units.csv", directory="job", random_state=0, options=options)
    page = open_tab(f"{serve_job('units.csv')}#row/7")
    expect(page.locator(".outliers .number")).to_contain_text("in the highest 0.2%")


def test_search_without_match_shows_no_rows(serve_job, open_tab):
    texts = (f"Weekly groceries at {row} Harbour Road" for row in range(N_ROWS))
    write_csv("statements.csv", [["statement"], *zip(texts)])
    page = open_tab(f"{serve_job('statements.csv')}#label")
    page.get_by_label("Search by phrase").fill("zebra hardware")
    page.keyboard.press("Enter")
    expect(page.locator("#error")).to_contain_text("No new row matches 'zebra hardware'")
    expect(page.locator("#row")).not_to_contain_text("Like")
