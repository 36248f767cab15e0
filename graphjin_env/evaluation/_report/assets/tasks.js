// The one list of tasks, measured or trained on, with its search and filters.

const HOW_OFTEN = ["always", "sometimes", "never"];
const MOST_MARKS = 32;
const FEW_STEPS = 5; // Of each task's steps, in a list of several tasks.
const FIRST_ROWS = 200;
const EVERY_LOG = "*";

// A whole id finds one task. A number matches only itself, and part of an id must be long enough to be meant for it.
function tasksFound(search) {
  const matches = ({ prompt, slug, task_id: id }, word) => {
    const text = `${prompt} ${slug}`.toLowerCase();
    if (word.length >= 6 && id.toLowerCase().includes(word)) return true;
    return /^\d+$/.test(word) ? text.split(/\D+/).includes(word) : text.includes(word);
  };
  const exact = tasks.filter(({ task_id: id }) => id === search.trim());
  const words = search.toLowerCase().split(/\s+/);
  return exact.length ? exact : tasks.filter((task) => words.every((word) => matches(task, word)));
}

// One of HOW_OFTEN, or false if no attempt has a result.
function howOftenSolved(groups) {
  const [passed, failed] = ["passed", "failed"].map((one) =>
    groups.some(({ attempts }) => attempts.some(({ verdict }) => verdict === one)),
  );
  return passed ? (failed ? "sometimes" : "always") : failed && "never";
}

// The ids of the tasks that changed so, or why none is known. A rebuilt report may have the pair in reverse.
function changedTasks(pair, change) {
  const found = pair ? comparisonOf(...pair) : { refused: "a change takes two checkpoints" };
  const opposite = { improved: "regressed", regressed: "improved" }[change];
  const ids = found[pair && found.names[0] === pair[0].name ? change : opposite];
  return Array.isArray(ids) ? { ids } : { ids: [], refused: found.refused ?? "this report does not say which did" };
}

// The logs that the list shows. Unless the address chooses, those are the pair, and for a search the training logs too.
function logsIn(state) {
  const only = named(checkpoints, state.checkpoint) ?? named(trainings, state.log);
  if (only) return [only];
  if (state.checkpoint === EVERY_LOG || !checkpoints.length) return logs;
  return [...inOrder(pairIn(state) ?? checkpoints), ...(state.q ? trainings : [])];
}

// Each row has its task, the groups that have matching attempts, and the address that its question opens.
function matchingTasks(state) {
  const [pair, shown] = [pairIn(state), logsIn(state)];
  const changed = state.change && changedTasks(pair, state.change);
  const list = address({ ...state, view: "tasks", row: null }).slice(1);
  const hasCause = ({ causes }) => !state.cause || causes.includes(state.cause);
  const wanted = state.change === "improved" ? ["passed"] : ["unsafe", "failed"];
  const rows = tasksFound(state.q ?? "")
    .filter((task) => !changed || changed.ids.includes(task.task_id))
    .filter((task) => ["category", "family"].every((kind) => !state[kind] || kindOf(task, kind) === state[kind]))
    .filter((task) => !state.solved || howOftenSolved(groupsAt(task, shown)) === state.solved)
    .map((task) => ({ task, groups: groupsAt(task, shown).filter(({ attempts }) => attempts.some(hasCause)) }))
    .filter(({ groups }) => groups.length)
    .map(({ task, groups }) => {
      const readable = groups.findLast(({ attempts }) => attempts.some(transcriptOf));
      const { attempts } = groups.find(({ log }) => log === pair?.[1]) ?? readable ?? groups.at(-1);
      const first = bestOf(attempts.filter(hasCause), ...wanted.map((cause) => (one) => one.causes.includes(cause)));
      return { task, groups, opens: { ...stateOf(first), list } };
    });
  return { shown, rows, pair, list, hasCause, refused: changed?.refused };
}

const followLink = ({ task, log }, text) => tasksLink({ ...log.state, q: task.task_id }, text);

// A checkpoint has a column, and a training log has a line of steps. The episode has the marks for the keyboard.
function taskRow({ task, groups, opens }, { shown, rows, list, hasCause }) {
  const marks = (group) => {
    const attempts = group?.attempts.filter(hasCause) ?? [];
    const first = attempts.slice(0, MOST_MARKS).map((attempt) => mark(attempt, { ...stateOf(attempt), list }));
    return h("span.marks", first, attempts.length > MOST_MARKS && h("small", `+${attempts.length - MOST_MARKS}`));
  };
  const column = (log) => {
    const group = groups.find((one) => one.log === log);
    return h("div.cell", group && nameTag(log, "small.name"), marks(group));
  };
  const step = (group) => {
    const href = address({ ...group.step.state, row: group.state.group });
    return h("div.step", h("a", { href, tabindex: -1 }, group.short), marks(group));
  };
  const line = (log) => {
    const all = groups.filter((one) => one.log === log);
    const spread = Array.from(
      { length: FEW_STEPS },
      (_, n) => all[Math.round((n * (all.length - 1)) / (FEW_STEPS - 1))],
    );
    const some = rows.length > 1 && all.length > FEW_STEPS ? spread : all;
    const rest = some !== all && followLink(all[0], `All ${whole(all.length)}`);
    return all.length > 0 && h("div.steps", shown.length > 1 && nameTag(log, "small"), some.map(step), rest);
  };
  const about = h("small", joined([kindOf(task, "category"), task.difficulty]));
  const what = h("div.what", h("a", { id: `row-${task.task_id}`, href: address(opens) }, question(task)), about);
  return h("div.row", what, inOrder(shown).map(column), shown.filter((log) => log.steps).map(line));
}

function taskList(state) {
  const found = matchingTasks(state);
  const { shown, rows, pair, hasCause, refused } = found;
  const episodes = sum(rows.flatMap(({ groups }) => groups.map(({ attempts }) => attempts.filter(hasCause).length)));
  const change = state.change && pair && ` that ${state.change} from ${pair[0].short} to ${pair[1].short}`;
  const columns = inOrder(shown);
  const isWide = columns.length < 4 && columns.some(({ summary }) => summary.repeats > 4);
  const few = Math.max(FIRST_ROWS, rows.findIndex(({ task }) => task.task_id === state.row) + 1);
  const head = h(
    "div.row.head",
    h("div.what", "Task"),
    columns.map((log) => nameTag(log, "div.cell")),
  );
  const list = h(
    isWide ? "div.list" : "div.list.slim",
    head,
    firstFew(rows, few, (row) => taskRow(row, found)),
  );
  const count = h(
    "p",
    { role: "status" },
    h("b", counted(rows.length, "task")),
    change,
    `, ${counted(episodes, "episode")}`,
  );
  return [
    h("div.count", count, legend(shown)),
    refused && caution(refused),
    rows.length ? h("div.scroll", list) : h("p.empty", "Nothing matches. ", tasksLink({}, "Clear the filters")),
  ];
}

function tasksView(state) {
  const pair = pairIn(state);
  const results = h("div", taskList(state));
  // The address names the pair, which would otherwise depend on the order of the runs.
  const update = (changes) => {
    state = { ...state, ...(pair && pairState(pair)), ...changes, row: null };
    history.replaceState(null, "", address(state));
  };
  const redraw = (changes) => {
    update(changes);
    draw();
  };
  const filter = (label, name, values, text = String) => {
    const options = [["", "all"], ...values.map((value) => [value, text(value)])];
    return choice(label, name, options, state[name], (value) => redraw({ [name]: value }));
  };
  const oninput = ({ target }) => {
    update({ q: target.value });
    results.replaceChildren(h("div", taskList(state)));
  };
  const search = { id: "search", type: "search", value: state.q, placeholder: "Question or id", autocomplete: "off" };

  const scopes = [
    { name: "", short: pair ? "the pair" : checkpoints.length ? "the checkpoint" : "all", state: {} },
    ...(checkpoints.length && logs.length > 1
      ? [{ name: EVERY_LOG, short: "all", state: { checkpoint: EVERY_LOG } }]
      : []),
    ...logs,
  ];
  const scope = named(scopes, state.checkpoint ?? state.log ?? "");
  const show = (chosen) =>
    redraw({ checkpoint: null, log: null, ...chosen.state, ...(chosen.steps && { change: null }) });
  const [categories, families] = ["category", "family"].map((kind) =>
    distinct(tasks.map((task) => kindOf(task, kind))),
  );
  const filters = [
    h("div.field", h("label", { for: "search" }, "Search"), h("input", { ...search, oninput })),
    logs.length > 1 && namedChoice("Log", "log", scopes, scope ?? scopes[0], show),
    filter("Category", "category", categories.sort()),
    families.length > 1 && filter("Family", "family", families.sort()),
    filter("Cause", "cause", causesIn(logs), causeName),
    filter("Solved", "solved", HOW_OFTEN),
    pair && !state.log && filter("Change", "change", ["improved", "regressed", "failed the gate"]),
    checkpoints.length > 2 && !state.log && pairChoices(pair, (chosen) => redraw(pairState(chosen))),
  ];
  return [h("div.filters", { role: "search" }, filters), results];
}
