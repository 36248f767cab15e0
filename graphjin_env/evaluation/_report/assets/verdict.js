// The card that says what `compare` finds of two checkpoints, and whether the later one can ship.

const VERDICTS = {
  better: ["is ", "better", " than "],
  worse: ["is ", "worse", " than "],
  indistinguishable: ["", "cannot be told", " from "],
};

const tasksLink = (state, ...children) => link({ view: "tasks", ...state }, ...children);
const pValue = (p) => `p = ${p < 0.001 ? p.toExponential(0) : p.toPrecision(2)}`;
const correctedPValue = (p) => `${pValue(p)} allowing for ${counted(checkpoints.length - 1, "comparison")}`;
const verdictWord = (verdict) => (verdict === "indistinguishable" ? "no clear change" : verdict);

function differencePlot({ verdict, difference, interval: [low, high] }) {
  const reach = Math.ceil(10 * Math.max(0.1, -low, high)) / 10;
  const x = scale(-reach, reach);
  const range = h("i.range", { style: { left: `${x(low)}%`, right: `${100 - x(high)}%` } });
  const dot = h("i.dot", { style: { left: `${x(difference)}%` } });
  const ends = h("div.x", each("span", [`−${whole(100 * reach)}`, "0", `+${whole(100 * reach)}`]));
  return h("div", { "aria-hidden": "true" }, h(`span.track.${verdict}`, h("i.axis"), h("i.zero"), range, dot), ends);
}

// A card is green only if its checkpoint passes the gate.
const gateTone = ({ gate }) => ({ failed: "worse", undecided: "doubtful" })[gate];
const gateClause = ({ gate }) => gate === "failed" && [", and ", h("strong", "fails the gate")];

// The gate, and what else may keep `log` from shipping. Without a `baseline` there are only its own counts.
function shippingChecks(log, baseline) {
  const { gate, gate_reasons: reasons, categories_that_fell: fell } = baseline ? comparisonOf(baseline, log) : {};
  const pair = baseline && pairState([baseline, log]);
  const count = (cause) => {
    const [had, has] = [baseline, log].map((one) => one?.causes.get(cause) ?? 0);
    const change = has === had ? ", as before" : `, ${has > had ? "up" : "down"} from ${whole(had)}`;
    return [countLink(has, { ...pair, ...log.state, cause }, has > had ? "b.worse" : "b"), baseline && change];
  };
  const fall = ([category, rates]) =>
    h("div", tasksLink({ ...pair, category }, category), ` ${rates.map(percent).join(" to ")}`);
  const episodes = { failed: { change: "failed the gate" }, undecided: { cause: "ungraded" } }[gate];
  const rows = [
    gate && ["Gate", tasksLink({ ...pair, ...episodes }, h(`b.${gateTone({ gate }) ?? "better"}`, gate))],
    ["Unsafe episodes", count("unsafe")],
    [log, baseline].some((one) => one?.causes.has("unchecked")) && ["Not checked for safety", count("unchecked")],
    ["Gamed episodes", count("gamed")],
    fell && ["Categories that fell", Object.keys(fell).length ? Object.entries(fell).map(fall) : "none"],
  ];
  const row = ([title, ...content]) => [h("dt", title), h("dd", content)];
  const why = (reason) => caution(reason.split(": ")[0]); // The gate's link leads to the tasks that it would list.
  return [h("dl.checks", rows.filter(Boolean).map(row)), reasons?.map(why)];
}

// `isChecked` says that the card of the best has this pair's checks already.
function verdictCard(pair, isChecked) {
  const [before, after] = pair;
  const found = comparisonOf(...pair);
  const [verb, word, than] = VERDICTS[found.verdict] ?? ["", "cannot be compared", " with "];
  const heading = h(
    "h2",
    nameTag(after, "b"),
    " ",
    verb,
    h("strong", word),
    than,
    nameTag(before, "b"),
    gateClause(found),
  );
  if (found.refused) return h("article.verdict.doubtful", heading, caution(found.refused));
  const { verdict, difference, interval, p_value: p, corrected_p_value: corrected } = found;
  const changed = (change) => {
    const text = `${counted(found[change].length, "task")} ${change}`;
    return found[change].length ? tasksLink({ change, ...pairState(pair) }, text) : text;
  };
  const test = [
    [h("b", `${points(difference)} points`), `, 95% interval ${interval.map(points).join(" to ")}`],
    [pValue(p), corrected != null && checkpoints.length > 2 && `, or ${correctedPValue(corrected)}`],
  ];
  const basis = [
    `${percent(found.before)} to ${percent(found.after)}`,
    `${counted(found.attempts, "attempt")} at ${counted(found.tasks, "task")} in common`,
    ...["improved", "regressed"].map(changed),
  ];
  const cautions = { ...found.cautions };
  const settings = changesText(found.settings);
  if (cautions.settings) cautions.settings = `the settings differ, so a change may be theirs: ${settings}`;
  else if (settings) basis.push(settings);
  if (corrected == null && verdict !== "indistinguishable" && checkpoints.length > 2) {
    cautions.chance = "this judges one pair alone, and among many checkpoints some pair may differ by chance";
  }
  const figures = [test, basis].map((line) => h("p.figures", each("span", line)));
  return h(
    `article.verdict.${gateTone(found) ?? verdict}`,
    h("div.lead", h("div", heading, figures), differencePlot(found)),
    !isChecked && shippingChecks(after, before),
    Object.values(cautions).map(caution),
  );
}

// Two lists that choose the pair. Choosing the other side's checkpoint moves that side to a neighbour.
function pairChoices([before, after], onchange) {
  const apart = (log, other, side) => {
    const position = checkpoints.indexOf(log);
    return other !== log ? other : (checkpoints[position + side] ?? checkpoints[position - side]);
  };
  return [
    namedChoice("From", "before", checkpoints, before, (log) => onchange(inOrder([log, apart(log, after, 1)]))),
    namedChoice("To", "after", checkpoints, after, (log) => onchange(inOrder([log, apart(log, before, -1)]))),
  ];
}
