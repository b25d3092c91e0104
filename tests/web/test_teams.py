"""In Chromium: several tabs and annotators, stale screens, History, instructions and overlap."""

import re

import pytest
from page_tools import DEBOUNCE_MS, delay_responses, get_displayed_row, press_key, start_server
from playwright.sync_api import expect

import gpu_sampling as gs
from gpu_sampling.job.job import get_context
from gpu_sampling.web import sessions

pytestmark = pytest.mark.browser


@pytest.fixture
def job():
    return gs.Job("parts.csv", directory="job", random_state=0)


@pytest.fixture
def open_as(job, serve_job, open_tab):
    """Open a route in a new profile, as the given annotator."""
    url = serve_job()

    def open_as(annotator, route="label"):
        page = open_tab(f"{url}#history")
        page.get_by_label("Your name").fill(annotator)
        page.keyboard.press("Enter")
        page.goto(f"{url}#{route}")
        page.wait_for_selector(
            "#history" if route.startswith("history") else "#row, .container:not(:has(#history))"
        )
        return page

    return open_as


def duplicate_tab(page):
    """Like the browser's Duplicate, `window.open` copies sessionStorage."""
    with page.expect_popup() as popup:
        page.evaluate("void window.open(location.href)")
    return popup.value


def test_duplicated_tab_has_its_own_rows_and_undo_stack(open_as):
    page = open_as("Ada")
    press_key(page, "n")
    row, duplicate = get_displayed_row(page), duplicate_tab(page)
    assert get_displayed_row(duplicate) != row
    expect(duplicate.locator(".undo")).to_have_count(0)
    page.reload()
    expect(page.locator(".undo")).to_have_count(1)


def test_stale_tab_does_not_overwrite_answer(job, open_as):
    page = open_as("Ada")
    row = get_displayed_row(page)
    job.learn([row], [1], by="Ada")
    page.wait_for_timeout(DEBOUNCE_MS)
    page.keyboard.type("tonly warm\nn")
    expect(page.locator("#error")).to_contain_text("not saved")
    assert job.labels == {row: True}
    expect(page.get_by_label("Note", exact=True)).to_have_value("only warm")
    press_key(page, "n")
    assert job.labels == {row: False}


def test_tab_is_told_that_its_row_was_reassigned(open_as, monkeypatch):
    page = open_as("Ada")
    row = get_displayed_row(page)
    page.evaluate(
        """() => {
          const send = fetch;
          window.fetch = (...args) => new Promise((resolve) => {
            window.wake = () => resolve((window.fetch = send)(...args));
          });
        }"""
    )
    page.wait_for_function("() => window.wake")
    with monkeypatch.context() as patch:
        patch.setattr(sessions, "LEASE_TIMEOUT_SECONDS", 0)
        assert get_displayed_row(open_as("Bo")) == row
    page.evaluate("wake()")
    expect(page.locator("#error")).to_contain_text(f"Row {row} has gone to another labeller")
    press_key(page, "2")


def test_changed_agreement_is_a_dispute(job, open_as):
    job.learn([7], [0], by="Cy")
    for key in "nr":
        press_key(open_as("Di", "row/7"), key)
    assert job.disputes == {7: {"Cy": False, "Di": True}}


def test_stale_decision_is_refused(job, open_as):
    job.learn([7], [1], by="Ada")
    job.learn([7], [0], by="Bo")
    first_page, stale_page = open_as("Cy", "row/7"), open_as("Di", "row/7")
    delay_responses(stale_page)
    press_key(first_page, "r")
    stale_page.keyboard.press("n")
    expect(stale_page.locator("aside")).to_contain_text("by Cy")
    assert job.labels == {7: True}
    assert not job.disputes


def test_decision_keeps_kind_and_note_of_prevailing_answer(job, open_as):
    job.learn([7], [0], by="Ada")
    page = open_as("Bo", "row/7")
    page.keyboard.type("kburnt\nthot\n")
    press_key(page, "r")
    press_key(open_as("Cy", "row/7"), "r")
    assert get_context(gs.Job(directory="job")).state.effective_entries[7][1:5] == (
        True,
        "burnt",
        "Cy",
        "hot",
    )


def test_undo_moves_past_disputed_row(job, open_as):
    page = open_as("Ada")
    press_key(page, "n")
    disputed_row = press_key(page, "n")
    job.learn([disputed_row], [1], by="Bo")
    press_key(page, "u")
    expect(page.locator("#error")).to_contain_text("answered again")
    press_key(page, "u")
    assert job.labels == {disputed_row: False}


def test_default_name_goes_only_to_first_browser(serve_job, open_tab):
    url = serve_job(annotator="Ada")
    page = open_tab(url)
    expect(page.get_by_label("Your name")).to_have_value("Ada")
    expect(open_tab(url).get_by_label("Your name")).to_have_value("")
    expect(open_tab(url, page.context).get_by_label("Your name")).to_have_value("Ada")


@pytest.mark.parametrize(("later_default", "expected_name"), [("Ada", "Zoë"), ("", "Zoë"), ("Cy", "Cy")])
def test_typed_name_survives_restart_unless_flag_changes(serve_job, open_tab, later_default, expected_name):
    page = open_tab(f"{serve_job(annotator='Ada')}#label")
    get_displayed_row(page)
    page.get_by_label("Your name").fill("Zoë")
    page.keyboard.press("Enter")
    press_key(page, "n")
    later_page = open_tab(serve_job(annotator=later_default), page.context)
    expect(later_page.get_by_label("Your name")).to_have_value(expected_name)


def test_history_filter_omits_replaced_answers(job, open_as):
    job.learn([7, 27], [1, 1], ["burnt", None], by="Ada")
    job.learn([7, 27], [1, 0], ["worn", None], by="Ada")
    expect(open_as("Ada", "history").locator("tbody tr", has_text="replaced")).to_have_count(2)
    expect(open_as("Ada", "history?answer=rare").locator("tbody tr")).to_have_text([re.compile("worn")])


def test_history_refreshes_and_keeps_typed_filter(job, open_as):
    page = open_as("Ada", "history")
    page.keyboard.type("/bur")
    job.learn([7], [1], by="Bo")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.keyboard.type("nt")
    expect(page.get_by_label("Filter", exact=True)).to_have_value("burnt")


def test_history_keeps_filter_and_position_after_edit(job, open_as):
    job.learn(range(70), [0] * 60 + [1] * 10, by="Ada")
    page = open_as("Ada", "history?answer=normal")
    link = page.get_by_role("link", name="5", exact=True)
    link.click()
    press_key(page, "s")
    expect(page.locator("tbody tr")).to_have_count(60)
    expect(link).to_be_in_viewport()


def test_settings_are_saved_from_start_and_shown_as_text(job, open_as):
    instructions = "<b class=injected>Hot</b> parts\nare rare."
    page = open_as("Ada", "start")
    page.get_by_label("Instructions").fill(instructions)
    page.get_by_label("second labeller").fill("25")
    page.get_by_role("button", name="Save and label").click()
    expect(page.locator("#instructions p")).to_have_text(instructions)
    assert get_context(gs.Job(directory="job")).state.labeling == (instructions, 0.25)


def test_second_labeller_is_blind_and_agreement_is_reported(open_tab):
    with start_server("parts.csv", "--name", "Ada", "--instructions", "Hot?", "--overlap", "1") as (_, url):
        first_page = open_tab(f"{url}#label")
        expect(first_page.locator("#instructions")).to_contain_text("Hot?")
        first_page.keyboard.type("kburnt\n")
        rows = [press_key(first_page, key) for key in "rrnn"]
        page = open_tab(url)
        page.get_by_label("Your name").fill("Bo")
        page.keyboard.press("Enter")
        press_key(page, "s")  # it was assigned before the name was known
        assert "Ada" not in page.content()
        assert "burnt" not in page.locator("aside").inner_html().split("<datalist")[0]
        assert [press_key(page, key) for key in "rnnn"] == rows
        page.keyboard.press("4")
        expect(page.locator("#agreement")).to_contain_text("3 of 4 rows (75.0%). Cohen's kappa is 0.50")


def test_stale_start_screen_keeps_a_colleagues_settings(job, open_as):
    ada, bo = open_as("Ada", "start"), open_as("Bo", "start")
    bo.locator("[name=overlap]").fill("20")
    ada.locator("[name=rare]").fill("fraud")
    ada.locator("[name=instructions]").fill("Look at the heat.")
    for page in (ada, bo):
        page.get_by_role("button", name="Save and label").click()
        expect(page.locator(".choice.rare")).to_contain_text("fraud")
    assert get_context(job).store.read_snapshot().state.labeling == ("Look at the heat.", 0.2)
