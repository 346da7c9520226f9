"""Writes a rocpd database out as the files of `rocpd convert`: rocpd.py DATABASE FOLDER."""

import csv
import pathlib
import sqlite3
import sys

# The tables change with the schema's version, and these views do not. Their `stack_id` is what
# joins a kernel to its launch, and `correlation_id` is not.
SHARED = "stack_id AS correlation_id, start AS start_timestamp, [end] AS end_timestamp"
QUERIES = {
    "kernel": f"SELECT guid, dispatch_id, name AS kernel_name, {SHARED} FROM kernels",
    "regions": f"SELECT guid, category AS domain, name AS function, {SHARED} FROM regions",
}


def export(database, folder):
    connection = sqlite3.connect(database.resolve().as_uri() + "?mode=ro", uri=True)
    # Latin-1 carries any bytes through unchanged.
    connection.text_factory = lambda text: text.decode("latin-1")
    for kind, query in QUERIES.items():
        rows = connection.execute(query)
        with open(folder / f"{kind}_trace.csv", "w", encoding="latin-1", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(column[0] for column in rows.description)
            writer.writerows(rows)


try:
    export(*map(pathlib.Path, sys.argv[1:]))
except (sqlite3.Error, OSError) as error:
    sys.exit(str(error))
