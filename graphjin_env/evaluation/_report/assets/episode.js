// One episode beside another: the same task from another checkpoint, or another attempt of the same group.

const block = (title, body) => h("div.part", h("h4", title), body);
const plain = (text, kind = "plain") => (text.trim() ? h(`pre.${kind}`, indented(text)) : h("p.hint", "empty"));

// How to draw each kind of part that _transcript.py yields.
const PARTS = {
  facts: ({ text }) => h("p.hint", text),
  heading: ({ title, text }) => h("h3.turn", title, h("small", text)),
  code: ({ title, text }) => block(title, text.trim() ? code(text) : plain(text)),
  output: ({ title, text }) => block(title, plain(text)),
  result: ({ title, text }) => block(title, plain(text, "result")),
  caution: ({ title, text }) => h("p.caution", h("b", `${title}: `), text),
  note: ({ title, text }) => h("p.note", h("b", `${title}: `), prose(text)),
  folded: ({ title, text }) => folded(title, () => plain(text, "result")),
  prompt: ({ messages }) => {
    const size = messages.reduce((sum, { text }) => sum + text.length, 0);
    const title = `Prompt (${counted(messages.length, "message")}, ${counted(size, "character")})`;
    return folded(title, () => messages.map(PARTS.result));
  },
  score: (part) => [scoreParts(part.text), PARTS.folded(part)],
};

function scoreParts(text) {
  let score;
  try {
    score = JSON.parse(text);
  } catch {
    return null; // It was too long to keep whole.
  }
  const checks = Object.entries(score.vector ?? {})
    .filter(([, value]) => typeof value === "boolean")
    .map(([name, met]) => {
      const verdict = met ? "passed" : "failed";
      return h(
        "span",
        h(`i.mark.${verdict}`, { role: "img", "aria-label": verdict }, SYMBOLS[verdict]),
        name.replace("_", " "),
      );
    });
  const findings = Object.entries(score).filter(([name]) => /_detail$|^(missing|forbidden|violation)_/.test(name));
  const finding = ([name, value]) =>
    h(
      "p.finding",
      h("span", `${name.replaceAll("_", " ")}: `),
      typeof value === "string" ? value : JSON.stringify(value),
    );
  return block("Score", [h("p.legend", checks), findings.map(finding)]);
}

function transcriptView(attempt) {
  const parts = transcriptOf(attempt);
  if (!parts) return h("p.note", prose(whyNoTranscript(attempt)));
  const merged = []; // A prompt's messages fold as one.
  for (const part of parts) {
    if (part.kind !== "prompt") merged.push(part);
    else if (merged.at(-1)?.messages) merged.at(-1).messages.push(part);
    else merged.push({ kind: "prompt", messages: [part] });
  }
  return merged.map((part) => PARTS[part.kind](part));
}

function whyNoTranscript({ log, reason }) {
  if (reason === "not_run") return "This attempt was not run.";
  return sampleNote(log) || "This run kept no transcripts: give `measure` a log to write with `out=`.";
}

// `stateFor` gives the address that shows another of `attempts` in this pane.
function pane(id, title, attempt, attempts, stateFor) {
  const tab = (one) =>
    mark(one, { id: `${id}-${one.repeat}`, href: address(stateFor(one)), "aria-current": one === attempt && "true" });
  return h(
    "article.pane",
    h("div.top", title, h("span.marks", { role: "group", "aria-label": "Attempts" }, attempts.map(tab))),
    attempt.log.short?.includes("…") && h("p.hint", attempt.log.name),
    h(
      "p.outcome",
      h(`b.${attempt.verdict}`, verdictText(attempt)),
      attempt.reward != null && ` · reward ${attempt.reward.toFixed(2)}`,
      ` · attempt ${attempt.repeat} of ${attempts.length}`,
    ),
    transcriptView(attempt),
  );
}

const taskHeading = (task) => [
  h("h2.question", question(task)),
  h("p.hint", [categoryOf(task), task.difficulty, task.task_id].filter(Boolean).join(" · ")),
];

// The attempt that has most to say beside another is a graded one that ended differently.
function contrasting(attempts, attempt) {
  const others = attempts.filter((one) => one !== attempt);
  const graded = others.filter(({ verdict }) => verdict !== "ungraded");
  return (
    graded.find(({ verdict }) => verdict !== attempt.verdict) ??
    graded.find(({ reward }) => reward !== attempt.reward) ??
    graded[0] ??
    others[0]
  );
}

function episodeView(state) {
  const task = tasks.find(({ task_id }) => task_id === state.task);
  const log = named(checkpoints, state.checkpoint);
  const attempt = log?.byTask.get(task)?.[state.attempt - 1];
  if (!attempt) return null;
  const others = checkpoints.filter((one) => one !== log && one.byTask.has(task));
  const other = named(others, state.beside) ?? named(others, neighbourOf(log)?.name) ?? others.at(-1);
  const theirs = other?.byTask.get(task);
  const beside = other && (theirs[state.beside_attempt - 1] ?? contrasting(theirs, attempt));
  state = { ...attempt.state, beside: other?.name, beside_attempt: beside?.repeat };
  history.replaceState(null, "", address(state));

  const picker = (label, id, logs, chosen, changes) =>
    choice(
      label,
      id,
      logs.map(({ name, short }) => [name, short]),
      chosen.name,
      (name) => {
        location.hash = address({ ...state, ...changes(name) });
      },
    );
  const withTask = checkpoints.filter((one) => one.byTask.has(task));
  const first = picker("Checkpoint", "checkpoint", withTask, log, (name) => ({
    checkpoint: name,
    attempt: 1,
    ...(name === other?.name && { beside: log.name, beside_attempt: attempt.repeat }),
  }));
  const second = other && picker("Beside", "beside", others, other, (name) => ({ beside: name, beside_attempt: null }));
  return [
    taskHeading(task),
    h(
      "div.panes",
      pane("attempt", first, attempt, log.byTask.get(task), (one) => ({ ...state, attempt: one.repeat })),
      other && pane("beside", second, beside, theirs, (one) => ({ ...state, beside_attempt: one.repeat })),
    ),
  ];
}

function groupView(state) {
  const log = named(trainings, state.log);
  const step = log?.steps.find((one) => String(one.step) === state.step);
  const { task, attempts } = (step && groupsOf(log, step)[state.group]) ?? {};
  const attempt = attempts?.[state.attempt - 1];
  if (!attempt) return null;
  const beside = attempts[state.beside_attempt - 1] ?? contrasting(attempts, attempt);
  state = { ...attempt.state, beside_attempt: beside?.repeat };
  history.replaceState(null, "", address(state));
  const title = () => h("b", `${log.name}, step ${step.step}`);
  return [
    h("p.hint", link({ view: "training", log: log.name, step: step.step }, `← The groups of step ${step.step}`)),
    taskHeading(task),
    h(
      "div.panes",
      pane("attempt", title(), attempt, attempts, (one) => ({ ...state, attempt: one.repeat })),
      beside && pane("beside", title(), beside, attempts, (one) => ({ ...state, beside_attempt: one.repeat })),
    ),
  ];
}
