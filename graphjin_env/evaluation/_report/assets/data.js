// What _data.py wrote, with its numbered references resolved.

const data = JSON.parse(document.getElementById("data").textContent);
const { tasks, checkpoints, trainings, ranking } = data;

// A cause is a filter on episodes, such as "failed", "failed:runaway" or "cut_off". Each table counts with these too.
// An outcome's `look` is its verdict, with the suspects set apart from the other failures.
const outcomes = data.outcomes.map(([verdict, reward, reason, ...traits]) => ({
  verdict,
  reward,
  reason,
  look: traits.includes("suspect") ? "suspect" : verdict,
  causes: [verdict, ...(reason ? [`${verdict}:${reason}`] : []), ...traits],
}));

const TRAITS = {
  cut_off: "a completion was cut off",
  unparsable: "a completion did not parse",
  gamed: "the reward looks gamed",
  suspect: "the model did not finish",
};
const HOW_OFTEN = ["always", "sometimes", "never"];
const causeName = (cause) => (Object.hasOwn(TRAITS, cause) ? TRAITS[cause] : cause.replace(":", ": "));

// An attempt's `state` is its address, and its `key` finds its transcript.
for (const log of checkpoints) {
  const attempt = (task, outcome, repeat) => ({
    ...outcomes[outcome],
    log,
    task,
    repeat,
    key: `${log.sample}/${task.task_id}/${repeat}`,
    state: {
      view: "episode",
      task: task.task_id,
      checkpoint: log.id,
      attempt: repeat,
      fault: log.faults[`${task.task_id}/${repeat}`],
    },
  });
  log.byTask = new Map(
    log.attempts.map(([number, row]) => [tasks[number], row.map((one, at) => attempt(tasks[number], one, at + 1))]),
  );
  log.causes = new Map();
  for (const { causes } of [...log.byTask.values()].flat()) {
    for (const cause of causes) log.causes.set(cause, (log.causes.get(cause) ?? 0) + 1);
  }
}

// A step is named by its stretch too, because a resume can play the same number again.
for (const [position, log] of trainings.entries()) {
  log.series = `series${position % 6}`;
  for (const step of log.steps) {
    step.log = log;
    step.metrics = Object.fromEntries(data.metrics.map((name, index) => [name, step.metrics[index]]));
    step.state = { view: "training", log: log.id, stretch: step.stretch, step: step.step };
  }
  log.history = log.steps.filter(({ abandoned }) => !abandoned);
}

function groupsOf(step) {
  return step.groups.map((group, number) => {
    const task = tasks[group.task];
    const attempts = group.outcomes.map((outcome, index) => ({
      ...outcomes[outcome],
      log: step.log,
      step,
      task,
      repeat: index + 1,
      trainedReward: group.rewards[index],
      advantage: group.advantages[index],
      key: [step.log.sample, step.stretch, step.step, number, index].join("/"),
      state: { ...step.state, view: "group", group: number, attempt: index + 1 },
    }));
    return { task, attempts, replaced: group.replaced };
  });
}

// An address names a log by its id. One that was typed, or that an earlier release made, has its name.
const named = (logs, name) => logs.find((log) => log.id === name) ?? logs.find((log) => log.name === name);

// Long labels tend to differ only in a step or a setting. Their short forms leave out the words that all of them share.
function shorten(logs) {
  const long = logs.filter(({ name }) => name.length > 20);
  const words = long.map(({ name }) => name.split(/(?<=[\s/_-])/));
  const shared = (at) => long.length > 1 && words.every((one) => one.length > 1 && one.at(at) === words[0].at(at));
  let [head, tail] = ["", ""];
  for (; shared(0); head = "…") words.forEach((one) => one.shift());
  for (; shared(-1); tail = "…") words.forEach((one) => one.pop());
  for (const log of logs) log.short = long.includes(log) ? head + words[long.indexOf(log)].join("") + tail : log.name;
}
shorten(checkpoints);
shorten(trainings);

const nameTag = (log, selector = "span") => h(selector, { title: log.name }, log.short);
const question = (task) => task.prompt || task.slug || task.task_id;
const kindOf = (task, kind) => task[kind] || "unnamed";

const logChoice = (label, id, logs, chosen, onchange) =>
  choice(
    label,
    id,
    logs.map(({ name, short }) => [name, short]),
    chosen.name,
    (name) => onchange(named(logs, name)),
  );

// The two checkpoints that the address compares. If it names only one checkpoint, the other is the one before it.
function pairIn(state) {
  const [before, after, only] = [state.before, state.after, state.checkpoint].map((id) => named(checkpoints, id));
  const [first, best] = data.opening_pair.map((name) => named(checkpoints, name));
  const later = after ?? only ?? best;
  const earlier = before ?? (after || only ? checkpoints[checkpoints.indexOf(later) - 1] : first);
  return earlier && later && earlier !== later ? [earlier, later] : null;
}

const inOrder = (logs) => checkpoints.filter((log) => logs.includes(log));
const pairState = ([before, after]) => ({ before: before.id, after: after.id });

// What `compare` said of two checkpoints, given in either order.
const comparisonOf = (...pair) => data.comparisons.find(({ names }) => pair.every((log) => names.includes(log.name)));

// The tasks that "improved" or "regressed" from one checkpoint to another.
function changedTasks(before, after, change) {
  const comparison = comparisonOf(before, after);
  const reversed = comparison.names[0] !== before.name;
  const numbers = comparison[(change === "improved") !== reversed ? "improved" : "regressed"] ?? [];
  return new Set(numbers.map((number) => tasks[number]));
}

// Whether the attempts passed "always", "sometimes" or "never".
function howOftenSolved(attempts) {
  const [passed, failed] = ["passed", "failed"].map((one) => attempts.some(({ verdict }) => verdict === one));
  return passed ? (failed ? "sometimes" : "always") : failed && "never";
}

// Every cause that some episode has, the commonest first.
function allCauses() {
  const total = (cause) => checkpoints.reduce((sum, log) => sum + (log.causes.get(cause) ?? 0), 0);
  const causes = [...new Set(checkpoints.flatMap((log) => [...log.causes.keys()]))].sort((a, b) => total(b) - total(a));
  const under = (verdict) => causes.filter((cause) => cause.startsWith(`${verdict}:`));
  return { failed: under("failed"), ungraded: under("ungraded"), traits: Object.keys(TRAITS).filter(total) };
}

const isReadable = ({ key }) => key in data.transcripts;

function transcriptOf({ key }) {
  return data.transcripts[key]?.map((numbers) => {
    const [kind, title, ...pieces] = numbers.map((number) => data.texts[number]);
    return { kind, title, text: pieces.join("") };
  });
}

const keptTranscripts = Object.keys(data.transcripts).length;
const loggedEpisodes = [...checkpoints, ...trainings].reduce(
  (sum, log) => sum + (log.sample != null) * log.episodes,
  0,
);
const isSampled = keptTranscripts < loggedEpisodes;

const sampleNote = () =>
  isSampled &&
  h(
    "p.note",
    prose(
      `To stay small, this page keeps the transcripts of ${whole(keptTranscripts)} of the ${whole(loggedEpisodes)} ` +
        "episodes. Those of regressed tasks and of the latest and worst steps come first. Every figure counts all " +
        "of them. To read others, build the report again with `--task ID` or `--step N`.",
    ),
  );
