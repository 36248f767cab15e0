// What `page_data` wrote, with its numbered references resolved.

const data = JSON.parse(document.getElementById("data").textContent);
const { tasks, checkpoints, trainings, ranking } = data;
const logs = [...checkpoints, ...trainings];

// A cause is a filter on episodes, such as "failed", "failed:runaway" or "cut_off". Each table counts with these too.
// An outcome's `look` is its verdict, unless it has a trait that matters more.
const outcomes = data.outcomes.map(([verdict, reward, reason, ...traits]) => ({
  verdict,
  reward,
  reason,
  look: ["unsafe", "gamed", "suspect"].find((trait) => traits.includes(trait)) ?? verdict,
  gaming: traits.find((trait) => trait.startsWith("gamed:")),
  causes: [verdict, ...(reason ? [`${verdict}:${reason}`] : []), ...traits],
}));

const CAUSE_NAMES = new Map([
  ["unchecked", "never checked for safety"],
  ["suspect", "failed to finish"],
  ["cut_off", "a completion was cut off"],
  ["unparsable", "a completion did not parse"],
  ["gamed:empty_program", "gamed by an empty program"],
  ["gamed:many_numbers", "gamed by a list of guesses"],
  ["gamed:no_tool_call", "gamed by an answer without a tool call"],
  ["gamed:failed_query", "gamed by a query that never ran"],
  ["gamed:claimed_success", "gamed by a claim of success"],
]);
const causeName = (cause) => CAUSE_NAMES.get(cause) ?? cause.replace(":", ": ");

// A group is the attempts at one task, by one checkpoint or in one step of training. `place` says where it is: its
// `state` is its address, and its `key` finds its transcripts.
function addGroup(log, group, place) {
  Object.assign(group, place, { log, task: tasks[group.task] });
  group.attempts = group.outcomes.map((outcome, index) => ({
    ...outcomes[outcome],
    group,
    repeat: index + 1,
    fault: group.faults?.[index],
    trainedReward: group.rewards?.[index],
    advantage: group.advantages?.[index],
  }));
  if (!log.byTask.has(group.task)) log.byTask.set(group.task, []);
  log.byTask.get(group.task).push(group);
  for (const cause of group.attempts.flatMap(({ causes }) => causes)) {
    log.causes.set(cause, (log.causes.get(cause) ?? 0) + 1);
  }
}

// Long labels tend to differ only in a step or a setting. Their short forms leave out the words that all of them share,
// and keep what a name adds to tell equal labels apart. A number stays with the word before it.
function shorten(family) {
  const stem = ({ label, name }) => (label ? name.slice(0, label.length) : name);
  const long = family.filter((log) => stem(log).length > 20);
  const words = long.map((log) => stem(log).split(/(?<=[\s/_-])(?=\D)/));
  const shared = (at) => long.length > 1 && words.every((one) => one.length > 1 && one.at(at) === words[0].at(at));
  let [head, tail] = ["", ""];
  for (; shared(0); head = "…") words.forEach((one) => one.shift());
  for (; shared(-1); tail = "…") words.forEach((one) => one.pop());
  for (const log of family) {
    const kept = words[long.indexOf(log)];
    log.short = kept ? head + kept.join("") + tail + log.name.slice(stem(log).length) : log.name;
  }
}
[checkpoints, trainings].forEach(shorten);
for (const log of logs) Object.assign(log, { byTask: new Map(), causes: new Map() });

for (const log of checkpoints) {
  const { id, name, short } = log;
  log.state = { checkpoint: id };
  for (const group of log.groups) {
    const task = tasks[group.task].task_id;
    addGroup(log, group, { id, name, short, key: task, state: { view: "episode", task, ...log.state } });
  }
}

// A step is named by its segment too, because a resume can play the same number again.
// Addresses and stored logs call a segment `stretch`.
for (const [position, log] of trainings.entries()) {
  log.state = { log: log.id };
  log.series = `series${position % 6}`;
  log.history = log.steps.filter(({ abandoned }) => !abandoned);
  for (const step of log.steps) {
    step.log = log;
    step.metrics = Object.fromEntries(Object.keys(data.curves).map((name, index) => [name, step.metrics[index]]));
    step.state = { view: "training", ...log.state, stretch: step.segment, step: step.step };
    const short = `step ${step.step}${step.abandoned ? ", abandoned" : ""}`;
    for (const [number, group] of step.groups.entries()) {
      const [id, state] = [`${step.segment}/${step.step}/${number}`, { ...step.state, view: "group", group: number }];
      addGroup(log, group, { id, name: id, short, key: id, state, step });
    }
  }
}

const groupsAt = (task, among) => among.flatMap((log) => log.byTask.get(task) ?? []);
const stateOf = ({ group, repeat, fault }) => ({ ...group.state, attempt: repeat, fault });
const causesIn = (among) => distinct(among.flatMap((log) => [...log.causes.keys()])).sort();

// An address names a log by its id. One that was typed has its name.
const named = (among, name) => among.find((one) => one.id === name) ?? among.find((one) => one.name === name);
const nameTag = (log, selector = "span") => h(selector, { title: log.name }, log.short);
const question = (task) => task.prompt || task.slug || task.task_id;
const kindOf = (task, kind) => task[kind] || "unnamed";

// A drop-down list of logs, or of groups.
function namedChoice(label, id, among, chosen, onchange) {
  const options = among.map(({ name, short }) => [name, short]);
  return choice(label, id, options, chosen.name, (name) => onchange(named(among, name)));
}

// The two checkpoints that the address compares, or else those that the page opens with. Null if there are not two.
function pairIn(state) {
  const chosen = [state.before, state.after].map((id) => named(checkpoints, id));
  if (chosen.every(Boolean) && chosen[0] !== chosen[1]) return chosen;
  return checkpoints.length > 1 ? data.opening_pair.map((name) => named(checkpoints, name)) : null;
}

const inOrder = (some) => checkpoints.filter((log) => some.includes(log));
const pairState = ([before, after]) => ({ before: before.id, after: after.id });

// What `compare` said of two checkpoints, given in either order.
const comparisonOf = (...pair) => data.comparisons.find(({ names }) => pair.every((log) => names.includes(log.name)));

const transcriptOf = ({ group, repeat }) => data.transcripts[`${group.log.sample}/${group.key}/${repeat}`];
const keptTranscripts = Object.keys(data.transcripts).length;
const loggedEpisodes = sum(logs.filter(({ sample }) => sample != null).map(({ episodes }) => episodes));
const isSampled = keptTranscripts < loggedEpisodes;

function sampleNote() {
  const text =
    `To stay small, this page keeps the transcripts of ${whole(keptTranscripts)} of the ${whole(loggedEpisodes)} ` +
    "episodes. Those of regressed tasks and of the latest and worst steps come first. Every figure counts all " +
    "of them. To read others, build the report again with `--task ID` or `--step N`.";
  return isSampled && h("p.note", prose(text));
}
