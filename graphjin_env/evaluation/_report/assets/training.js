// The training logs: their curves and histories, and the groups of one step.

function signed(value) {
  const size = Math.abs(value);
  return size ? `${value < 0 ? "−" : "+"}${size < 0.01 ? size.toPrecision(1) : size.toFixed(2)}` : "0";
}

// Without a segment, an address means the step's copy in the history. Without a step, it means the latest.
function stepIn(state) {
  const log = state.log ? named(trainings, state.log) : trainings.find(({ steps }) => steps.length);
  const fits = ({ step, segment }) =>
    (!state.step || String(step) === state.step) && (!state.stretch || String(segment) === state.stretch);
  return log?.history.findLast(fits) ?? log?.steps.findLast(fits);
}

const abandonedNote = ({ abandoned }) =>
  abandoned && caution("this step was abandoned: the run went on from an earlier checkpoint");

function historyOf(log) {
  if (!log.steps.length) return h("p.note", nameTag(log, "b"), " has no whole batch yet.");
  const range = (steps) =>
    steps.length > 1 ? `steps ${steps[0].step} to ${steps.at(-1).step}` : `step ${steps[0].step}`;
  const events = [];
  for (const segment of distinct(log.steps.map((step) => step.segment))) {
    const steps = log.steps.filter((step) => step.segment === segment);
    const resume = log.resumes.find((one) => one.segment === segment);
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
const groupOpens = ({ attempts }) => stateOf(leastBy(attempts, ({ advantage }) => -advantage));

function pushed(attempt) {
  const { advantage, trainedReward, look } = attempt;
  return h(
    "span.pushed",
    mark(attempt, stateOf(attempt)),
    h("span.reward", trainedReward == null ? "none" : trainedReward.toFixed(2)),
    h(`span.advantage.${direction(attempt) ?? "soft"}`, signed(advantage)),
    ["gamed", "unsafe"].includes(look) && h(`b.${look}`, look),
  );
}

function groupRow(group, number) {
  const { task, attempts, replaced } = group;
  const about = [
    kindOf(task, "category"),
    attempts.every(({ advantage }) => !advantage) && "no gradient",
    replaced && "replaced by a refill",
    ...distinct(attempts.map(({ gaming }) => gaming && causeName(gaming))),
  ];
  const title = h("a", { id: `row-${number}`, href: address(groupOpens(group)) }, question(task));
  const what = h("div.what", title, h("small", joined(about), " · ", followLink(group, "Follow this task")));
  return h("div.row", what, h("div.attempts", attempts.map(pushed)));
}

// Previous and Next stay within the history, or within the abandoned steps. So does a typed step, if it is among them.
function stepControls(chosen) {
  const { log } = chosen;
  const line = linesOf(log).find((steps) => steps.includes(chosen));
  const position = line.indexOf(chosen);
  const goNear = (steps, wanted) => goTo(leastBy(steps, ({ step }) => Math.abs(step - wanted)).state);
  const onchange = ({ target }) => goNear([...line, ...log.history], target.value || chosen.step);
  const begun = trainings.filter(({ history }) => history.length);
  const landmark = ([label, [segment, step]], index) =>
    stepLink(`landmark-${index}`, label, { ...chosen.state, stretch: segment, step });
  return h(
    "div.stepper",
    begun.length > 1 && namedChoice("Log", "log", begun, log, (other) => goNear(other.history, chosen.step)),
    stepLink("previous", "Previous", line[position - 1]?.state),
    h("label", "Step ", h("input", { id: "step", type: "number", value: chosen.step, onchange })),
    stepLink("next", "Next", line[position + 1]?.state),
    Object.entries(log.landmarks).map(landmark),
  );
}

function trainingView(state) {
  const chosen = stepIn(state) ?? (!state.step && stepIn({}));
  if (!chosen) return !state.step && section("Training", null, trainings.map(historyOf));
  const groups = section(
    `The groups of step ${chosen.step}`,
    "Under each attempt are the reward that it was trained on, and its advantage before any scaling.",
    stepControls(chosen),
    abandonedNote(chosen),
    h("div.list", chosen.groups.map(groupRow)),
    legend([chosen.log]),
  );
  if (state.step) history.replaceState(history.state, "", address({ ...chosen.state, row: state.row }));
  const histories = h("section", trainings.map(historyOf), sampleNote());
  return [curves(chosen), histories, h(state.step ? "div.changes" : "div", groups), provenance(trainings)];
}
