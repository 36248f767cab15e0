// The overview's tables, which have a column for each checkpoint.

const byCheckpoint = (corner, rows) =>
  table(
    [corner, ...checkpoints.map((log) => nameTag(log))],
    rows.map(([title, cell]) => [title, ...checkpoints.map(cell)]),
  );

// A count that leads to what it counts.
const countLink = (count, state, selector = "span") =>
  count ? tasksLink(state, h(selector, whole(count))) : h("span.soft", whole(count));

// Only step episodes show their completions, and only a finish reason tells that one was cut off.
const isCounted = (cause, { completions }) =>
  !["cut_off", "unparsable"].includes(cause) || Object.values(completions).some((stage) => stage[cause] != null);

// Each of these rows has one under it for each of its reasons, the commonest first.
function causeTable() {
  const total = (cause) => sum(checkpoints.map((log) => log.causes.get(cause) ?? 0));
  const causes = causesIn(checkpoints).sort((a, b) => total(b) - total(a));
  const row = (title, cause) => [
    title,
    (log) => countLink(log.causes.get(cause) ?? (isCounted(cause, log.summary) ? 0 : null), { ...log.state, cause }),
  ];
  const withReasons = (head) => {
    const reasons = causes.filter((cause) => cause.startsWith(`${head}:`));
    const title = (cause) =>
      h(
        "span.inner",
        breakable(
          causeName(cause)
            .slice(head.length + 1)
            .trim(),
        ),
      );
    return [
      row(
        h(
          "b",
          causeName(head).replace(/./, (first) => first.toUpperCase()),
        ),
        head,
      ),
      ...reasons.map((cause) => row(title(cause), cause)),
    ];
  };
  const traits = ["unchecked", "suspect", "cut_off", "unparsable"].filter(total);
  const rows = ["passed", "failed", "ungraded", "unsafe", "gamed", ...traits].flatMap(withReasons);
  return section("Episodes", null, byCheckpoint("", rows));
}

// `kind` is "category" or "family".
function rateTable(kind) {
  const ratesOf = (summary) => summary[`by_${kind}`];
  const names = distinct(checkpoints.flatMap(({ summary }) => Object.keys(ratesOf(summary)))).sort();
  const rate = (name, { state, summary }) => {
    if (!Object.hasOwn(ratesOf(summary), name)) return h("span.soft", "unknown");
    const row = ratesOf(summary)[name];
    const title = `${counted(row.tasks, "task")}, 95% interval ${span(row.interval)}`;
    return tasksLink({ ...state, [kind]: name }, h("span", { title }, percent(row.pass_rate)));
  };
  const rows = names.map((name) => [name, (log) => rate(name, log)]);
  return names.some((name) => name !== "unnamed") && section(`Pass rate by ${kind}`, null, byCheckpoint("", rows));
}

function scoreTable() {
  const parts = distinct(checkpoints.flatMap(({ summary }) => Object.keys(summary.score_parts)));
  const rows = parts.map((part) => [part.replace("_", " "), ({ summary }) => percent(summary.score_parts[part])]);
  return parts.length > 0 && section("Parts of the score", null, byCheckpoint("", rows));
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
      ["Faults retried", ({ summary }) => whole(sum(Object.values(summary.retried)))],
    ]),
  );
}

function provenance(among) {
  const details = (log) => folded(log.short, () => h("pre", JSON.stringify(log.provenance, null, 2)));
  return section("Provenance", null, among.map(details));
}
