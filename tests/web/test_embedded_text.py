from embedding_tools import MODEL, UNSEEN_SYNONYMS, install_fake_model, make_tickets
from page_tools import PageClient

import gpu_sampling as gs


def test_search_displays_the_text_of_a_synonym(make_app, monkeypatch):
    install_fake_model(monkeypatch)
    tickets, y = make_tickets()
    tickets.to_csv("tickets.csv", index=False)
    gs.Job("tickets.csv", directory="job", random_state=0, embedding_model=MODEL)
    client = PageClient(make_app("tickets.csv")).load_view("like", {"phrase": UNSEEN_SYNONYMS[0]})
    assert y[client.row]
    assert tickets["text"][client.row] in client.text
