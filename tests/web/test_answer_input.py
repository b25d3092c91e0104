"""In Chromium: keys answer only rows that were seen, and typed text is neither lost nor taken as keys."""

import pytest
from page_tools import DEBOUNCE_MS, delay_responses, get_displayed_row, press_key
from playwright.sync_api import expect

import gpu_sampling as gs
from gpu_sampling.job.job import get_context

pytestmark = pytest.mark.browser
TYPING_DELAY_MS = 80


@pytest.fixture
def page(serve_job, open_tab):
    page = open_tab(f"{serve_job(annotator='Ada')}#label")
    get_displayed_row(page)
    page.wait_for_timeout(DEBOUNCE_MS)
    return page


def read_state():
    return get_context(gs.Job(directory="job")).state


def get_field(page, name):
    return page.get_by_label(name, exact=True)


def open_row(page, row):
    page.evaluate(f"location.hash = 'row/{row}'")
    page.wait_for_selector(f'header[data-route^="row/{row}"]')


def test_text_typed_during_save_goes_to_next_row(page):
    delay_responses(page)
    page.keyboard.type("nkworn bearing", delay=TYPING_DELAY_MS)
    expect(page.locator("#count")).to_contain_text("1 labelled")
    expect(get_field(page, "Kind")).to_have_value("worn bearing")
    assert len(read_state().log) == 1


def test_typing_continues_after_reconnection(page):
    page.keyboard.type("tworn")
    page.context.set_offline(True)
    expect(page.get_by_role("dialog")).to_be_visible()
    with page.expect_response("**/label?*"):
        page.context.set_offline(False)
    page.keyboard.type(" bearing", delay=TYPING_DELAY_MS)
    assert not read_state().log
    expect(get_field(page, "Note")).to_have_value("worn bearing")


def test_phrase_is_ignored_on_table_without_text(page):
    page.keyboard.press("/")
    page.wait_for_timeout(1000)
    page.keyboard.type("rust", delay=TYPING_DELAY_MS)
    assert not read_state().log
    page.keyboard.press("Escape")
    press_key(page, "n")


def test_text_typed_outside_any_field_is_ignored(page):
    page.keyboard.type("worn bearing", delay=TYPING_DELAY_MS)
    assert not read_state().log
    expect(page.locator("#hint")).to_contain_text("Esc")


def test_key_during_save_is_reported(page):
    delay_responses(page)
    page.keyboard.type("nr")
    expect(page.locator("#hint")).to_contain_text("not taken")
    expect(page.locator("#count")).to_contain_text("1 labelled · 0 rare")


def test_key_is_rejected_as_next_row_appears(page):
    page.evaluate(
        """new MutationObserver((_, observer) => {
          if (!document.querySelector("#row")) return;
          observer.disconnect();
          document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "r", bubbles: true }));
        }).observe(document.querySelector("#view"), { childList: true })"""
    )
    press_key(page, "n")
    expect(page.locator("#hint")).to_contain_text("not taken")
    assert len(read_state().log) == 1


@pytest.mark.parametrize(("key", "code", "expected_label"), [("к", "KeyR", True), ("ى", "KeyN", False)])
def test_keys_work_in_non_latin_layouts(page, key, code, expected_label):
    row = get_displayed_row(page)
    page.locator("body").dispatch_event("keydown", {"key": key, "code": code})
    expect(page.locator("#count")).to_contain_text("1 labelled")
    assert read_state().labels == {row: expected_label}


def test_undo_restores_kind_and_note(page):
    page.keyboard.type("kburnt\nthot\n")
    row = press_key(page, "r")
    press_key(page, "u")
    page.reload()
    assert press_key(page, "r") == row
    assert read_state().effective_entries[row][2:5] == ("burnt", "Ada", "hot")


def test_back_from_similar_rows_restores_row_and_draft(page):
    page.keyboard.type("kburnt\n")
    row = press_key(page, "m")
    expect(get_field(page, "Kind")).to_have_value("")
    press_key(page, "b")
    assert press_key(page, "r") == row
    assert read_state().subclass_by_row == {row: "burnt"}


def test_draft_survives_visit_to_another_screen(page):
    page.keyboard.type("thot\n4")
    page.wait_for_selector("#history")
    page.keyboard.press("2")
    expect(get_field(page, "Note")).to_have_value("hot")


def test_kind_of_normal_row_is_kept_in_note(page):
    page.keyboard.type("kburnt\ntonly warm\n")
    row = press_key(page, "n")
    assert read_state().effective_entries[row].note == "burnt: only warm"


def test_changed_label_keeps_own_note(page):
    page.keyboard.type("kburnt\nthot\n")
    open_row(page, row := press_key(page, "r"))
    press_key(page, "n")
    assert read_state().effective_entries[row][1:5] == (False, None, "Ada", "hot")


def test_leaving_label_as_it_is_saves_kind_and_note(page):
    open_row(page, row := press_key(page, "r"))
    page.keyboard.type("kburnt\nthot\n")
    press_key(page, "s")
    assert read_state().effective_entries[row][1:5] == (True, "burnt", "Ada", "hot")


def test_bare_key_does_not_draw_audit(page):
    page.keyboard.press("3")
    page.get_by_label("Rows to label").wait_for()
    page.keyboard.press("a")
    page.wait_for_timeout(400)
    assert not read_state().audits


def test_each_screen_has_its_own_title(page):
    expect(page).to_have_title("Label · job · gpu-sampling")
    page.keyboard.press("4")
    expect(page).to_have_title("History · job · gpu-sampling")


def test_refused_settings_keep_start_open_with_its_input(page):
    page.keyboard.press("1")
    page.get_by_label("second labeller").fill("150")
    page.get_by_role("link", name="History").click()
    expect(page.locator("#error")).to_contain_text("0 to 100")
    page.get_by_label("second labeller").fill("15")
    page.get_by_role("link", name="History").click()
    page.wait_for_selector("#history")
    assert read_state().labeling.overlap == 0.15


@pytest.mark.parametrize("text", ["bad, noisy", "nurse"])
def test_slow_typing_outside_a_field_answers_no_further_row(page, text):
    delay_responses(page)
    page.keyboard.type(text, delay=220)
    assert [entry.label for entry in read_state().log] == [False] * text.startswith("n")


def test_kind_of_an_undone_answer_joins_the_note_of_a_normal_row(page):
    get_field(page, "Kind").fill("burst")
    page.keyboard.press("Escape")
    row = press_key(page, "r")
    press_key(page, "u")
    press_key(page, "n")
    assert read_state().effective_entries[row].note == "burst"


def test_tab_is_told_that_its_row_was_answered_while_it_was_offline(page):
    row = get_displayed_row(page)
    page.context.set_offline(True)
    expect(page.get_by_role("dialog")).to_be_visible()
    gs.Job(directory="job").learn([row], [0])
    page.context.set_offline(False)
    expect(page.locator("#error")).to_contain_text(f"Row {row} was answered or reassigned")


def test_rows_after_a_search_are_queried_with_its_labels(page):
    first_row = get_displayed_row(page)
    press_key(page, "m")
    for _ in range(10):
        press_key(page)
    expected_rows = get_context(gs.Job(directory="job")).propose_rows(5).tolist()
    assert [press_key(page, "s") for _ in range(6)] == [first_row, *expected_rows]
