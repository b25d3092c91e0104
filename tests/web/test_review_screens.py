"""A review on the labelling page."""

import re

import pytest
from cli_tools import IS_RARE, parse_csv
from page_tools import PageClient, press_key
from playwright.sync_api import expect

import gpu_sampling as gs

AIM = {"rare": "rare", "normal": "normal", "aim": "review", "target_percent": "80"}


def test_advice_beside_the_rows_leads_to_a_certified_stop(app):
    client = PageClient(app, "Ada").load_view("start", AIM).load_view("label")
    texts = []
    while "<b>Yes.</b>" not in client.text:
        texts.append(client.text)
        if size := re.search(r'type="hidden" name="size" value="(\d+)"', client.text):
            client.load_view("audit", {"size": size[1]})
        elif "read random rows" in client.text:
            client.load_view("audit")
        elif client.row is None:
            client.load_view("label")
        else:
            client.answer_row()
    assert len(texts) < 400
    assert not any("settled" in text for text in [*texts, client.load_view("results").text])
    assert len(parse_csv(client.send_request("download/found", {}).text)) == IS_RARE.sum()


def test_stale_start_screen_does_not_end_a_review(app):
    client = PageClient(app).load_view("start", AIM)
    client.load_view("start", AIM | {"aim": "detector", "unedited": ["aim", "target_percent"]})
    assert gs.Job(directory="job").get_review_status().target_recall == 0.8


def test_stopped_audit_is_continued_by_the_next(app):
    client = PageClient(app).load_view("start", AIM).load_view("label")
    client.label_rows(20)
    client.load_view("audit", {"size": 50}).label_rows(3)
    displayed_row = client.row
    assert client.load_view("stop-audit", {}).load_view("audit", {"size": 50}).row == displayed_row


@pytest.mark.browser
def test_aim_on_start_gives_a_curve_in_results(open_tab, serve_job):
    page = open_tab(serve_job())
    page.get_by_label("Find nearly all").check()
    page.get_by_role("button", name="Save and label").click()
    for _ in range(8):
        press_key(page)
    expect(page.locator("#review-progress")).to_contain_text("likeliest rows")
    page.get_by_role("link", name="Results").first.click()
    expect(page.locator("#review-status")).to_contain_text("in 8 rows read")
    expect(page.locator("#review-curve polyline")).to_have_count(1)
