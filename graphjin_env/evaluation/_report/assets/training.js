// The training logs: their curves and histories, and the groups of one step.

function signed(value) {
  const size = Math.abs(value);
  return size ? `${value < 0 ? "−" : "+"}${size < 0.01 ? size.toPrecision(1) : size.toFixed(2)}` : "0";
}

// Without a stretch, an address means the step's copy in the history. Without a step, it means the latest.
function stepIn(state) {
  const log = state.log ? named(trainings, state.log) : trainings.find(({ steps }) => steps.length);
  const fits = ({ step, stretch }) =>
    (!state.step || String(step) === state.step) && (!state.stretch || String(stretch) === state.stretch);
  return log?.history.findLast(fits) ?? log?.steps.findLast(fits);
}

const abandonedNote = ({ abandoned }) =>
  abandoned && caution("this step was abandoned: the run went on from an earlier checkpoint");

function historyOf(log) {
  if (!log.steps.length) return h("p.note", nameTag(log, "b"), " has no whole batch yet.");
  const range = (steps) =>
    steps.length > 1 ? `steps ${steps[0].step} to ${steps.at(-1).step}` : `step ${steps[0].step}`;
  const events = [];
  for (const stretch of new Set(log.steps.map((step) => step.stretch))) {
    const steps = log.steps.filter((step) => step.stretch === stretch);
    const resume = log.resumes.find((one) => one.stretch === stretch);
    const changes = resume && changesText(resume.changes);
    const abandoned = steps.filter((step) => step.abandoned);
    const opening = resume?.step ? `Resumed at step ${resume.step}` : "Started anew";
    if (resume) events.push([link(steps[0].state, opening), changes && ` with ${changes}`]);
    if (abandoned.length) events.push(["Abandoned ", link(abandoned[0].state, range(abandoned))]);
  }
  const about = `${counted(log.history.length, "step")}, ${counted(log.episodes, "episode")}, ${log.settings}.`;
  return h(
    "div.history",
    h("p", h(`i.key.${log.series}`), nameTag(log, "b"), " ", h("span.soft", about)),
    firstFew(events, 8, (event) => h("p.note", event, ".")),
    log.warnings.map(caution),
  );
}

// A group opens at its attempt that was pushed up the most.
const groupOpens = ({ attempts }) => leastBy(attempts, ({ advantage }) => -advantage).state;

function pushed(attempt) {
  const { advantage, trainedReward } = attempt;
  const [direction, arrow] = advantage > 0 ? ["up", "▲"] : advantage < 0 ? ["down", "▼"] : ["level", ""];
  return h(
    `span.pushed.${direction}`,
    mark(attempt, { tabindex: -1, href: address(attempt.state) }),
    h("span.reward", trainedReward == null ? "none" : trainedReward.toFixed(2)),
    h("span.advantage", arrow, signed(advantage)),
  );
}

function groupRow(group, number) {
  const { task, attempts, replaced } = group;
  const about = [
    kindOf(task, "category"),
    attempts.every(({ advantage }) => !advantage) && "no gradient",
    replaced && "replaced by a refill",
  ];
  const title = h("a", { id: `row-${number}`, href: address(groupOpens(group)) }, question(task));
  return h(
    "div.row.group",
    h("div.what", title, h("small", about.filter(Boolean).join(" · "))),
    h("div.attempts", attempts.map(pushed)),
  );
}

// Previous and Next stay within the history, or within the abandoned steps.
function stepControls(chosen) {
  const { log } = chosen;
  const line = linesOf(log).find((steps) => steps.includes(chosen));
  const position = line.indexOf(chosen);
  const number = h("input", {
    id: "step",
    type: "number",
    value: chosen.step,
    onchange: () => goTo(leastBy(log.history, ({ step }) => Math.abs(step - Number(number.value))).state),
  });
  const logs = trainings.filter(({ steps }) => steps.length);
  const landmark = ([label, [stretch, step]], index) =>
    stepLink(`landmark-${index}`, label, { view: "training", log: log.id, stretch, step });
  return h(
    "div.stepper",
    logs.length > 1 && logChoice("Log", "log", logs, log, (other) => goTo({ view: "training", log: other.id })),
    stepLink("previous", "Previous", line[position - 1]?.state),
    h("label", "Step ", number),
    stepLink("next", "Next", line[position + 1]?.state),
    Object.entries(log.landmarks).map(landmark),
  );
}

function trainingView(state) {
  const chosen = stepIn(state) ?? (!state.step && stepIn({}));
  if (!chosen) return !state.step && section("Training", null, trainings.map(historyOf));
  history.replaceState(history.state, "", address({ ...chosen.state, row: state.row }));
  return [
    curves(chosen),
    h("section", trainings.map(historyOf), sampleNote()),
    section(
      `The groups of step ${chosen.step}`,
      "Under each attempt are the reward that it was trained on, and its advantage before any scaling.",
      stepControls(chosen),
      abandonedNote(chosen),
      h("div.list", groupsOf(chosen).map(groupRow)),
      legend(),
    ),
    provenance(trainings),
  ];
}
