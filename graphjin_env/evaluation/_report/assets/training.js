// A training log: its curves, and the groups of one step.

const share = { format: percent, axis: (rate) => `${100 * rate}%` };
const CHARTS = [
  { title: "Reward", series: { reward: "" }, format: decimal(3), axis: whole },
  { title: "Pass rate", series: { pass_rate: "" }, ...share },
  { title: "Groups that differ", series: { groups_that_differ: "" }, ...share },
  { title: "Faults", series: { ungraded: "ungraded", retried: "retried" }, format: whole },
  { title: "Lag", series: { "lag/mean": "mean", "lag/max": "max" }, format: decimal(1), axis: whole },
  {
    title: "Completions",
    series: { "completions/cut_off": "cut off", "completions/unparsable": "unparsable" },
    ...share,
  },
];

const stepAddress = (log, { step }) => address({ view: "training", log: log.name, step });

function curves(log, chosen) {
  if (!log.steps.length) return section(log.name, "This training log has no whole batch yet.");
  const size = stepsPerPoint(log.steps);
  const about = [counted(log.steps.length, "step"), counted(log.episodes, "episode"), log.settings].join(" · ");
  const open = (step) => (location.hash = stepAddress(log, step));
  return section(
    `Training: ${log.name}`,
    `${about}. ${size > 1 ? `Each point is the mean of ${size} steps. ` : ""}` + "Click a curve to open a step.",
    h(
      "div.charts",
      CHARTS.map((one) => chart(one, log.steps, chosen, open)),
    ),
    [...log.notes, sampleNote(log)].filter(Boolean).map((note) => h("p.note", note)),
  );
}

function groupRow({ task, differs, attempts }) {
  const rewards = attempts.map(({ reward }) => reward).filter((reward) => reward != null);
  const about = categoryOf(task) + (attempts[0].key in attempts[0].log.transcripts ? "" : " · not in the sample");
  const mean = rewards.length ? rewards.reduce((sum, reward) => sum + reward) / rewards.length : null;
  return h(
    "div.row",
    h("div.what", link(attempts[0].state, question(task)), h("small", about)),
    h("div.cell", marks(attempts)),
    h("div.cell", h("small.name", "Mean reward"), decimal(2)(mean)),
    h("div.cell", h("small.name", "Rewards"), differs ? "differ" : h("span.soft", "no gradient")),
  );
}

function trainingView(state) {
  const log = state.log ? named(trainings, state.log) : trainings[0];
  if (!log?.steps.length) return log && curves(log);
  const chosen = state.step ? log.steps.find(({ step }) => String(step) === state.step) : log.steps.at(-1);
  if (!chosen) return null;
  history.replaceState(null, "", stepAddress(log, chosen));

  const position = log.steps.indexOf(chosen);
  const closest = (steps, step) =>
    steps.reduce((best, one) => (Math.abs(one.step - step) < Math.abs(best.step - step) ? one : best));
  const neighbour = (id, label, step) => h("a.button", { id, href: stepAddress(log, step ?? chosen) }, label);
  const number = h("input", {
    id: "step",
    type: "number",
    value: chosen.step,
    min: log.steps[0].step,
    max: log.steps.at(-1).step,
    onchange: () => (location.hash = stepAddress(log, closest(log.steps, Number(number.value)))),
  });
  const sampled = log.steps.filter(({ step }) => `${step}/0/0` in log.transcripts);
  const nearest = sampled.length > 0 && closest(sampled, chosen.step);
  const logs = trainings.map(({ name }) => [name, name]);
  const head = ["Attempts", "Mean reward", "Rewards"].map((title) => h("div.cell", title));
  return [
    logs.length > 1 &&
      choice("Log", "log", logs, log.name, (name) => (location.hash = address({ view: "training", log: name }))),
    curves(log, chosen),
    section(
      `The groups of step ${chosen.step}`,
      null,
      h(
        "div.stepper",
        neighbour("previous", "Previous", log.steps[position - 1]),
        h("label", "Step ", number),
        neighbour("next", "Next", log.steps[position + 1]),
      ),
      nearest &&
        nearest !== chosen &&
        h(
          "p.hint",
          "No transcript of this step is in the sample. The nearest are in ",
          h("a", { href: stepAddress(log, nearest) }, `step ${nearest.step}`),
          ".",
        ),
      h("div.list", h("div.row.head", h("div.what", "Task"), head), groupsOf(log, chosen).map(groupRow)),
    ),
    provenance([log]),
  ];
}
