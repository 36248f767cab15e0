// One episode beside another at the same task: from another checkpoint, another step, or the same group.

// `stateFor` gives the address that shows another attempt in this pane.
function pane(id, title, attempt, stateFor) {
  const { attempts, log } = attempt.group;
  const tab = (one) =>
    mark(one, stateFor(one), { id: `${id}-${one.repeat}`, "aria-current": one === attempt && "true" });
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
    log.short !== log.name && h("p.hint", log.name),
    h("p.outcome", h(`b.${attempt.look}`, outcomeText(attempt)), ` · ${joined(facts)}`),
    transcriptView(attempt),
  );
}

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
function contrasting({ attempts }, attempt) {
  const settled = ({ look }) => look !== "ungraded";
  const found = bestOf(
    attempts.filter((one) => one !== attempt),
    (one) => settled(one) && (one.look === "passed") !== (attempt.look === "passed"),
    (one) => settled(one) && (one.reward !== attempt.reward || one.advantage !== attempt.advantage),
    settled,
  );
  return found ?? attempt;
}

// The way back leads to the list of tasks that the reader came from, or else to the step.
function walkFrom({ task, step, state }, from) {
  if (step && !from) {
    const label = `The groups of step ${step.step}`;
    return walk(label, { ...step.state, row: state.group }, step.groups.map(groupOpens), state.group);
  }
  const list = Object.fromEntries(new URLSearchParams(from));
  const { rows } = matchingTasks(list);
  const [addresses, position] = [rows.map(({ opens }) => opens), rows.findIndex((row) => row.task === task)];
  return walk("Back to the list", { ...list, view: "tasks", row: task.task_id }, addresses, position);
}

function episodeView(state) {
  const task = tasks.find(({ task_id }) => task_id === state.task);
  const group =
    state.view === "group"
      ? stepIn(state)?.groups[state.group]
      : named(checkpoints, state.checkpoint)?.byTask.get(task)?.[0];
  const attempt = group?.attempts?.[state.attempt - 1];
  return attempt && episodeBeside(attempt, state);
}

function episodeBeside(attempt, state) {
  const { group } = attempt;
  const { log, task, step } = group;
  const groups = groupsAt(task, step ? [log] : checkpoints);
  const others = groups.filter((one) => one !== group || one.attempts.length > 1);
  const usual = step ? [group] : groupsAt(task, pairIn(state) ?? []).filter((one) => one !== group);
  const other = named(others, state.beside) ?? usual.find((one) => others.includes(one)) ?? others[0];
  const beside = other && (other.attempts[state.beside_attempt - 1] ?? contrasting(other, attempt));
  const showing = (ours, besideIt) => ({
    ...stateOf(ours),
    beside: besideIt?.group.id,
    beside_attempt: besideIt?.repeat,
    beside_fault: besideIt?.fault,
    list: state.list,
  });

  const differs = (fault, now) => fault && fault !== now?.fault;
  const copies = step && !state.stretch ? log.steps.filter((one) => one.step === step.step).length : 1;
  const doubts = [
    (differs(state.fault, attempt) || differs(state.beside_fault, beside)) &&
      "this link was to an episode that a resume has since replaced with the one shown here",
    copies > 1 && `step ${step.step} was played ${copies} times, and this link does not say which it meant`,
  ].filter(Boolean);
  if (!doubts.length) history.replaceState(history.state, "", address(showing(attempt, beside)));

  const first = namedChoice(step ? "Step" : "Checkpoint", "group", groups, group, (chosen) =>
    goTo(chosen === other ? showing(beside, attempt) : showing(contrasting(chosen, beside), beside)),
  );
  const second =
    other && namedChoice("Beside", "beside", others, other, (one) => goTo(showing(attempt, contrasting(one, attempt))));
  const about = joined([step && log.short, kindOf(task, "category"), task.difficulty, task.task_id]);
  return [
    walkFrom(group, state.list),
    doubts.map(caution),
    step && abandonedNote(step),
    h("h2.question", question(task)),
    h("p.hint", about, step && [" · ", followLink(group, "Follow this task")]),
    h(
      "div.panes",
      pane("attempt", first, attempt, (one) => showing(one, beside)),
      other && pane("beside", second, beside, (one) => showing(attempt, one)),
    ),
  ];
}
