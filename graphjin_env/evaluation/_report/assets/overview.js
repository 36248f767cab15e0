// The first view: the verdicts, then each checkpoint's figures. Verdicts and cautions are `compare`'s own.

const FEW_WARNINGS = 3;
const VERDICTS = { better: ["is ", "better", " than "], worse: ["is ", "worse", " than "] };

const tasksLink = (state, ...children) => link({ view: "tasks", ...state }, ...children);
const caution = (text) => h("p.caution", prose(sentence(text)));
const between = (from, to) => ({ left: `${100 * from}%`, right: `${100 - 100 * to}%` });
const byCheckpoint = (corner, rows) =>
  table(
    [corner, ...checkpoints.map(({ name }) => nameTag(name))],
    rows.map(([title, cell]) => [title, ...checkpoints.map(cell)]),
  );

// The difference with its interval, and under it the one that counts suspects as failures, if that is another.
function differencePlot(tests, reach) {
  const at = (gap) => 0.5 + gap / (2 * reach);
  const track = ({ verdict, difference, interval }) =>
    h(
      `span.track.${verdict}`,
      h("i.axis"),
      h("i.zero"),
      h("i.range", { style: between(...interval.map(at)) }),
      h("i.dot", { style: { left: `${100 * at(difference)}%` } }),
    );
  const [graded, cautious] = tests.map(track);
  return h(
    "div",
    { "aria-hidden": "true" },
    cautious ? [h("div.scale", "graded attempts"), graded, h("div.scale", "suspects as failures"), cautious] : graded,
    h("div.scale", h("span", `−${Math.round(100 * reach)}`), h("span", "0"), h("span", `+${Math.round(100 * reach)}`)),
  );
}

const testFigures = ({ difference, interval, p_value: p }, how = "") => [
  h("span", h("b", `${points(difference)} points`), `${how}, 95% interval ${interval.map(points).join(" to ")}`),
  h("span", `p = ${p < 0.001 ? p.toExponential(0) : p.toPrecision(2)}`),
];

function verdictCard(comparison, reach) {
  const [before, after] = comparison.names;
  const heading = ([verb, word, than], ...rest) =>
    h("h2", nameTag(after, "b"), " ", verb, h("strong", word), than, nameTag(before, "b"), rest);
  if (comparison.refused) {
    return h("article.verdict.doubtful", heading(["", "cannot be compared", " with "]), caution(comparison.refused));
  }
  const { verdict, suspects_as_failures: cautious } = comparison;
  const overturned = cautious.verdict !== verdict;
  const hasSuspects = cautious.difference !== comparison.difference;
  const shown = (value) =>
    (value == null ? "unset" : typeof value === "string" ? value : JSON.stringify(value)).slice(0, 60);
  const settings = Object.entries(comparison.settings).map(
    ([name, values]) => `${name} ${values.map(shown).join(" → ")}`,
  );
  const words = VERDICTS[verdict] ?? ["is ", verdict, " from "];
  const changed = (change) => {
    const text = `${counted(comparison[change].length, "task")} ${change}`;
    return comparison[change].length ? tasksLink({ change, before, after }, text) : h("span", text);
  };
  return h(
    `article.verdict.${overturned || comparison.could_hide_worse ? "doubtful" : verdict}`,
    h(
      "div.lead",
      h(
        "div",
        heading(
          words,
          overturned && [" on graded attempts, but ", h("strong", cautious.verdict), " if suspects count as failures"],
        ),
        h("p.figures", testFigures(comparison), changed("improved"), changed("regressed")),
        h(
          "p.figures",
          `${percent(comparison.before)} to ${percent(comparison.after)}, on the ` +
            `${counted(comparison.attempts, "attempt")} at ${counted(comparison.tasks, "task")} that both runs graded`,
        ),
        hasSuspects && h("p.figures", testFigures(cautious, " with suspects as failures")),
        settings.length > 0 && h("p.figures", `Settings that differ: ${settings.join(", ")}`),
      ),
      differencePlot(hasSuspects ? [comparison, cautious] : [comparison], reach),
    ),
    comparison.warnings.filter((warning) => warning !== data.notice).map(caution),
  );
}

// Each checkpoint against the one before it, and then the last against the first.
function verdicts() {
  const shown = checkpoints.slice(1).map((log, index) => comparisonOf(checkpoints[index], log));
  if (checkpoints.length > 2) shown.push(comparisonOf(checkpoints[0], checkpoints.at(-1)));
  const bounds = shown.flatMap((one) => (one.refused ? [] : [...one.interval, ...one.suspects_as_failures.interval]));
  const reach = Math.ceil(10 * Math.max(0.1, ...bounds.map(Math.abs))) / 10;
  return (
    shown.length > 0 &&
    h(
      "div.verdicts",
      shown.map((comparison) => verdictCard(comparison, reach)),
    )
  );
}

// Each warning is given once. Summaries list the gravest first, so it ranks by the latest place that any gives it.
function warnings() {
  const all = checkpoints
    .toReversed()
    .flatMap(({ name, summary }) => summary.warnings.map((text, rank) => ({ name, text, rank })));
  const texts = [...new Set(all.map(({ text }) => text))];
  const place = (text) => Math.max(...all.filter((one) => one.text === text).map(({ rank }) => rank));
  texts.sort((a, b) => place(a) - place(b));
  const item = (text) => {
    const names = all
      .filter((one) => one.text === text)
      .map(({ name }) => shortName(name))
      .reverse();
    const whose = names.length === checkpoints.length ? "Every checkpoint" : names.join(", ");
    return h("p.caution", { tabindex: -1 }, checkpoints.length > 1 && h("b", `${whose}: `), prose(sentence(text)));
  };
  return texts.length > 0 && section("Warnings", null, h("div.warnings", firstFew(texts, FEW_WARNINGS, item)));
}

// The solid bar ends at the rate that counts suspects as failures, so that failing to finish never looks like a lead.
function rateBar({ name, short, summary }) {
  const { pass_rate: rate, pass_rate_suspects_as_failures: sure, interval, suspects } = summary;
  return h(
    "div.rate",
    h("span", nameTag(name, "b"), short !== name && h("small.full", name)),
    h(
      "span.track",
      { "aria-hidden": "true" },
      interval && [
        h("i.fill", { style: between(0, sure) }),
        h("i.doubt", { style: between(sure, rate) }),
        h("i.range", { style: between(...interval) }),
      ],
    ),
    h(
      "span",
      interval ? [h("b", percent(rate)), h("small", interval.map(percent).join(" to "))] : "nothing was graded",
    ),
    suspects > 0 &&
      h(
        "p.caution",
        h("b", percent(sure ?? 0)),
        " with its ",
        tasksLink({ checkpoint: name, cause: "suspect" }, counted(suspects, "suspect")),
        " counted as failures.",
      ),
    summary.diagnosis.map((text) => h("p.note", prose(sentence(text)))),
  );
}

// A count that leads to what it counts.
const countLink = (count, state) => (count ? tasksLink(state, whole(count)) : h("span.soft", whole(count)));

// Only step episodes show their completions, and only a finish reason tells that one was cut off.
const isCounted = (cause, { completions }) =>
  !["cut_off", "unparsable"].includes(cause) || Object.values(completions).some((stage) => stage[cause] != null);

const countOf =
  (cause) =>
  ({ name, causes, summary }) =>
    countLink(causes.get(cause) ?? (isCounted(cause, summary) ? 0 : null), { checkpoint: name, cause });

function causeTables() {
  const { failed, ungraded, traits } = allCauses();
  const family = (title, verdict, causes) => [
    [h("b", title), countOf(verdict)],
    ...causes.map((cause) => [h("span.inner", breakable(cause.slice(verdict.length + 1))), countOf(cause)]),
  ];
  const signs = traits.filter((trait) => trait !== "suspect");
  return [
    section(
      "Episodes",
      null,
      byCheckpoint("", [
        ...family("Passed", "passed", []),
        ...family("Failed", "failed", failed),
        ...family("Ungraded", "ungraded", ungraded),
      ]),
    ),
    signs.length > 0 &&
      section(
        "Signs of trouble",
        null,
        byCheckpoint(
          "Episodes in which",
          signs.map((trait) => [causeName(trait), countOf(trait)]),
        ),
      ),
  ];
}

function categoryTable() {
  const categories = [...new Set(checkpoints.flatMap(({ summary }) => Object.keys(summary.by_category)))].sort();
  const rate =
    (category) =>
    ({ name, summary }) => {
      if (!Object.hasOwn(summary.by_category, category)) return h("span.soft", "unknown");
      const row = summary.by_category[category];
      const title = `${counted(row.tasks, "task")}, 95% interval ${row.interval.map(percent).join(" to ")}`;
      return h("a", { href: address({ view: "tasks", checkpoint: name, category }), title }, percent(row.pass_rate));
    };
  return (
    categories.length > 0 &&
    section(
      "Pass rate by category",
      null,
      byCheckpoint(
        "",
        categories.map((category) => [category, rate(category)]),
      ),
    )
  );
}

function scoreTable() {
  const parts = new Set(checkpoints.flatMap(({ summary }) => Object.keys(summary.score_parts)));
  const row = (part) => [part.replace("_", " "), ({ summary }) => percent(summary.score_parts[part])];
  return parts.size > 0 && section("Parts of the score", null, byCheckpoint("", [...parts].map(row)));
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
        ({ name, summary }) => countLink(summary.solved[solved], { checkpoint: name, solved }),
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
    logs.map((log) => folded(log.short ?? log.name, () => h("pre", JSON.stringify(log.provenance, null, 2)))),
  );

function overview() {
  return [
    verdicts(),
    section(
      "Pass rate",
      "Lines are 95% intervals. A verdict pairs the tasks, so it can be clear although they overlap.",
      h("div.rates", checkpoints.map(rateBar)),
    ),
    warnings(),
    h(checkpoints.length > 3 ? "div" : "div.tables", causeTables(), categoryTable(), scoreTable(), figureTable()),
    checkpoints
      .map(sampleNote)
      .filter(Boolean)
      .map((note) => h("p.note", note)),
    provenance(checkpoints),
  ];
}
