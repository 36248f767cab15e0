// The one list of tasks, with its search and filters.

const SYMBOLS = { passed: "✓", failed: "✕", suspect: "↻", ungraded: "?" };
const MEANINGS = { passed: "passed", failed: "failed", suspect: "failed to finish", ungraded: "a fault, or not run" };
const MOST_MARKS = 32;
const FIRST_ROWS = 200;
const EVERY_CHECKPOINT = "*";

const verdictText = ({ verdict, reason }) => (reason ? `${verdict}: ${reason}` : verdict);
const isLeftOut = (attempt) => isSampled && !isReadable(attempt);

function mark(attempt, attributes) {
  const leftOut = isLeftOut(attempt);
  const facts = [attempt.log.name, `attempt ${attempt.repeat}`, verdictText(attempt), leftOut && "no transcript"];
  const label = facts.filter(Boolean).join(", ");
  const selector = `a.mark.${attempt.look}${leftOut ? ".left-out" : ""}`;
  return h(selector, { title: label, "aria-label": label, ...attributes }, SYMBOLS[attempt.look]);
}

const legend = () =>
  h(
    "p.legend",
    Object.entries(SYMBOLS).map(([look, symbol]) => h("span", h(`i.mark.${look}`, symbol), MEANINGS[look])),
    isSampled && h("span", h("i.mark.passed.left-out", SYMBOLS.passed), "no transcript in this page"),
  );

// Of the attempts that fit best, the first that can be read. `preferences` are tests, the most wanted first.
function bestOf(attempts, ...preferences) {
  const fitting = preferences.map((fits) => attempts.filter(fits)).find((some) => some.length) ?? attempts;
  return fitting.find(isReadable) ?? fitting[0];
}

// A number matches only itself, and an id only a word that is long enough to be meant for it.
function matchesSearch(task, search) {
  const [text, id] = [`${task.prompt} ${task.slug}`.toLowerCase(), task.task_id.toLowerCase()];
  const isInText = (word) => (/^\d+$/.test(word) ? text.split(/\D+/).includes(word) : text.includes(word));
  const isInId = (word) => word === id || (word.length >= 6 && id.includes(word));
  const words = search.toLowerCase().split(/\s+/);
  return words.every((word) => isInText(word) || isInId(word));
}

// Each row has its task, the attempts in each column, and the address that its question opens.
function matchingTasks(state) {
  const pair = pairIn(state);
  const only = named(checkpoints, state.checkpoint);
  const columns = only ? [only] : pair && state.checkpoint !== EVERY_CHECKPOINT ? inOrder(pair) : checkpoints;
  const changed = state.change && (pair ? changedTasks(...pair, state.change) : new Set());
  const list = address({ ...state, view: null, row: null }).slice(1);
  const stateOf = (attempt) => {
    const beside = pair?.includes(attempt.log) && pair.find((log) => log !== attempt.log).id;
    return { ...attempt.state, beside, list };
  };
  const attemptsAt = (task) => columns.flatMap((log) => log.byTask.get(task) ?? []);
  const hasCause = (attempt) => !state.cause || attempt.causes.includes(state.cause);
  const wanted = state.change === "improved" ? "passed" : "failed";
  const rows = tasks
    .filter((task) => matchesSearch(task, state.q ?? "") && (!changed || changed.has(task)))
    .filter((task) => ["category", "family"].every((kind) => !state[kind] || kindOf(task, kind) === state[kind]))
    .filter((task) => !state.solved || howOftenSolved(attemptsAt(task)) === state.solved)
    .map((task) => ({ task, cells: columns.map((log) => (log.byTask.get(task) ?? []).filter(hasCause)) }))
    .filter(({ cells }) => cells.some((attempts) => attempts.length))
    .map(({ task, cells }) => {
      const filled = cells.filter((attempts) => attempts.length);
      const latest = filled.find(([{ log }]) => log === pair?.[1]) ?? filled.at(-1);
      return { task, cells, opens: stateOf(bestOf(latest, ({ verdict }) => verdict === wanted)) };
    });
  return { columns, rows, pair, stateOf };
}

// A row's question is its only Tab stop. The episode that it opens has the other attempts.
function taskRow({ task, cells, opens }, { columns, stateOf }) {
  const about = [kindOf(task, "category"), task.difficulty].filter(Boolean).join(" · ");
  const marks = (attempts) =>
    h(
      "span.marks",
      attempts.slice(0, MOST_MARKS).map((attempt) => mark(attempt, { tabindex: -1, href: address(stateOf(attempt)) })),
      attempts.length > MOST_MARKS && h("small", `+${attempts.length - MOST_MARKS}`),
    );
  return h(
    "div.row",
    h("div.what", h("a", { id: `row-${task.task_id}`, href: address(opens) }, question(task)), h("small", about)),
    cells.map((attempts, index) => h("div.cell", nameTag(columns[index], "small.name"), marks(attempts))),
  );
}

function taskList(state) {
  const found = matchingTasks(state);
  const { columns, rows, pair } = found;
  if (state.change && !pair) {
    return h("p.empty", nameTag(columns[0]), ` is the first checkpoint, so no task can have ${state.change}.`);
  }
  const episodes = rows.reduce((sum, { cells }) => sum + cells.flat().length, 0);
  const change = state.change && ` that ${state.change} from ${pair[0].short} to ${pair[1].short}`;
  const refusal = state.change && comparisonOf(...pair).refused;
  const repeats = Math.max(...columns.map(({ summary }) => summary.repeats));
  const shown = Math.max(FIRST_ROWS, rows.findIndex(({ task }) => task.task_id === state.row) + 1);
  const list = h(
    repeats > 4 && columns.length < 4 ? "div.list" : "div.list.slim",
    h(
      "div.row.head",
      h("div.what", "Task"),
      columns.map((log) => h("div.cell", nameTag(log))),
    ),
    firstFew(rows, shown, (row) => taskRow(row, found)),
  );
  return [
    h("p.count", { role: "status" }, h("b", counted(rows.length, "task")), change, `, ${counted(episodes, "episode")}`),
    refusal && caution(refusal),
    rows.length
      ? h("div.scroll", list)
      : h("p.empty", "Nothing matches. ", link({ view: "tasks" }, "Clear the filters")),
  ];
}

function tasksView(state) {
  const results = h("div", taskList(state));
  // The address names the pair, which would otherwise depend on the order of the runs.
  const update = (changes) => {
    state = { ...state, ...changes, row: null };
    const pair = pairIn(state);
    state = { ...state, ...(pair && pairState(pair)) };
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
  const search = h("input", {
    id: "search",
    type: "search",
    value: state.q,
    placeholder: "Question or id",
    autocomplete: "off",
    oninput: () => {
      update({ q: search.value });
      results.replaceChildren(h("div", taskList(state)));
    },
  });

  const pair = pairIn(state);
  const shownOptions = [
    ["", checkpoints.length > 2 ? "the pair" : "all"],
    ...(checkpoints.length > 2 ? [[EVERY_CHECKPOINT, "all"]] : []),
    ...checkpoints.map(({ name, short }) => [name, short]),
  ];
  const show = (name) => {
    const log = named(checkpoints, name);
    redraw({ checkpoint: log?.id ?? name, ...(log && log !== pair?.[1] && { before: null, after: null }) });
  };
  const choosePair = (chosen) =>
    redraw({ ...pairState(chosen), checkpoint: state.checkpoint === EVERY_CHECKPOINT && EVERY_CHECKPOINT });
  const { failed, ungraded, traits } = allCauses();
  const measured = checkpoints.flatMap((log) => [...log.byTask.keys()]);
  const [categories, families] = ["category", "family"].map((kind) =>
    [...new Set(measured.map((task) => kindOf(task, kind)))].sort(),
  );
  return [
    h(
      "div.filters",
      { role: "search" },
      h("div.field", h("label", { for: "search" }, "Search"), search),
      choice(
        "Checkpoint",
        "checkpoint",
        shownOptions,
        named(checkpoints, state.checkpoint)?.name ?? state.checkpoint,
        show,
      ),
      filter("Category", "category", categories),
      families.length > 1 && filter("Family", "family", families),
      filter("Cause", "cause", ["passed", "failed", ...failed, "ungraded", ...ungraded, ...traits], causeName),
      filter("Solved", "solved", HOW_OFTEN),
      checkpoints.length > 1 && filter("Change", "change", ["improved", "regressed"]),
      checkpoints.length > 2 && pair && pairChoices(pair, choosePair),
    ),
    legend(),
    results,
  ];
}
