"""The demo tables that every world starts from."""

from __future__ import annotations

import random
import sqlite3
from functools import cache

COLUMNS = {
    "accounts": ("id", "name", "plan", "region", "seats", "mrr_cents"),
    "invoices": ("id", "account_id", "status", "currency", "amount_cents"),
    "support_tickets": ("id", "account_id", "status", "priority", "hours_open"),
}
CHOICES = {
    "accounts": {"plan": ("free", "pro", "enterprise"), "region": ("us", "eu", "apac")},
    "invoices": {"status": ("paid", "due", "void"), "currency": ("usd", "eur", "gbp")},
    "support_tickets": {"status": ("open", "pending", "closed"), "priority": ("low", "normal", "high")},
}
RANGES = {
    "accounts": {"mrr_cents": (1_000, 90_000), "seats": (2, 400)},
    "invoices": {"amount_cents": (500, 70_000)},
    "support_tickets": {"hours_open": (1, 900)},
}
_ROWS = {"accounts": 37, "invoices": 83, "support_tickets": 59}
_NAMES = [f"{first}{last}" for first in ("Alder", "Birch", "Cedar", "Elm", "Fir", "Hazel", "Oak", "Yew")
          for last in ("works", "labs", "soft", "line", "ware")]  # fmt: skip


def card_id(table: str) -> str:
    return f"table:app:main.{table}"


def new_world() -> sqlite3.Connection:
    world = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
    world.executescript(seed_script())
    return world


def snapshot(world: sqlite3.Connection) -> dict[str, list[tuple[object, ...]]]:
    return {table: world.execute(f"SELECT * FROM {table} ORDER BY id").fetchall() for table in COLUMNS}


@cache
def seed_script() -> str:
    rng = random.Random(7)
    statements = []
    for table, count in _ROWS.items():
        values: dict[str, list[object]] = {
            "id": list(range(1, count + 1)),
            "name": list(_NAMES),
            "account_id": [rng.randint(1, _ROWS["accounts"]) for _ in range(count)],
        }
        for column, choices in CHOICES[table].items():
            values[column] = list(rng.choices(choices, weights=(5, 3, 2), k=count))
        for column, (low, high) in RANGES[table].items():
            values[column] = list(rng.sample(range(low, high), count))  # distinct, so that a ranking has one answer
        rows = ", ".join(map(repr, zip(*(values[column] for column in COLUMNS[table]), strict=False)))
        statements += [f"CREATE TABLE {table} ({', '.join(COLUMNS[table])})", f"INSERT INTO {table} VALUES {rows}"]
    return ";".join(statements)
