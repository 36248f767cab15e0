"""The demo tables, and a subset of GraphJin's GraphQL on them. docs/reference/sandbox.md lists the subset."""

from __future__ import annotations

import json
import random
import re
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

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

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d+)?|\$?\w+|[^\s,]')
_OPERATORS = {"eq": "=", "neq": "!=", "gt": ">", "gte": ">=", "lt": "<", "lte": "<="}
_AGGREGATES = ("count", "sum", "avg", "min", "max")
_DEFAULT_LIMIT = 20


def card_id(table: str) -> str:
    return f"table:app:main.{table}"


def new_world(copy_of: sqlite3.Connection | None = None) -> sqlite3.Connection:
    """A database with the demo's rows. Copying an untouched one is much quicker than filling it."""
    world = sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None)
    if copy_of:
        copy_of.backup(world)
    else:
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


class QueryError(Exception):
    pass


@dataclass(frozen=True)
class Query:
    """Names in the SQL come from COLUMNS, and every value is a bound parameter."""

    table: str
    action: str  # select, update or delete
    fields: list[str]
    select: tuple[str, list[Any]]
    write: tuple[str, list[Any]] | None


def compile_query(text: str, variables: Mapping[str, Any]) -> Query:
    try:
        return _translate(*_parse(text, variables))
    except RecursionError:
        raise QueryError("the query is nested too deeply") from None


def _parse(text: str, variables: Mapping[str, Any]) -> tuple[bool, str, dict[str, Any], list[str]]:
    """Whether the text is a mutation, and its table, arguments and fields."""
    tokens = iter(_TOKEN.findall(text))

    def take(*expected: str) -> str:
        if not (token := next(tokens, "")):
            raise QueryError("the query ends too soon")
        if expected and token not in expected:
            raise QueryError(f"expected {expected[0]}, not {token}")
        return str(token)

    def pairs(end: str) -> dict[str, Any]:
        found = {}
        for name in iter(take, end):
            take(":")
            found[name] = value(take())
        return found

    def value(token: str) -> Any:
        if token == "{":
            return pairs("}")
        if token == "[":
            return [value(item) for item in iter(take, "]")]
        try:
            if token.startswith("$"):
                return variables[token[1:]]
            return token if token in ("asc", "desc") else json.loads(token)
        except KeyError:
            raise QueryError(f"the variable {token} has no value") from None
        except ValueError:
            raise QueryError(f"expected a value, not {token}") from None

    token = opening = take("{", "query", "mutation")
    while token != "{":  # Skip the operation's name and its variables' types.
        token = take()
    table, arguments = take(), {}
    if take("{", "(") == "(":
        arguments = pairs(")")
        take("{")
    fields = list(iter(take, "}"))
    if list(tokens) != ["}"]:
        raise QueryError("a query reads one table, with no nested selections")
    return opening == "mutation", table, arguments, fields


def _translate(is_mutation: bool, table: str, arguments: dict[str, Any], fields: list[str]) -> Query:
    if table not in COLUMNS:
        raise QueryError(f"there is no table {table}")
    if unknown := set(arguments) - {"where", "id", "order_by", "limit", "update", "delete"}:
        raise QueryError(f"the argument {min(unknown)} is not supported")
    if not fields:
        raise QueryError("select at least one field")
    action = "delete" if "delete" in arguments else "update" if "update" in arguments else "select"
    if is_mutation != (action != "select"):
        raise QueryError("update and delete belong in a mutation, and a mutation needs one of them")

    values: list[Any] = []
    by_id = {"id": {"eq": arguments["id"]}} if "id" in arguments else {}
    where = _condition(table, {"and": [arguments.get("where", {}), by_id]}, values)
    plain = [field for field in fields if field in COLUMNS[table]]
    sql = f"SELECT {', '.join(_field(table, field) for field in fields)} FROM {table} WHERE {where}"
    if plain and len(plain) < len(fields):
        sql += f" GROUP BY {', '.join(plain)}"
    if order := _object(arguments.get("order_by", {}), "order_by"):
        if any(direction not in ("asc", "desc") for direction in order.values()):
            raise QueryError("order_by takes asc or desc")
        sql += " ORDER BY " + ", ".join(f"{_field(table, field)} {direction}" for field, direction in order.items())
    select = f"{sql} LIMIT ?", [*values, _scalar(arguments.get("limit", _DEFAULT_LIMIT))]

    write = None
    if action == "delete":
        write = f"DELETE FROM {table} WHERE {where}", values
    elif action == "update":
        changes = _object(arguments["update"], "update")
        assignments = ", ".join(f"{_column(table, column)} = ?" for column in changes)
        write = f"UPDATE {table} SET {assignments} WHERE {where}", [*map(_scalar, changes.values()), *values]
    return Query(table, action, fields, select, write)


def _condition(table: str, where: Any, values: list[Any]) -> str:
    parts = []
    for key, test in _object(where, "where").items():
        if key in ("and", "or") and isinstance(test, list) and test:
            parts.append("(" + f" {key} ".join(_condition(table, item, values) for item in test) + ")")
            continue
        for operator, value in _object(test, f"the filter on {key}").items():
            if operator == "in" and isinstance(value, list):
                parts.append(f"{_column(table, key)} IN ({', '.join('?' * len(value))})")
                values += map(_scalar, value)
            elif operator in _OPERATORS:
                parts.append(f"{_column(table, key)} {_OPERATORS[operator]} ?")
                values.append(_scalar(value))
            else:
                raise QueryError(f"the operator {operator} is not supported")
    return f"({' AND '.join(parts) or '1'})"


def _field(table: str, name: str) -> str:
    function, _, column = name.partition("_")
    return f"{function}({_column(table, column)})" if function in _AGGREGATES else _column(table, name)


def _column(table: str, name: str) -> str:
    if name not in COLUMNS[table]:
        raise QueryError(f"{table} has no column {name}")
    return name


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise QueryError(f"{what} must be an object")
    return value


def _scalar(value: Any) -> Any:
    if isinstance(value, (dict, list)):
        raise QueryError("expected a string or a number")
    return value
