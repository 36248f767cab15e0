// What _data.py wrote, with its numbered references resolved.

const data = JSON.parse(document.getElementById("data").textContent);
const { tasks, checkpoints, trainings } = data;

// A cause is a filter on episodes, such as "failed", "failed:runaway" or "cut_off". Each table counts with these too.
const outcomes = data.outcomes.map(([verdict, reward, reason, ...traits]) => {
  return { verdict, reward, reason, traits, causes: [verdict, ...(reason ? [`${verdict}:${reason}`] : []), ...traits] };
});

const TRAITS = {
  cut_off: "a completion was cut off",
  unparsable: "a completion did not parse",
  gamed: "the reward looks gamed",
  suspect: "the policy may have caused it",
};
const HOW_OFTEN = ["always", "sometimes", "never"];
const causeName = (cause) => (Object.hasOwn(TRAITS, cause) ? TRAITS[cause] : cause.replace(":", ": "));

// An attempt's `state` is its address, and its `key` finds its transcript in `log`.
for (const log of checkpoints) {
  log.byTask = new Map(
    log.attempts.map(([number, row]) => {
      const task = tasks[number];
      return [
        task,
        row.map((outcome, index) => ({
          ...outcomes[outcome],
          log,
          task,
          repeat: index + 1,
          key: `${task.task_id}/${index + 1}`,
          state: { view: "episode", task: task.task_id, checkpoint: log.name, attempt: index + 1 },
        })),
      ];
    }),
  );
  log.causes = new Map();
  for (const attempt of [...log.byTask.values()].flat()) {
    for (const cause of attempt.causes) log.causes.set(cause, (log.causes.get(cause) ?? 0) + 1);
  }
}

function groupsOf(log, { step, groups }) {
  return groups.map(([number, differs, ...row], group) => {
    const task = tasks[number];
    const attempts = row.map((outcome, index) => ({
      ...outcomes[outcome],
      log,
      task,
      repeat: index + 1,
      key: `${step}/${group}/${index}`,
      state: { view: "group", log: log.name, step, group, attempt: index + 1 },
    }));
    return { task, differs, attempts };
  });
}

for (const log of trainings) {
  log.steps = log.steps.map(([step, values, groups]) => {
    return { step, groups, metrics: Object.fromEntries(data.metrics.map((name, index) => [name, values[index]])) };
  });
}

const named = (logs, name) => logs.find((log) => log.name === name);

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

const shortName = (name) => named(checkpoints, name).short;
const nameTag = (name, selector = "span") => h(selector, { title: name }, shortName(name));
const question = (task) => task.prompt || task.slug || task.task_id;
const categoryOf = (task) => task.category || "unnamed";

// The checkpoint that another is judged against, unless the address says otherwise.
const neighbourOf = (log) => checkpoints[checkpoints.indexOf(log) - 1] ?? checkpoints[1];

// What `compare` said of two checkpoints, given in either order.
const comparisonOf = (one, other) =>
  data.comparisons.find(({ names }) => names.includes(one.name) && names.includes(other.name) && one !== other);

// The ids of the tasks that "improved" or "regressed" from one checkpoint to another.
function changedTasks(before, after, change) {
  const comparison = comparisonOf(before, after);
  const [improved, regressed] =
    comparison?.names[0] === before.name ? ["improved", "regressed"] : ["regressed", "improved"];
  return new Set(comparison?.[change === "improved" ? improved : regressed]?.map((number) => tasks[number].task_id));
}

// Whether the graded attempts passed "always", "sometimes" or "never".
function howOftenSolved(attempts) {
  const [passed, failed] = ["passed", "failed"].map((verdict) => attempts.some((one) => one.verdict === verdict));
  return passed ? (failed ? "sometimes" : "always") : failed && "never";
}

// Every cause that some episode has, the commonest first.
function allCauses() {
  const total = (cause) => checkpoints.reduce((sum, log) => sum + (log.causes.get(cause) ?? 0), 0);
  const causes = [...new Set(checkpoints.flatMap((log) => [...log.causes.keys()]))].sort((a, b) => total(b) - total(a));
  const under = (verdict) => causes.filter((cause) => cause.startsWith(`${verdict}:`));
  return { failed: under("failed"), ungraded: under("ungraded"), traits: Object.keys(TRAITS).filter(total) };
}

function transcriptOf({ log, key }) {
  return log.transcripts[key]?.map((numbers) => {
    const [kind, title, ...pieces] = numbers.map((number) => log.texts[number]);
    return { kind, title, text: pieces.join("") };
  });
}

function sampleNote(log) {
  const kept = Object.keys(log.transcripts).length;
  return log.sampling && kept < log.episodes
    ? `To stay small, this page keeps the transcripts of ${whole(kept)} of the ${whole(log.episodes)} episodes of ` +
        `${log.name}: ${log.sampling}, whatever their result. Every figure counts all of them.`
    : "";
}
