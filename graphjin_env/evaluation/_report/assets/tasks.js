// The one list of tasks, with its search and filters.

const SYMBOLS = { passed: "✓", failed: "✕", ungraded: "?" };
const MOST_MARKS = 32;

const verdictText = ({ verdict, reason }) => (reason ? `${verdict}: ${reason}` : verdict);

function mark(attempt, attributes = {}) {
  const label = `${attempt.log.name}, attempt ${attempt.repeat}, ${verdictText(attempt)}`;
  const all = { href: address(attempt.state), title: label, "aria-label": label, ...attributes };
  return h(`a.mark.${attempt.verdict}`, all, SYMBOLS[attempt.verdict]);
}

// A row's question is its only Tab stop. The episode that it opens has the other attempts.
function marks(attempts, extra = {}) {
  const shown = attempts.slice(0, MOST_MARKS);
  const one = (attempt) => mark(attempt, { tabindex: -1, href: address({ ...attempt.state, ...extra }) });
  return h(
    "span.marks",
    shown.map(one),
    attempts.length > shown.length && h("small", `+${attempts.length - shown.length}`),
  );
}

// Which two checkpoints "improved" and "regressed" are about.
function pairIn(state) {
  const after = named(checkpoints, state.after) ?? named(checkpoints, state.checkpoint) ?? checkpoints.at(-1);
  return [named(checkpoints, state.before) ?? neighbourOf(after), after];
}

function matchingTasks(state) {
  const pair = state.change && checkpoints.length > 1 && pairIn(state);
  const changed = pair && changedTasks(...pair, state.change);
  const columns = checkpoints.filter((log) =>
    state.checkpoint ? log.name === state.checkpoint : !pair || pair.includes(log),
  );
  const words = (state.q ?? "").toLowerCase().split(/\s+/);
  const matches = (attempt) => !state.cause || attempt.causes.includes(state.cause);
  const rows = tasks
    .filter((task) => words.every((word) => `${task.prompt} ${task.slug} ${task.task_id}`.toLowerCase().includes(word)))
    .filter(
      (task) => (!state.category || categoryOf(task) === state.category) && (!changed || changed.has(task.task_id)),
    )
    .filter(
      (task) => !state.solved || howOftenSolved(columns.flatMap((log) => log.byTask.get(task) ?? [])) === state.solved,
    )
    .map((task) => ({ task, cells: columns.map((log) => (log.byTask.get(task) ?? []).filter(matches)) }))
    .filter(({ cells }) => cells.some((attempts) => attempts.length));
  return { columns, rows, pair };
}

function taskRow({ task, cells }, { columns, pair }, state) {
  const besideFor = (log) => pair && pair.includes(log) && { beside: pair.find((other) => other !== log)?.name };
  const filled = cells.filter((attempts) => attempts.length);
  const latest = filled.find(([{ log }]) => log === pair?.[1]) ?? filled.at(-1);
  const telling =
    latest.find(({ verdict }) => verdict === (state.change === "improved" ? "passed" : "failed")) ?? latest[0];
  const about = [categoryOf(task), task.difficulty].filter(Boolean).join(" · ");
  return h(
    "div.row",
    h("div.what", link({ ...telling.state, ...besideFor(telling.log) }, question(task)), h("small", about)),
    cells.map((attempts, index) =>
      h("div.cell", nameTag(columns[index].name, "small.name"), marks(attempts, besideFor(columns[index]))),
    ),
  );
}

function taskList(state) {
  const found = matchingTasks(state);
  const { columns, rows, pair } = found;
  const episodes = rows.reduce((sum, { cells }) => sum + cells.flat().length, 0);
  const change = pair && ` that ${state.change} from ${pair[0].short} to ${pair[1].short}`;
  const refusal = pair && comparisonOf(...pair)?.refused;
  const repeats = Math.max(...columns.map(({ summary }) => summary.repeats));
  const list = h(
    repeats > 4 && columns.length < 4 ? "div.list" : "div.list.slim",
    h(
      "div.row.head",
      h("div.what", "Task"),
      columns.map(({ name }) => h("div.cell", nameTag(name))),
    ),
    firstFew(rows, 200, (row) => taskRow(row, found, state)),
  );
  return [
    h("p.count", { role: "status" }, h("b", counted(rows.length, "task")), change, `, ${counted(episodes, "episode")}`),
    refusal && h("p.caution", prose(sentence(refusal))),
    rows.length
      ? h("div.scroll", list)
      : h("p.empty", "Nothing matches. ", link({ view: "tasks" }, "Clear the filters")),
  ];
}

function tasksView(state) {
  const results = h("div", taskList(state));
  const update = (changes) => {
    state = { ...state, ...changes };
    // The address names the pair, which would otherwise depend on the order of the runs.
    const [before, after] = state.change ? pairIn(state) : [];
    state = { ...state, before: before?.name, after: after?.name };
    history.replaceState(null, "", address(state));
    results.replaceChildren(h("div", taskList(state)));
  };
  const filter = (label, name, values, text = String, reset = {}) => {
    const options = [["", "all"], ...values.map((value) => [value, text(value)])];
    return choice(label, name, options, state[name], (value) => update({ [name]: value, ...reset }));
  };
  const search = h("input", {
    id: "search",
    type: "search",
    value: state.q,
    placeholder: "Question or id",
    autocomplete: "off",
    oninput: () => update({ q: search.value }),
  });
  const { failed, ungraded, traits } = allCauses();
  const categories = [...new Set(checkpoints.flatMap((log) => [...log.byTask.keys()].map(categoryOf)))].sort();
  const newPair = { before: null, after: null };
  return [
    h(
      "div.filters",
      { role: "search" },
      h("div.field", h("label", { for: "search" }, "Search"), search),
      filter(
        "Checkpoint",
        "checkpoint",
        checkpoints.map(({ name }) => name),
        shortName,
        newPair,
      ),
      filter("Category", "category", categories),
      filter("Cause", "cause", ["passed", "failed", ...failed, "ungraded", ...ungraded, ...traits], causeName),
      filter("Solved", "solved", HOW_OFTEN),
      checkpoints.length > 1 && filter("Change", "change", ["improved", "regressed"]),
    ),
    h(
      "p.legend",
      Object.entries(SYMBOLS).map(([verdict, symbol]) => h("span", h(`i.mark.${verdict}`, symbol), verdict)),
    ),
    results,
  ];
}
