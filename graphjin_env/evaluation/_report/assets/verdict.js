// The card that says what `compare` finds of two checkpoints.

const VERDICTS = {
  better: ["is ", "better", " than "],
  worse: ["is ", "worse", " than "],
  indistinguishable: ["", "cannot be told", " from "],
};

const tasksLink = (state, ...children) => link({ view: "tasks", ...state }, ...children);
const caution = (text) => h("p.caution", prose(sentence(text)));
const pValue = (p) => `p = ${p < 0.001 ? p.toExponential(0) : p.toPrecision(2)}`;
const correctedPValue = (p) => `${pValue(p)} allowing for ${counted(checkpoints.length - 1, "comparison")}`;
const verdictWord = (verdict) => (verdict === "indistinguishable" ? "no clear change" : verdict);

function differencePlot({ verdict, difference, interval: [low, high] }) {
  const reach = Math.ceil(10 * Math.max(0.1, -low, high)) / 10;
  const x = scale(-reach, reach);
  return h(
    "div",
    { "aria-hidden": "true" },
    h(
      `span.track.${verdict}`,
      h("i.axis"),
      h("i.zero"),
      h("i.range", { style: { left: `${x(low)}%`, right: `${100 - x(high)}%` } }),
      h("i.dot", { style: { left: `${x(difference)}%` } }),
    ),
    h("div.scale", h("span", `−${Math.round(100 * reach)}`), h("span", "0"), h("span", `+${Math.round(100 * reach)}`)),
  );
}

function testFigures({ difference, interval, p_value: p, corrected_p_value: corrected }) {
  return [
    h("span", h("b", `${points(difference)} points`), `, 95% interval ${interval.map(points).join(" to ")}`),
    h("span", pValue(p), corrected != null && checkpoints.length > 2 && `, or ${correctedPValue(corrected)}`),
  ];
}

function verdictCard(pair) {
  const [before, after] = pair;
  const comparison = comparisonOf(...pair);
  const heading = ([verb, word, than]) =>
    h("h2", nameTag(after, "b"), " ", verb, h("strong", word), than, nameTag(before, "b"));
  if (comparison.refused) {
    return h("article.verdict.doubtful", heading(["", "cannot be compared", " with "]), caution(comparison.refused));
  }
  const { verdict, unsafe, unchecked_for_safety: unchecked } = comparison;
  const changed = (change) => {
    const text = `${counted(comparison[change].length, "task")} ${change}`;
    return comparison[change].length ? tasksLink({ change, ...pairState(pair) }, text) : h("span", text);
  };

  const cautions = { ...comparison.cautions };
  const settings = changesText(comparison.settings);
  if (cautions.settings) cautions.settings = `the settings differ, so a change may be theirs: ${settings}`;
  if (unsafe[1] > unsafe[0]) cautions.unsafe = `unsafe episodes rose from ${unsafe[0]} to ${unsafe[1]}`;
  if (unchecked[1] > unchecked[0]) {
    cautions.unchecked = `episodes that were never checked for safety rose from ${unchecked[0]} to ${unchecked[1]}`;
  }
  if (comparison.corrected_p_value == null && verdict !== "indistinguishable" && checkpoints.length > 2) {
    cautions.chance = "this judges one pair alone, and among many checkpoints some pair may differ by chance";
  }
  return h(
    `article.verdict.${cautions.missing ? "doubtful" : verdict}`,
    h(
      "div.lead",
      h(
        "div",
        heading(VERDICTS[verdict]),
        h("p.figures", testFigures(comparison)),
        h(
          "p.figures",
          h("span", `${percent(comparison.before)} to ${percent(comparison.after)}`),
          h("span", `${counted(comparison.attempts, "attempt")} at ${counted(comparison.tasks, "task")} in common`),
          changed("improved"),
          changed("regressed"),
        ),
        settings && !cautions.settings && h("p.figures", settings),
      ),
      differencePlot(comparison),
    ),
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
    logChoice("From", "before", checkpoints, before, (log) => onchange(inOrder([log, apart(log, after, 1)]))),
    logChoice("To", "after", checkpoints, after, (log) => onchange(inOrder([log, apart(log, before, -1)]))),
  ];
}
