// One episode beside another: the same task from another checkpoint, or another attempt of the same group.

// `stateFor` gives the address that shows another of `attempts` in this pane.
function pane(id, title, attempt, attempts, stateFor) {
  const tab = (one) =>
    mark(one, { id: `${id}-${one.repeat}`, href: address(stateFor(one)), "aria-current": one === attempt && "true" });
  const isShaped = attempt.trainedReward != null && Math.abs(attempt.trainedReward - attempt.reward) > 0.005;
  const facts = [
    attempt.reward != null && `reward ${attempt.reward.toFixed(2)}`,
    `attempt ${attempt.repeat} of ${attempts.length}`,
    isShaped && `trained on ${attempt.trainedReward}`,
    attempt.trainedReward != null && `advantage ${signed(attempt.advantage)}`,
  ];
  return h(
    "article.pane",
    h("div.top", title, h("span.marks", { role: "group", "aria-label": "Attempts" }, attempts.map(tab))),
    attempt.log.short.includes("…") && h("p.hint", attempt.log.name),
    h("p.outcome", h(`b.${attempt.look}`, verdictText(attempt)), ["", ...facts.filter(Boolean)].join(" · ")),
    transcriptView(attempt),
  );
}

const taskHeading = (task) => [
  h("h2.question", question(task)),
  h("p.hint", [kindOf(task, "category"), task.difficulty, task.task_id].filter(Boolean).join(" · ")),
];

// The way back to the list, and the rows above and below this one. `rows` are their addresses.
function walk(label, list, rows, position) {
  return h(
    "div.stepper",
    stepLink("back", `← ${label}`, list),
    position >= 0 && [
      stepLink("previous", "Previous", rows[position - 1]),
      stepLink("next", "Next", rows[position + 1]),
      h("span.soft", `${position + 1} of ${whole(rows.length)}`),
    ],
  );
}

// The attempt that has most to say beside another is one that ended differently, and not by a fault.
function contrasting(attempts, attempt) {
  const settled = ({ look }) => look !== "ungraded";
  return bestOf(
    attempts.filter((one) => one !== attempt),
    (one) => settled(one) && (one.look === "passed") !== (attempt.look === "passed"),
    (one) => settled(one) && (one.reward !== attempt.reward || one.advantage !== attempt.advantage),
    settled,
  );
}

function episodeView(state) {
  const task = tasks.find(({ task_id }) => task_id === state.task);
  const log = named(checkpoints, state.checkpoint);
  const attempt = log?.byTask.get(task)?.[state.attempt - 1];
  if (!attempt) return null;
  const withTask = checkpoints.filter((one) => one.byTask.has(task));
  const others = withTask.filter((one) => one !== log);
  const other = named(others, state.beside) ?? withTask[withTask.indexOf(log) - 1] ?? others[0];
  const theirs = other?.byTask.get(task);
  const beside = other && (theirs[state.beside_attempt - 1] ?? contrasting(theirs, attempt));
  const wasReplaced = [
    [state.fault, attempt],
    [state.beside_fault, beside],
  ].some(([fault, now]) => fault && fault !== now?.state.fault);
  const showing = (ours, besideIt) => ({
    ...ours.state,
    beside: besideIt?.log.id,
    beside_attempt: besideIt?.repeat,
    beside_fault: besideIt?.state.fault,
    list: state.list,
  });
  if (!wasReplaced) history.replaceState(history.state, "", address(showing(attempt, beside)));

  const contrastingIn = (chosen, one) => contrasting(chosen.byTask.get(task), one);
  const first = logChoice("Checkpoint", "checkpoint", withTask, log, (chosen) =>
    goTo(chosen === other ? showing(beside, attempt) : showing(contrastingIn(chosen, beside), beside)),
  );
  const second =
    other && logChoice("Beside", "beside", others, other, (one) => goTo(showing(attempt, contrastingIn(one, attempt))));
  const list = Object.fromEntries(new URLSearchParams(state.list));
  const { rows } = matchingTasks(list);
  return [
    walk(
      "Back to the list",
      { ...list, view: "tasks", row: task.task_id },
      rows.map(({ opens }) => opens),
      rows.findIndex((row) => row.task === task),
    ),
    wasReplaced && caution("this link was to an episode that a resume has since replaced with the one shown here"),
    taskHeading(task),
    h(
      "div.panes",
      pane("attempt", first, attempt, log.byTask.get(task), (one) => showing(one, beside)),
      other && pane("beside", second, beside, theirs, (one) => showing(attempt, one)),
    ),
  ];
}

function groupView(state) {
  const step = stepIn(state);
  const groups = step ? groupsOf(step) : [];
  const { task, attempts } = groups[state.group] ?? {};
  const attempt = attempts?.[state.attempt - 1];
  if (!attempt) return null;
  const beside = attempts[state.beside_attempt - 1] ?? contrasting(attempts, attempt);
  const showing = (ours, besideIt) => ({ ...ours.state, beside_attempt: besideIt?.repeat });
  const copies = state.stretch ? 1 : step.log.steps.filter((one) => one.step === step.step).length;
  if (copies === 1) history.replaceState(history.state, "", address(showing(attempt, beside)));

  const title = () => h("b", `${step.log.short}, step ${step.step}`);
  const list = { ...step.state, row: state.group };
  return [
    walk(`The groups of step ${step.step}`, list, groups.map(groupOpens), Number(state.group)),
    copies > 1 && caution(`step ${step.step} was played ${copies} times, and this link does not say which it meant`),
    abandonedNote(step),
    taskHeading(task),
    h(
      "div.panes",
      pane("attempt", title(), attempt, attempts, (one) => showing(one, beside)),
      beside && pane("beside", title(), beside, attempts, (one) => showing(attempt, one)),
    ),
  ];
}
