#!/usr/bin/env python3
"""Writes `fixtures/tables/`: Parquet with pyarrow, `.xlsx` with XlsxWriter and `.ods` with odfpy.

The last two are not in `requirements.txt`, as nothing else needs them: `pip install XlsxWriter odfpy`.
"""

import datetime
import decimal
import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xlsxwriter
from odf import opendocument, table, text

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
TABLES = FIXTURES / "tables"
DAY = datetime.date(2024, 3, 15)
MOMENT = datetime.datetime(2024, 3, 15, 10, 30)
LABELLED = [["text", "label"], ['Café, "fine"', "good"], ["Two\nlines; 5 €", "bad"]]

Rows = list[list[Any]]


def chats() -> None:
    """The chats in each of Parquet's usual codecs, and a table whose labels have names in its metadata."""
    rows = [json.loads(line) for line in (FIXTURES / "chats.jsonl").read_text().splitlines()]
    for codec in ("snappy", "zstd", "gzip"):
        path = TABLES / f"chats-{codec}.parquet"
        pq.write_table(pa.Table.from_pylist(rows), path, compression=codec, row_group_size=2)
    described = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["bad", "good"]}}}})}
    labelled = pa.table({"text": ["A pear.", "A plum."], "label": [1, 0]}, metadata=described)
    pq.write_table(labelled, TABLES / "labels.parquet")


def parquet_values() -> None:
    """One row with a column of each type that needs care when it becomes text."""
    columns = {
        "question": pa.array(["Café?".encode()], pa.binary()),
        "single": pa.array([0.1], pa.float32()),
        "half": pa.array([0.1], pa.float32()).cast(pa.float16()),
        "double": pa.array([2.0]),
        "price": pa.array([decimal.Decimal("1.10")], pa.decimal128(5, 2)),
        "whole": pa.array([decimal.Decimal("15511210043330985984000000")], pa.decimal128(30, 0)),
        "day": pa.array([DAY]),
        "nanoseconds": pa.array([MOMENT], pa.timestamp("ns")),
        "utc": pa.array([MOMENT], pa.timestamp("us", tz="UTC")),
        "clock": pa.array([MOMENT.time()], pa.time64("us")),
        "nested": pa.array(
            [{"scores": [0.1], "at": MOMENT}], pa.struct({"scores": pa.list_(pa.float32()), "at": pa.timestamp("ns")})
        ),
        "image": pa.array([b"\x89PNG"], pa.binary()),
    }
    pq.write_table(pa.table(columns), TABLES / "values.parquet")


def padded_calls() -> None:
    """Two tool calls. Parquet pads each call's arguments with the other's names, as nulls."""

    def row(arguments: dict[str, Any]) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
        return {"messages": [{"role": "user", "content": "Rain?"}, {"role": "assistant", "tool_calls": [call]}]}

    pq.write_table(pa.Table.from_pylist([row({"city": "Bergen"}), row({"days": 2})]), TABLES / "calls.parquet")


def workbook(name: str, sheets: dict[str, Rows]) -> None:
    """Writes an `.xlsx` file. A cell is a value, or a value and its number format."""
    with xlsxwriter.Workbook(TABLES / name) as book:
        book.set_properties({"created": MOMENT})
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            if title == "hidden":
                sheet.hide()
            for y, row in enumerate(rows):
                for x, cell in enumerate(row):
                    value, spelling = cell if isinstance(cell, tuple) else (cell, "General")
                    if value == "#N/A":
                        sheet.write_formula(y, x, "=NA()", None, value)
                    elif value is not None:
                        sheet.write(y, x, value, book.add_format({"num_format": spelling}))


def open_document(name: str, rows: Rows, repeats: int = 1) -> None:
    """Writes an `.ods` file whose last row stands for `repeats` equal rows."""
    document = opendocument.OpenDocumentSpreadsheet()
    sheet = table.Table(name="data")
    for number, values in enumerate(rows, 1):
        row = table.TableRow(numberrowsrepeated=repeats if number == len(rows) else 1)
        for value in values:
            cell = table.TableCell(valuetype="string")
            for line in value.split("\n"):
                cell.addElement(text.P(text=line))
            row.addElement(cell)
        sheet.addElement(row)
    document.spreadsheet.addElement(sheet)
    document.save(str(TABLES / name))


def spreadsheets() -> None:
    offset: Rows = [["Tickets, May"], [], *([None, *row] for row in LABELLED)]
    workbook("labels.xlsx", {"notes": [["Read me first"]], "data": offset, "hidden": LABELLED})
    workbook("two-sheets.xlsx", {"train": LABELLED, "test": LABELLED})
    values = {
        "question": "Café?",
        "whole": 4,
        "sum": 0.1 + 0.2,
        "price": (1.1, "0.00"),
        "share": (0.07, "0%"),
        "code": (7, "000"),
        "day": (DAY, "dd/mm/yyyy"),
        "moment": (MOMENT, "dd/mm/yyyy hh:mm"),
        "clock": (MOMENT.time(), "hh:mm"),
        "lookup": "#N/A",
    }
    workbook("values.xlsx", {"data": [list(values), list(values.values())]})
    open_document("labels.ods", LABELLED)


def small_files_that_unpack_large() -> None:
    """Small files that each take 60 MB or more if they are unpacked whole."""
    count = 1200
    pages = [f"{number:05}" + "x" * 50_000 for number in range(count)]
    wide = pa.table({"question": ["Why?"] * count, "answer": ["So."] * count, "page": pages})
    pq.write_table(wide, TABLES / "wide.parquet", compression="zstd", compression_level=19, write_statistics=False)
    workbook("long-strings.xlsx", {"data": [["text"], *([f"{number:05}" + "x" * 30_000] for number in range(2000))]})
    open_document("repeated.ods", [["text", "label"], ["x" * 1000, "good"]], repeats=100_000)


if __name__ == "__main__":
    TABLES.mkdir(exist_ok=True)
    chats()
    parquet_values()
    padded_calls()
    spreadsheets()
    small_files_that_unpack_large()
