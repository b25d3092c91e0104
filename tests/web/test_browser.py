"""End-to-end tests of the labelling page in Chromium, against the `label` command."""

import pytest
from cli_tools import HEADER, IS_RARE, make_table_rows, read_stored_labels, write_csv
from event_tools import HISTORY_FLAGS, LARGE_ROW, find_earlier_rows, make_events
from page_tools import DEBOUNCE_MS, get_displayed_row, press_key, start_server
from playwright.sync_api import expect

import gpu_sampling as gs
from gpu_sampling.job.job import get_context

pytestmark = pytest.mark.browser


def test_complete_job_by_keyboard(open_tab):
    with start_server("parts.csv", "--name", "Ada", "--seed", "0") as (_, url):
        page = open_tab(url)
        keyboard = page.keyboard
        page.get_by_label("The rare class").fill("faulty")
        page.get_by_role("switch", name="noise").press("Space")
        page.get_by_label("The rare class").press("Enter")
        rows = [press_key(page) for _ in range(15)]
        for button in page.locator("aside button").all():
            expect(button).to_be_in_viewport(ratio=1)
        keyboard.press("f")
        expect(page.locator(".current-row")).to_contain_text(f"P{get_displayed_row(page):05d}")

        keyboard.type("kburnt\ntrunning hot\n")  # these letters are also shortcuts
        annotated_row = press_key(page, "r")
        skipped_row = press_key(page, "s")
        press_key(page, "u")
        assert press_key(page) == skipped_row

        keyboard.press("4")
        expect(page.locator("tbody tr")).to_have_count(18)
        keyboard.type("/burnt\n")
        expect(page.locator("tbody tr")).to_have_count(1)
        expect(page.locator("tbody tr")).to_contain_text("running hot")
        page.get_by_role("link", name=str(annotated_row), exact=True).press("Enter")
        assert press_key(page) == annotated_row

        keyboard.press("3")
        page.get_by_label("Rows to label").fill("6")
        keyboard.press("Enter")
        rows += [annotated_row, skipped_row, *(press_key(page) for _ in range(6))]
        keyboard.press("5")
        slider = page.get_by_role("slider")
        slider.scroll_into_view_if_needed()
        slider.drag_to(slider, target_position={"x": slider.bounding_box()["width"] * 0.6, "y": 100})
        keyboard.press("ArrowRight")
        flag_count = int(page.locator("#flags b:visible").inner_text())
        keyboard.press("Enter")
        expect(page.locator(".legend.flagged")).to_have_text(f"flagged now: {flag_count} rows")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download the detector").press("Enter")
        assert download.value.suggested_filename == "detector.npz"
        detector = gs.load(download.value.path())
    assert list(detector.feature_names_in_) == ["site", "heat", "speed"]
    assert detector.predict("parts.csv").sum() == flag_count
    assert flag_count > 60
    assert read_stored_labels() == {row: IS_RARE[row] for row in rows}
    assert gs.Job(directory="job").estimate().audited == 6


def test_labels_are_not_lost_or_duplicated(open_tab):
    with start_server("parts.csv") as (process, url):
        first_tab, second_tab = open_tab(f"{url}#label"), open_tab(f"{url}#label")
        first_row, second_row = get_displayed_row(first_tab), get_displayed_row(second_tab)
        assert first_row != second_row
        press_n_script = (
            "document.body.dispatchEvent(new KeyboardEvent('keydown', {key: 'n', bubbles: true}));"
        )
        first_tab.evaluate(press_n_script * 2)
        expect(first_tab.locator("#count")).to_contain_text("1 labelled")
        displayed_row = get_displayed_row(first_tab)
        first_tab.reload()
        assert get_displayed_row(first_tab) == displayed_row

        second_tab.keyboard.down("r")
        expect(second_tab.locator("#count")).to_contain_text("2 labelled")
        second_tab.wait_for_timeout(DEBOUNCE_MS)
        second_tab.keyboard.down("r")  # auto-repeat
        second_tab.wait_for_timeout(DEBOUNCE_MS)
        second_tab.close()
        third_row = press_key(first_tab, "n")
        process.kill()
        expect(first_tab.get_by_role("dialog")).to_contain_text("not answering")
        methods = []
        first_tab.on("request", lambda request: methods.append(request.method))
        first_tab.keyboard.press("r")
        first_tab.wait_for_timeout(DEBOUNCE_MS)
        assert "POST" not in methods
    log = get_context(gs.Job(directory="job")).state.log
    assert [(entry.row, entry.label) for entry in log] == [
        (first_row, False),
        (second_row, True),
        (third_row, False),
    ]


def test_user_text_is_escaped(open_tab):
    markup = "\"'></dd><b class=injected>{{ 7 * 7 }}</b>"
    write_csv(
        "markup.csv",
        [[*HEADER, markup], *([*cells, markup[i % 2 :]] for i, cells in enumerate(make_table_rows()))],
    )
    with start_server("markup.csv", "--name", markup) as (_, url):
        page = open_tab(url)

        def assert_markup_is_escaped():
            expect(page.locator("#view")).to_contain_text(markup)
            assert not page.locator(".injected").count()

        assert_markup_is_escaped()
        page.get_by_label("The rare class").fill(markup)
        page.keyboard.press("Enter")
        for field in ("Kind", "Note"):
            page.get_by_label(field, exact=True).fill(markup)
        page.keyboard.press("Escape")
        press_key(page, "r")
        for key, selector in {"f": ".current-row", "4": "#history", "5": ".cards"}.items():
            page.keyboard.press(key)
            page.wait_for_selector(selector)
            assert_markup_is_escaped()
    entry = get_context(gs.Job(directory="job")).state.log[0]
    assert entry.subclass == markup
    assert entry.annotator == markup
    assert entry.note == markup


def test_labels_are_imported_and_exported(open_tab, tmp_path):
    write_csv("old.csv", [["part id", "verdict"], ["P00007", "hot"], ["P00008", "fine"], ["X", "fine"]])
    with start_server("parts.csv") as (_, url):
        page = open_tab(url)
        page.get_by_text("Import or export labels").click()
        page.get_by_label("File of labels").set_input_files("old.csv")
        page.get_by_label("Label column").fill("verdict")
        page.get_by_label("Its word for rare").fill("hot")
        page.get_by_role("button", name="Import").click()
        expect(page.locator("#error")).to_contain_text("'X'. To import the others, use “Skip unknown rows”")
        page.get_by_label("Skip unknown rows").check()
        page.get_by_role("button", name="Import").click()
        expect(page.get_by_text("2 new labels, 1 positive")).to_be_visible()
        page.get_by_text("Import or export labels").click()
        with page.expect_download() as download:
            page.get_by_role("button", name="Export as Excel").click()
        download.value.save_as(tmp_path / "out.xlsx")
    job = gs.Job("parts.csv")
    job.import_labels(tmp_path / "out.xlsx")
    assert job.labels == read_stored_labels() == {7: True, 8: False}


def test_history_switch_shows_earlier_events(open_tab):
    events = make_events()
    events.to_csv("events.csv", index=False)
    with start_server("events.csv", "--seed", "0") as (_, url):
        page = open_tab(url)
        expect(page.locator("#history-features")).to_contain_text(" ".join(HISTORY_FLAGS))
        page.get_by_role("switch", name="Use history").check()
        page.get_by_role("button", name="Save and label").click()

        def assert_earlier_events_are_shown():
            row = get_displayed_row(page)
            earlier_rows = find_earlier_rows(events, row, "customer")
            expected = [row, *earlier_rows] if earlier_rows else []
            section = page.locator(".recent-events").first
            lines = section.locator("[data-event]").all()
            assert [int(line.get_attribute("data-event")) for line in lines] == expected
            assert section.locator("circle").count() == len(expected)
            assert section.locator(".current-event").count() == bool(expected)

        for _ in range(3):
            assert_earlier_events_are_shown()
            press_key(page)
        page.keyboard.press("3")
        page.get_by_role("button", name="Draw the audit").click()
        expect(page.locator("#row")).to_contain_text("Audit: 0 of")
        assert_earlier_events_are_shown()
        page.keyboard.press("1")
        expect(page.get_by_role("switch", name="Use history")).to_be_checked()


def test_earlier_events_are_escaped_and_fit_narrow_screen(open_tab):
    markup = "</td></bdi><b class=injected>{{ 7 * 7 }}</b>"
    events = make_events().rename(columns={"amount": markup})
    events[["customer", "shop"]] += markup
    events.to_csv("events.csv", index=False)
    with start_server("events.csv", *HISTORY_FLAGS) as (_, url):
        page = open_tab(f"{url}#row/{LARGE_ROW}")
        page.set_viewport_size({"width": 390, "height": 800})
        for selector in ("h2", ".timeline", "thead", "tbody"):
            expect(page.locator(f".recent-events {selector}").first).to_contain_text(markup)
        assert not page.locator(".injected").count()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
