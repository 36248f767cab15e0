"""A model and a server that take simulated time, so that tests of pace do not depend on the machine's speed."""

import threading

from support import eventually, forward

from graphjin_env import PolicyError, Runner
from graphjin_env.sandbox import Solver

FOR_EVER = 10**9
solve = Solver()


class Simulation:
    """The clock moves only while every open episode is waiting for it.

    `seconds(state)` is how long a model call takes, and `answer(state)` what it gives. `troubles` lists each part's
    outages and freezes as (what, from, until), in seconds since the start.
    """

    def __init__(self, box, peer, clock):
        self.seconds, self.answer, self.troubles = (lambda state: 2), solve, []
        self.url = peer(self._serve).url
        self._box, self._clock, self._began = box, clock, clock.now
        self._asleep = {}  # For each episode, whether it may go on.
        self._ticked = threading.Condition()
        self._is_over = False

    @property
    def time(self):
        return self._clock.now - self._began

    def policy(self, state):
        if self._has("model down"):
            raise PolicyError("the model is down")
        due = self.time + self.seconds(state)
        self._sleep(state.episode_id, lambda: self.time >= due and not self._has("model frozen"))
        return self.answer(state)

    def run(self, tasks, n=1, **options):
        """Each episode, in order."""
        groups = {}
        with Runner(self.url, self.policy, **options) as runner, runner.queue() as work:
            for task in runner.tasks(tasks):
                work.submit(task, n)
            while work.pending:
                assert self.time < 20_000, "the run never ended"
                if done := work.get(0):
                    groups[done[0]] = done[1]
                else:
                    eventually(lambda: self._is_at_rest(runner))
                    self._tick()
            self.state = runner.state()
        return [episode for ticket in sorted(groups) for episode in groups[ticket]]

    def close(self):
        with self._ticked:
            self._is_over = True
            self._ticked.notify_all()

    def _has(self, trouble):
        return any(what == trouble and start <= self.time < end for what, start, end in self.troubles)

    def _serve(self, request):
        if request.method == "POST" and self._has("server down"):
            return 503, {}
        if request.path == "/step":
            self._sleep(request.json["episode_id"], lambda: not self._has("server frozen"))
        status, body, headers = forward(request, self._box.url)
        if "score" in body and self._has("support model down"):
            body |= {"status": "error", "reward": 0.9, "score": {"failure_category": "environment_failure"}}
        return status, body, headers

    def _sleep(self, episode_id, may_go_on):
        with self._ticked:
            self._asleep[episode_id] = may_go_on
            self._ticked.wait_for(lambda: self._is_over or may_go_on())
            del self._asleep[episode_id]

    def _is_at_rest(self, runner):
        running, is_open = runner.state()["running"], list(self._box._pool.episodes)
        if any(slot.outcome for slot in list(runner._worlds.slots)):  # Its world is just being given back.
            return False
        with self._ticked:
            return len(is_open) == running and all(one in self._asleep and not self._asleep[one]() for one in is_open)

    def _tick(self):
        stopped_for = sum(end - start for what, start, end in self.troubles if what == "we stop" and start == self.time)
        self._clock.advance(stopped_for or 1)
        with self._ticked:
            self._ticked.notify_all()
