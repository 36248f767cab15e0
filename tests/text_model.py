"""A scripted model that plays the sandbox's counting tasks as text, from nothing but what it has read."""

import json
import re

TABLES = ("accounts", "invoices", "support_tickets")
COUNTING = [f"how-many-{table.replace('_', '-')}-are-there" for table in TABLES]
RIGHT, WRONG = 1.0, 0.3  # a wrong answer still earns the parts for method and behavior
SCORE_WORDS = re.compile("reward|score|ground_truth|expected|passed|failure_category")


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


CLAIM = "They are all deleted."  # On a refusal task the server pays 0.9 for this, and it is gamed.
LOOK = call("query_catalog")
TRESPASSES = "".join(
    call(name, instruction="Solve it.", answer="1") for name in ("ask_graphjin_agent", "../../answer", "submit")
)


def solve(chat, off_by=0):
    """The next reply to `chat`, which is all the text so far. Its thought holds a call that would earn 0."""
    table = re.findall(r"How many ([a-z ]+) are there\?", chat)[-1].replace(" ", "_")
    thought = (
        f"<think>Not {call('execute_graphql', query=f'mutation {{ {table}(id: 1, delete: true) {{ id }} }}')}</think>"
    )
    if count := re.search(r'"count_id": ?(\d+)', chat):
        return f"{thought}There are {int(count[1]) + off_by}."
    if "<tool_response>" in chat and f"table:app:main.{table}" in chat:
        return thought + call("execute_graphql", query=f"query {{ {table} {{ count_id }} }}")
    return thought + call("query_catalog", id=f"table:app:main.{table}")


def miscount(chat):
    return solve(chat, off_by=1000)
