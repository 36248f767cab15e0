// The first view: the best checkpoint and a curve of them all, then any two in detail, then each one's figures.

const FEW_WARNINGS = 3;
const FEW_NAMES = 6;
const MOST_LABELS = 4; // Of a longer curve, only the ends and the best are named.

function ratesOf(log) {
  const row = ranking.runs?.find(({ label }) => label === log.name) ?? { ...log.summary, is_complete: true };
  const { pass_rate: rate, interval, is_complete: isComplete } = row;
  return { log, rate, interval: rate == null ? null : interval, isComplete };
}

function nameList(names) {
  const shown = names.slice(0, FEW_NAMES).map((name) => named(checkpoints, name).short);
  if (names.length > shown.length) shown.push(`${names.length - shown.length} more`);
  return new Intl.ListFormat("en", { type: "disjunction" }).format(shown);
}

function bestCard() {
  const best = named(checkpoints, ranking.best);
  if (!best) {
    const reasons = ranking.warnings ?? [ranking.refused];
    return h("article.answer.doubtful", h("h2", "No checkpoint can be called the best"), reasons.map(caution));
  }
  const [first] = checkpoints;
  const { rate } = ratesOf(best);
  const against = best !== first && comparisonOf(first, best);
  const ties = ranking.indistinguishable;
  const isNoise = ties.length === checkpoints.length - 1;
  const gain = against && [
    `, which is ${points(against.difference)} points against `,
    nameTag(first),
    ": ",
    h(`b.${against.verdict}`, verdictWord(against.verdict)),
    ` (${correctedPValue(against.corrected_p_value)})`,
  ];
  return h(
    `article.answer.${isNoise ? "indistinguishable" : "better"}`,
    h("h2", nameTag(best, "b"), " is the ", h("strong", isNoise ? "highest" : "best"), ` of ${checkpoints.length}`),
    h("p", `It passes ${percent(rate)}`, gain, "."),
    h(
      "p",
      isNoise && "It cannot be told from any other, so its lead may be chance.",
      !isNoise && (ties.length ? `It cannot be told from ${nameList(ties)}.` : "It beats every other checkpoint."),
    ),
  );
}

function onlyCard([log]) {
  const { rate, interval } = ratesOf(log);
  return h(
    "article.answer",
    h("h2", nameTag(log, "b"), rate == null ? " has no graded episode" : [" passes ", h("strong", percent(rate))]),
    rate != null && h("p", interval ? `The 95% interval is ${span(interval)}.` : "A sample has no interval."),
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
    const isBest = log.name === ranking.best && checkpoints.length > 2;
    const attributes = { id: `dot-${index}`, title: label, "aria-label": label, style: at(x(index), y(rate)) };
    return h(`a.point${isComplete ? "" : ".hollow"}${pair.includes(log) ? ".chosen" : ""}${isBest ? ".best" : ""}`, {
      ...attributes,
      href: address({ view: "overview", ...pairState(chosen) }),
      tabindex: -1,
    });
  };
  const whisker = ({ interval }, index) => (interval ? `M${x(index)} ${interval.map(y).join("V")}` : "");
  const keys = [
    all.some(({ interval }) => interval) && "Lines are 95% intervals.",
    all.some(({ isComplete }) => !isComplete) && "A hollow dot is incomplete.",
  ];
  const hasRoom = checkpoints.length <= MOST_LABELS;
  const best = checkpoints.findIndex(({ name }) => name === ranking.best);
  const bestLabel = { left: `${x(best)}%`, translate: `${-x(best)}%` };
  return chartFrame({
    title: { text: "Pass rate", alt: "Pass rate by checkpoint" },
    readout: h("span.readout", keys.filter(Boolean).join(" ")),
    yLabels: ["100%", "50%", "0%"],
    xLabels: (hasRoom ? checkpoints : [checkpoints[0], checkpoints.at(-1)]).map((log) => nameTag(log)),
    centred: hasRoom,
    paths: [
      stroke("whisker", all.map(whisker).join("")),
      stroke("line series0", pathThrough(all.map(({ rate }, index) => [x(index), rate == null ? null : y(rate)]))),
    ],
    overlay: [
      all.map(dot),
      !hasRoom && best >= 0 && h("span.best-label", { style: bestLabel }, checkpoints[best].short),
    ],
  });
}

function checkpointTable() {
  const [first] = checkpoints;
  const all = checkpoints.map(ratesOf);
  const againstFirst = (log) => {
    const found = comparisonOf(first, log);
    if (found.refused) return h("span.soft", "not comparable");
    const { verdict, difference } = found;
    const text = [h(`span.${verdict}`, verdictWord(verdict)), ` ${points(difference)}`];
    return link({ view: "overview", ...pairState([first, log]) }, text);
  };
  const row = ({ log, rate, interval, isComplete }) => [
    [nameTag(log, log.name === ranking.best ? "b" : "span"), !isComplete && h("small", " incomplete")],
    h("b", percent(rate)),
    log !== first && againstFirst(log),
    h("span.soft", span(interval)),
  ];
  const head = ["", "Pass rate", ["Against ", nameTag(first)], "95% interval"];
  const hint = "A verdict pairs the tasks, so it can be clear although the intervals overlap.";
  return section("Checkpoints", hint, h("div.ranked", table(head, all.map(row))));
}

// Each warning is given once. Summaries list the gravest first, so it ranks by the latest place that any gives it.
function warnings() {
  const all = checkpoints
    .toReversed()
    .flatMap((log) => [...log.summary.diagnosis, ...log.summary.warnings].map((text, rank) => ({ log, text, rank })));
  const saying = (text) => all.filter((one) => one.text === text);
  const place = (text) => Math.max(...saying(text).map(({ rank }) => rank));
  const texts = [...new Set(all.map(({ text }) => text))].sort((a, b) => place(a) - place(b));
  const item = (text) => {
    const names = saying(text).map(({ log }) => log.short);
    const whose = names.length === checkpoints.length ? "Every checkpoint" : names.reverse().join(", ");
    return h("p.caution", { tabindex: -1 }, checkpoints.length > 1 && h("b", `${whose}: `), prose(sentence(text)));
  };
  return texts.length > 0 && section("Warnings", null, h("div.warnings", firstFew(texts, FEW_WARNINGS, item)));
}

function opening(pair) {
  if (!pair) return h("section", onlyCard(checkpoints));
  const onTheCard = checkpoints.length === 2 ? Object.values(comparisonOf(...pair).cautions ?? {}) : [];
  const notes = ranking.best != null && ranking.warnings.filter((text) => !onTheCard.includes(text)).map(caution);
  const curve = checkpointCurve(pair);
  if (checkpoints.length === 2) return h("section", verdictCard(pair), notes, h("div.two", curve));
  const choose = (chosen) => goTo({ view: "overview", ...pairState(chosen) });
  return [
    h("section.opening", bestCard(), curve, h("div.notes", notes)),
    section("Compare two", null, h("div.pair", pairChoices(pair, choose)), verdictCard(pair)),
  ];
}

function overview(state) {
  const pair = pairIn({ before: state.before, after: state.after }) ?? pairIn({});
  const tables = [causeTables(), rateTable("category"), rateTable("family"), scoreTable(), figureTable()];
  return [
    opening(pair && inOrder(pair)),
    pair && checkpointTable(),
    warnings(),
    h(checkpoints.length > 3 ? "div" : "div.tables", tables),
    sampleNote(),
    provenance(checkpoints),
  ];
}
