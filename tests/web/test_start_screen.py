"""The Start screen in Chromium: column switches and class names."""

from pathlib import Path

import pytest
from cli_tools import HEADER, IS_RARE, fill_sheet, make_table_rows, write_csv
from page_tools import delay_responses
from playwright.sync_api import expect

import gpu_sampling as gs
from gpu_sampling.cli import main
from gpu_sampling.job.job import get_context

pytestmark = pytest.mark.browser


def create_job(table="parts.csv", label_count=60):
    job = gs.Job(table, directory="job", random_state=0)
    job.learn(range(label_count), IS_RARE[:label_count])
    return job


def get_feature_names():
    return get_context(gs.Job(directory="job")).input.columns.input_names


def save_class_names(page, positive, negative):
    page.locator('nav [href="#start"]').click()
    page.get_by_label("The rare class").fill(positive)
    page.get_by_label("All other rows").fill(negative)
    page.get_by_role("button", name="Save and label").click()


@pytest.mark.parametrize("tab", ["Label", "History"])
def test_leaving_by_tab_saves_settings(serve_job, open_tab, tab):
    page = open_tab(serve_job())
    page.get_by_label("The rare class").fill("faulty")
    page.get_by_role("switch", name="noise").uncheck()
    delay_responses(page)
    page.get_by_role("link", name=tab).click()
    expect(page.locator("nav [aria-current]")).to_contain_text(tab)
    expect(page.locator("#count")).to_contain_text("faulty")
    assert get_feature_names() == ["site", "heat", "speed"]


def test_leaving_by_tab_does_not_end_audit(serve_job, open_tab):
    job = create_job()
    rows = job.audit(20)
    job.learn(rows, IS_RARE[rows])
    page = open_tab(f"{serve_job()}#start")
    page.get_by_role("switch", name="noise").uncheck()
    page.get_by_role("link", name="Results").click()
    expect(page.locator("#error")).to_contain_text("ends the audit's estimates")
    assert job.estimate().audited == 20


def test_reenabled_column_is_checked_for_leakage(serve_job, open_tab):
    lines = [[*cells, is_rare] for cells, is_rare in zip(make_table_rows(), IS_RARE, strict=True)]
    write_csv("leaky.csv", [[*HEADER, "scrapped"], *lines])
    create_job("leaky.csv", 200)
    page = open_tab(serve_job("leaky.csv"))
    for is_checked in (False, True):
        page.locator('nav [href="#start"]').click()
        page.get_by_role("switch", name="scrapped").set_checked(is_checked)
        page.get_by_role("button", name="Save and label").click()
        page.wait_for_selector("#row")
    expect(page.locator("aside")).to_contain_text("give the answer away")
    page.locator('nav [href="#start"]').click()
    page.get_by_role("button", name="Keep").click()
    page.wait_for_selector("#row")
    assert "scrapped" in gs.Job(directory="job").detector.feature_names_in_


@pytest.mark.parametrize("renamings", [[], [("hot", "cold")], [("hot", "cold"), ("a", "b")]])
def test_class_names_cannot_be_swapped_after_labelling(serve_job, open_tab, renamings):
    create_job()
    page = open_tab(serve_job())
    for names in renamings:
        save_class_names(page, *names)
        expect(page.locator(".choice.rare")).to_contain_text(names[0])
    save_class_names(page, *(("Cold", "Hot") if renamings else ("normal", "rare")))
    expect(page.locator("#error")).to_contain_text("has meant the other class")


def test_class_names_can_be_swapped_before_labelling(serve_job, open_tab):
    page = open_tab(serve_job())
    for names in (("sound", "faulty"), ("faulty", "sound")):
        save_class_names(page, *names)
        expect(page.locator(".choice.rare")).to_contain_text(names[0])


def test_class_name_is_corrected_and_earlier_sheet_stays_valid(serve_job, open_tab):
    name_flags = ["--positive", "fualty", "--negative", "sound"]
    assert main(["pick", "parts.csv", "--job", "job", "--seed", "0", "--format", "csv", *name_flags]) == 0
    page = open_tab(serve_job())
    save_class_names(page, "faulty", "sound")
    expect(page.locator(".choice.rare")).to_contain_text("faulty")
    (sheet,) = Path("job").glob("sheet-*")
    answers = fill_sheet(sheet, lambda row: ("fualty", "sound", "faulty")[row % 3])
    assert main(["learn", str(sheet), "--job", "job"]) == 0
    assert gs.Job(directory="job").labels == {row: word != "sound" for row, word in answers.items()}
