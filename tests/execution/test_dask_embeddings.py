"""The workers have no model, so they must read the vectors that the client stored."""

import pytest
from embedding_tools import MODEL, install_fake_model, make_tickets

import gpu_sampling as gs


@pytest.mark.parametrize("is_file", [True, False])
def test_workers_read_stored_vectors(client, monkeypatch, tmp_path, is_file):
    import dask.dataframe as dd

    model, (tickets, y) = install_fake_model(monkeypatch), make_tickets()
    tickets.to_parquet(path := tmp_path / "tickets.parquet", row_group_size=100)
    job = gs.Job(path if is_file else dd.from_pandas(tickets, npartitions=3), embedding_model=MODEL)
    assert y[job.pick(15, like="rebate")].all()
    assert len(model.texts) == len(tickets) + 1
