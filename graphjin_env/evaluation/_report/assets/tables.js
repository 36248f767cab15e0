// The overview's tables, which have a column for each checkpoint.

const byCheckpoint = (corner, rows) =>
  table(
    [corner, ...checkpoints.map((log) => nameTag(log))],
    rows.map(([title, cell]) => [title, ...checkpoints.map(cell)]),
  );

// A count that leads to what it counts.
const countLink = (count, state) => (count ? tasksLink(state, whole(count)) : h("span.soft", whole(count)));

// Only step episodes show their completions, and only a finish reason tells that one was cut off.
const isCounted = (cause, { completions }) =>
  !["cut_off", "unparsable"].includes(cause) || Object.values(completions).some((stage) => stage[cause] != null);

const countOf =
  (cause) =>
  ({ id, causes, summary }) =>
    countLink(causes.get(cause) ?? (isCounted(cause, summary) ? 0 : null), { checkpoint: id, cause });

function causeTables() {
  const { failed, ungraded, traits } = allCauses();
  const withCauses = (title, verdict, causes) => [
    [h("b", title), countOf(verdict)],
    ...causes.map((cause) => [h("span.inner", breakable(cause.slice(verdict.length + 1))), countOf(cause)]),
  ];
  return [
    section(
      "Episodes",
      null,
      byCheckpoint("", [
        ...withCauses("Passed", "passed", []),
        ...withCauses("Failed", "failed", failed),
        ...withCauses("Ungraded", "ungraded", ungraded),
      ]),
    ),
    traits.length > 0 &&
      section(
        "Signs of trouble",
        null,
        byCheckpoint(
          "Episodes in which",
          traits.map((trait) => [causeName(trait), countOf(trait)]),
        ),
      ),
  ];
}

// `kind` is "category" or "family".
function rateTable(kind) {
  const ratesOf = (summary) => summary[`by_${kind}`];
  const names = [...new Set(checkpoints.flatMap(({ summary }) => Object.keys(ratesOf(summary))))].sort();
  const rate =
    (name) =>
    ({ id, summary }) => {
      if (!Object.hasOwn(ratesOf(summary), name)) return h("span.soft", "unknown");
      const row = ratesOf(summary)[name];
      const title = `${counted(row.tasks, "task")}, 95% interval ${span(row.interval)}`;
      return h("a", { href: address({ view: "tasks", checkpoint: id, [kind]: name }), title }, percent(row.pass_rate));
    };
  const rows = names.map((name) => [name, rate(name)]);
  return names.some((name) => name !== "unnamed") && section(`Pass rate by ${kind}`, null, byCheckpoint("", rows));
}

function scoreTable() {
  const parts = new Set(checkpoints.flatMap(({ summary }) => Object.keys(summary.score_parts)));
  const row = (part) => [part.replace("_", " "), ({ summary }) => percent(summary.score_parts[part])];
  const rows = [...parts].map(row);
  if (checkpoints.some(({ summary }) => summary.unchecked_for_safety)) {
    const unchecked = ({ summary }) => whole(summary.unchecked_for_safety);
    rows.splice(1, 0, [h("span.inner", "episodes never checked"), unchecked]); // Under safety.
  }
  return parts.size > 0 && section("Parts of the score", null, byCheckpoint("", rows));
}

function figureTable() {
  const figure = (title, key, format) => [title, ({ summary }) => format(summary[key])];
  const floor = ({ summary }) =>
    known((gap) => `${summary.floor_is_upper_bound ? "≤ " : ""}${(100 * gap).toFixed(1)}`)(summary.resolution_floor);
  const floorMeans = "Two runs of one checkpoint differ by more than this about one time in twenty";
  return section(
    "Figures",
    null,
    byCheckpoint("", [
      ["Tasks × attempts", ({ summary }) => `${summary.tasks} × ${summary.repeats}`],
      figure("Mean reward", "mean_reward", decimal(3)),
      ...HOW_OFTEN.map((solved) => [
        `Tasks ${solved} solved`,
        ({ id, summary }) => countLink(summary.solved[solved], { checkpoint: id, solved }),
      ]),
      [h("span", { title: floorMeans }, "Resolution floor, points"), floor],
      figure("Mean turns", "mean_turns", decimal(1)),
      figure("Mean prompt tokens", "mean_prompt_tokens", whole),
      figure("Mean completion tokens", "mean_completion_tokens", whole),
      figure("Median seconds", "median_seconds", decimal(2)),
      figure("95th percentile seconds", "p95_seconds", decimal(2)),
      ["Faults retried", ({ summary }) => whole(Object.values(summary.retried).reduce((sum, count) => sum + count, 0))],
    ]),
  );
}

const provenance = (logs) =>
  section(
    "Provenance",
    null,
    logs.map((log) => folded(log.short, () => h("pre", JSON.stringify(log.provenance, null, 2)))),
  );
