"""Small synthetic versions of the files that the manual names, and a simulated labeller for their sheets."""

import csv
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
from messages import make_messages

import gpu_sampling as gs

ROW_COUNT = 2000
IS_POSITIVE = np.arange(ROW_COUNT) % 20 == 7  # The same labels apply to every table.


def make_numeric_table(*column_names):
    values = np.random.default_rng(0).normal(size=(ROW_COUNT, len(column_names)))
    values[IS_POSITIVE, 0] += 4
    return pd.DataFrame(values.round(3), columns=column_names)


def make_export_table():
    sites = np.resize(["north", "south", "east"], ROW_COUNT)
    return make_numeric_table("amount", "age", "speed").assign(site=sites)


def make_machine_table():
    table = make_numeric_table(
        "Air temperature [K]", "Process temperature [K]", "Rotational speed [rpm]", "Torque [Nm]"
    )
    table["UDI"] = range(ROW_COUNT)
    table["Type"] = np.resize(list("LMH"), ROW_COUNT)
    for target_column in ("Machine failure", "TWF", "HDF", "PWF", "OSF", "RNF"):
        table[target_column] = IS_POSITIVE.astype(int)
    return table


def make_drifted_machine_table():
    table = make_machine_table()
    table["Torque [Nm]"] += 2
    return table


def make_payment_table(start="2024-03-01"):
    rng = np.random.default_rng(0)
    times = pd.date_range(start, periods=ROW_COUNT, freq="1339s")  # 31 days
    customer_ids, terminal_ids = rng.integers(100, 140, (2, ROW_COUNT))
    amounts = (rng.lognormal(3, 0.3, ROW_COUNT) * np.where(IS_POSITIVE, 10, 1)).round(2)
    return pd.DataFrame(
        {"time": times, "customer_id": customer_ids, "terminal_id": terminal_ids, "amount": amounts}
    )


def make_pump_table():
    times = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="5min")
    return make_numeric_table("pressure", "vibration").assign(time=times)


def make_ticket_table():
    return pd.DataFrame({"text": make_messages(ROW_COUNT)[0]})


def write_csv_with_non_data_rows(path):
    Path(path).write_text("Sales by town\ntown,sales\nAyr,1.5\nBath,2.5\nCork,3.5\nTotal,7.5\nSource: ACME\n")


def write_parquet_directory(path):
    Path(path).mkdir()
    table = make_export_table()
    rows_per_file = ROW_COUNT // 2
    for start in (0, rows_per_file):
        table[start : start + rows_per_file].to_parquet(f"{path}/{start}.parquet", index=False)


def write_detector(path):
    job = gs.Job(make_export_table(), random_state=0)
    job.learn(range(100), IS_POSITIVE[:100])
    job.detector.save(path)


def make_csv_writer(make_table):
    return lambda path: make_table().to_csv(path, index=False)


FILE_WRITERS = {
    "export.csv": make_csv_writer(make_export_table),
    "pool.csv": make_csv_writer(make_export_table),
    "new.csv": make_csv_writer(make_export_table),
    "tickets.csv": make_csv_writer(make_ticket_table),
    "towns.csv": write_csv_with_non_data_rows,
    "pump.csv": make_csv_writer(make_pump_table),
    "payments-03.csv": make_csv_writer(make_payment_table),
    "payments-04.csv": make_csv_writer(lambda: make_payment_table("2024-04-01")),
    "saved.npz": write_detector,
    "readings/": write_parquet_directory,
    "ai4i2020.csv": make_csv_writer(make_machine_table),
    "next-month.csv": make_csv_writer(make_drifted_machine_table),
}


def label_sheet(sheet_path):
    """Write the true label into every row of an xlsx or CSV sheet."""
    if sheet_path.suffix == ".xlsx":
        _label_xlsx_sheet(sheet_path)
    else:
        _label_csv_sheet(sheet_path)


def _label_xlsx_sheet(sheet_path):
    workbook = openpyxl.load_workbook(sheet_path)
    header, *records = workbook.worksheets[0].rows
    column_names = [cell.value for cell in header]
    for record in records:
        row_index = record[column_names.index("row")].value
        record[column_names.index("label")].value = _get_true_label(row_index)
    workbook.save(sheet_path)


def _label_csv_sheet(sheet_path):
    header, *records = csv.reader(sheet_path.read_text("utf-8-sig").splitlines(keepends=True))
    for record in records:
        record[header.index("label")] = _get_true_label(record[header.index("row")])
    with sheet_path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *records])


def _get_true_label(row_index):
    return "yes" if IS_POSITIVE[int(row_index) % ROW_COUNT] else "no"
