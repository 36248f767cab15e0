"""`drop_errors` on step episodes, against the prompts that Ax really writes after a program."""

import random

import pytest
from sft.test_filters import BAD_QUERY, CARD, played, programs_kept
from support import program

from graphjin_env.sandbox import Sandbox

FAILING = [
    "nope.x()",
    "let ( = ",
    'throw new Error("two\\nlines")',
    'console.log("so far so good"); nope.x()',
    'console.log("x".repeat(20000)); nope.x()',
    "```javascript\nnope.x()\n```",
    BAD_QUERY,
    BAD_QUERY + "\nconsole.log(bad.errors[0].message)\n",
    'console.log(await execute_graphql({query: "query { nothing { id } }"}))',
]
SOUND = [
    CARD,
    "const quiet = 1",
    "console.log({errors: []})",
    'console.log("no errors, and no [runtime error]")',
    'console.log("x".repeat(20000))',
    "// after a [runtime error]\nconsole.log(1)",
    "```javascript\nconsole.log(2)\n```",
]


@pytest.fixture(scope="module")
def url():
    with Sandbox(step=True, engine="ax") as box:
        yield box.url


@pytest.mark.parametrize("seed", range(25))
def test_only_the_programs_that_failed_are_dropped(url, tmp_path, seed):
    rng = random.Random(seed)
    programs = rng.choices(FAILING + SOUND, k=7)
    completions = list(map(program, programs))
    completions.insert(rng.randrange(7), "prose, which is asked for again")
    kept, warning = programs_kept(played(url, tmp_path / "in", completions))
    assert (kept[:-1], "final(" in kept[-1], warning) == ([one for one in programs if one in SOUND], True, "")


def test_the_last_program_of_an_episode_that_ran_out_of_turns_is_counted_as_unknown(url, tmp_path):
    kept, warning = programs_kept(played(url, tmp_path / "in", [program("nope.x()")] * 8))
    assert (len(kept), "cannot tell whether 1 kept program failed" in warning) == (1, True)
