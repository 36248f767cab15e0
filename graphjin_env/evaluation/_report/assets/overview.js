// The first view: the best checkpoint and a curve of them all, then any two in detail, then each one's figures.

const FEW_WARNINGS = 3;
const FEW_NAMES = 6;
const MOST_LABELS = 4; // Of a longer curve, only the ends and the best are named.

function ratesOf(log) {
  const row = ranking.runs.find(({ label }) => label === log.name) ?? { ...log.summary, is_complete: true };
  return {
    log,
    rate: row.pass_rate,
    interval: row.pass_rate == null ? null : row.interval,
    isComplete: row.is_complete,
  };
}

function nameList(names) {
  const shown = names.slice(0, FEW_NAMES).map((name) => named(checkpoints, name).short);
  if (names.length > shown.length) shown.push(`${names.length - shown.length} more`);
  return new Intl.ListFormat("en", { type: "disjunction" }).format(shown);
}

function bestCard(best) {
  if (!best) return h("article.answer.doubtful", h("h2", "No checkpoint can be called the best"));
  const [first] = checkpoints;
  const against = best === first ? {} : comparisonOf(first, best);
  const ties = ranking.indistinguishable;
  const isNoise = ties.length === checkpoints.length - 1;
  const gain = against.verdict && [
    [`, which is ${points(against.difference)} points against `, nameTag(first), ": "],
    `${verdictWord(against.verdict)} (${correctedPValue(against.corrected_p_value)})`,
  ];
  let rivals = ties.length ? `It cannot be told from ${nameList(ties)}.` : "It beats every other checkpoint.";
  if (isNoise) rivals = "It cannot be told from any other, so its lead may be chance.";
  const standing = [" is the ", h("strong", isNoise ? "highest" : "best"), ` of ${checkpoints.length}`];
  return h(
    `article.answer.${gateTone(against) ?? (isNoise ? "indistinguishable" : "better")}`,
    h("h2", nameTag(best, "b"), standing, gateClause(against)),
    h("p", `It passes ${percent(ratesOf(best).rate)}`, gain, `. ${rivals}`),
    shippingChecks(best, against.verdict && first),
  );
}

function onlyCard([log]) {
  const { rate, interval } = ratesOf(log);
  return h(
    "article.answer",
    h("h2", nameTag(log, "b"), rate == null ? " has no graded episode" : [" passes ", h("strong", percent(rate))]),
    rate != null && h("p", interval ? `The 95% interval is ${span(interval)}.` : "A sample has no interval."),
    shippingChecks(log),
    log.summary.mixes.map(caution),
  );
}

// A click on a dot compares that checkpoint with the earlier one of the pair.
function checkpointCurve(pair) {
  const all = checkpoints.map(ratesOf);
  const [x, y] = [scale(-0.5, all.length - 0.5), scale(1, 0)];
  const dot = ({ log, rate, isComplete }, index) => {
    if (rate == null) return null;
    const label = `${log.name}: ${percent(rate)}${isComplete ? "" : ", incomplete"}`;
    const chosen = inOrder([log, log === pair[0] ? pair[1] : pair[0]]);
    const looks = [!isComplete && "hollow", pair.includes(log) && "chosen", log.name === ranking.best && "best"];
    const href = address({ view: "overview", ...pairState(chosen) });
    const attributes = { href, title: label, "aria-label": label, tabindex: -1, style: at(x(index), y(rate)) };
    return h(joined(["a.point", ...looks], "."), attributes);
  };
  const whisker = ({ interval }, index) => (interval ? `M${x(index)} ${interval.map(y).join("V")}` : "");
  const keys = [
    all.some(({ interval }) => interval) && "Lines are 95% intervals.",
    all.some(({ isComplete }) => !isComplete) && "A hollow dot is incomplete.",
  ];
  const hasRoom = checkpoints.length <= MOST_LABELS;
  const labelled = hasRoom ? checkpoints : [checkpoints[0], checkpoints.at(-1)];
  const best = checkpoints.findIndex(({ name }) => name === ranking.best);
  const bestLabel = { left: `${x(best)}%`, translate: `${-x(best)}%` };
  return chartFrame({
    title: { text: "Pass rate", alt: "Pass rate by checkpoint" },
    readout: h("span.readout", joined(keys, " ")),
    yLabels: ["100%", "50%", "0%"],
    xLabels: h(
      hasRoom ? "div.x.centred" : "div.x",
      labelled.map((log) => nameTag(log)),
    ),
    paths: [
      stroke("whisker", all.map(whisker).join("")),
      stroke("line series0", pathThrough(all.map(({ rate }, index) => [x(index), y(rate)]))),
    ],
    overlay: [all.map(dot), best >= 0 && h("span.best-label", { style: bestLabel }, checkpoints[best].short)],
  });
}

function checkpointTable() {
  const [first] = checkpoints;
  const againstFirst = (log) => {
    const { verdict, difference, gate } = comparisonOf(first, log);
    if (!verdict) return [h("span.soft", "not comparable"), ""];
    const text = [h(`span.${verdict}`, verdictWord(verdict)), ` ${points(difference)}`];
    return [
      link({ view: "overview", ...pairState([first, log]) }, text),
      h(`span.${gateTone({ gate }) ?? "soft"}`, gate),
    ];
  };
  const row = ({ log, rate, interval, isComplete }) => [
    [nameTag(log, log.name === ranking.best ? "b" : "span"), !isComplete && h("small", " incomplete")],
    h("b", percent(rate)),
    ...(log === first ? ["", ""] : againstFirst(log)),
    h("span.soft", span(interval)),
  ];
  const head = ["", "Pass rate", ["Against ", nameTag(first)], "Gate", "95% interval"];
  const hint = "A verdict pairs the tasks, so it can be clear although the intervals overlap.";
  return section("Checkpoints", hint, h("div.ranked", table(head, checkpoints.map(ratesOf).map(row))));
}

// Each warning is given once. Summaries list the gravest first, so it ranks by the latest place that any gives it.
function warnings() {
  const all = checkpoints
    .toReversed()
    .flatMap((log) => [...log.summary.diagnosis, ...log.summary.warnings].map((text, rank) => ({ log, text, rank })));
  const saying = (text) => all.filter((one) => one.text === text);
  const place = (text) => Math.max(...saying(text).map(({ rank }) => rank));
  const texts = distinct(all.map(({ text }) => text)).sort((a, b) => place(a) - place(b));
  const item = (text) => {
    const names = saying(text).map(({ log }) => log.short);
    const whose = names.length === checkpoints.length ? "Every checkpoint" : names.reverse().join(", ");
    return h("p.caution", { tabindex: -1 }, checkpoints.length > 1 && h("b", `${whose}: `), prose(sentence(text)));
  };
  return texts.length > 0 && section("Warnings", null, h("div.warnings", firstFew(texts, FEW_WARNINGS, item)));
}

function opening(pair) {
  if (!pair) return h("section", onlyCard(checkpoints));
  const best = named(checkpoints, ranking.best);
  const curve = checkpointCurve(pair);
  if (checkpoints.length === 2) {
    const { refused, cautions = {} } = comparisonOf(...pair);
    const notes = refused ? [] : ranking.warnings.filter((text) => !Object.values(cautions).includes(text));
    return h("section", h("div.changes", verdictCard(pair)), notes.map(caution), h("div.two", curve));
  }
  const choose = (chosen) => goTo({ view: "overview", ...pairState(chosen) });
  const card = verdictCard(pair, pair[0] === checkpoints[0] && pair[1] === best);
  return [
    h("section.opening", bestCard(best), curve, h("div.notes", ranking.warnings.map(caution))),
    section("Compare two", null, h("div.changes", h("div.pair", pairChoices(pair, choose)), card)),
  ];
}

function overview(state) {
  const pair = pairIn(state);
  const tables = [causeTable(), rateTable("category"), rateTable("family"), scoreTable(), figureTable()];
  return [
    opening(pair && inOrder(pair)),
    pair && checkpointTable(),
    warnings(),
    h(checkpoints.length > 3 ? "div" : "div.tables", tables),
    sampleNote(),
    provenance(checkpoints),
  ];
}
