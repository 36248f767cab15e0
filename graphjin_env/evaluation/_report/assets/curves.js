// The metrics of every training log, on one pair of axes for each.

const share = { format: percent, axis: (rate) => `${100 * rate}%` };
const CURVES = {
  pass_rate: { title: "Pass rate", ...share },
  reward: { title: "Reward", format: decimal(3) },
  shaped_reward: { title: "Shaped reward", format: decimal(3) },
  groups_that_differ: { title: "Groups that differ", ...share },
  ungraded: { title: "Ungraded episodes", format: whole },
  retried: { title: "Faults retried", format: whole },
  "lag/mean": { title: "Mean lag", format: decimal(1) },
  "lag/max": { title: "Greatest lag", format: whole },
  "completions/cut_off": { title: "Cut off", ...share },
  "completions/unparsable": { title: "Unparsable", ...share },
};
const ALWAYS_DRAWN = ["pass_rate", "reward", "groups_that_differ"];
const MOST_POINTS = 160;
const REACH = 6; // pixels to either side of the pointer

const allSteps = trainings.flatMap(({ steps }) => steps);
const measuredAtSteps = checkpoints.filter(({ step, summary }) => step != null && summary.pass_rate != null);
const stepNumbers = [...allSteps, ...measuredAtSteps].map(({ step }) => step);
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const [firstStep, lastStep] = [lowest(stepNumbers), highest(stepNumbers)];
const stepsPerPoint = Math.ceil((lastStep - firstStep + 1) / MOST_POINTS);

// The history is one line. Abandoned steps branch off it, with a line for each stretch.
function linesOf(log) {
  const lines = [];
  for (const steps of [log.steps.filter(({ abandoned }) => abandoned), log.history]) {
    for (const [index, step] of steps.entries()) {
      const before = steps[index - 1];
      const continues = before?.step < step.step && (!step.abandoned || before.stretch === step.stretch);
      if (continues) lines.at(-1).push(step);
      else lines.push([step]);
    }
  }
  return lines;
}

// The mean of every few steps, as [step, value].
function averaged(steps, metric) {
  const means = [];
  for (let start = 0; start < steps.length; start += stepsPerPoint) {
    const some = steps.slice(start, start + stepsPerPoint);
    const values = some.map(({ metrics }) => metrics[metric]).filter((value) => value != null);
    means.push([(some[0].step + some.at(-1).step) / 2, mean(values)]);
  }
  return means;
}

function measuredDot(log, x, y) {
  const { rate } = ratesOf(log);
  const label = `${log.name}, measured at step ${log.step}: ${percent(rate)}`;
  const attributes = { href: address({ view: "tasks", checkpoint: log.id }), title: label, "aria-label": label };
  const series = trainings[log.training]?.series ?? "unowned";
  return h(`a.point.measured.${series}`, { ...attributes, tabindex: -1, style: at(x(log.step), y(rate)) });
}

function curve(metric, chosen) {
  const { title, format, axis = whole } = CURVES[metric];
  const valueOf = (step) => step.metrics[metric];
  const values = allSteps.map(valueOf).filter((value) => value != null);
  const [low, high] = [Math.floor(Math.min(0, lowest(values))), Math.ceil(Math.max(1, highest(values)))];
  const [x, y] = [scale(firstStep, lastStep), scale(high, low)];
  const through = (points) => pathThrough(points.map(([step, value]) => [x(step), value == null ? null : y(value)]));

  // Under a line of means lies every single step, so that a collapse of one still shows.
  const draw = (steps) => {
    const [{ log, abandoned }] = steps;
    const classes = `${log.series} ${abandoned ? "abandoned" : ""}`;
    return [
      stepsPerPoint > 1 && stroke(`single ${classes}`, through(steps.map((step) => [step.step, valueOf(step)]))),
      stroke(`line ${classes}`, through(averaged(steps, metric))),
    ];
  };
  const resumeLines = (log) => {
    const line = ({ step, changes }) =>
      stroke(`resume ${log.series} ${changesText(changes) ? "changed" : ""}`, `M${x(step)} -4V104`);
    return log.resumes.map(line);
  };

  const cursor = stroke("cursor", "");
  const readout = h("span.readout");
  const show = (step) => {
    cursor.setAttribute("d", `M${x(step.step)} 0V100`);
    const figure = (log) => {
      const own = log === step.log ? step : log.history.findLast((one) => one.step === step.step);
      return own && h("span", trainings.length > 1 && h(`i.key.${log.series}`), h("b", format(valueOf(own))));
    };
    readout.replaceChildren(...trainings.map(figure).filter(Boolean));
    readout.append(h("span", `at step ${step.step}${step.abandoned ? ", abandoned" : ""}`));
  };
  // Many steps can lie under the pointer. Its height chooses among them.
  const stepUnder = (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const across = (step) => Math.abs(box.left + (x(step.step) * box.width) / 100 - event.clientX);
    const down = (step) => Math.abs(box.top + (y(valueOf(step) ?? low) * box.height) / 100 - event.clientY);
    const reach = Math.max(REACH, across(leastBy(allSteps, across)));
    const near = allSteps.filter((step) => across(step) <= reach);
    return leastBy(near, (step) => down(step) + across(step));
  };
  show(chosen);
  return chartFrame({
    title: { text: title, alt: `${title} by step` },
    readout,
    yLabels: [axis(high), axis(low)],
    xLabels: [firstStep, "step", lastStep],
    paths: [trainings.map(resumeLines), cursor, trainings.flatMap(linesOf).map(draw)],
    overlay: metric === "pass_rate" && measuredAtSteps.map((log) => measuredDot(log, x, y)),
    events: {
      onpointermove: (event) => show(stepUnder(event)),
      onpointerleave: () => show(chosen),
      onclick: (event) => goTo(stepUnder(event).state),
    },
  });
}

function curveLegend() {
  const key = (classes, ...text) => h("span", h(`i.key.${classes}`), text);
  const resumes = trainings.flatMap((log) => log.resumes);
  const isHeldOut = measuredAtSteps.every(({ provenance }) => provenance.identity?.side === "eval");
  return h(
    "p.legend",
    trainings.filter(({ steps }) => steps.length).map((log) => key(log.series, nameTag(log))),
    allSteps.some(({ abandoned }) => abandoned) && key("abandoned", "abandoned steps"),
    resumes.length > 0 && key("resume", "a resume"),
    resumes.some(({ changes }) => changesText(changes)) && key("resume.changed", "with other settings"),
    measuredAtSteps.length > 0 && key("measured", isHeldOut ? "held-out result" : "measured checkpoint"),
  );
}

function curves(chosen) {
  const has = (test) => (metric) => allSteps.some(({ metrics }) => test(metrics[metric]));
  const recorded = Object.keys(CURVES).filter(has((value) => value != null));
  const drawn = recorded.filter((metric) => ALWAYS_DRAWN.includes(metric) || has(Boolean)(metric));
  const flat = recorded.filter((metric) => !drawn.includes(metric)).map((metric) => CURVES[metric].title.toLowerCase());
  const means = stepsPerPoint > 1 ? `A bold line is the mean of ${stepsPerPoint} steps. ` : "";
  return section(
    "Training",
    `${means}Click a curve to open a step.`,
    curveLegend(),
    h(
      "div.charts",
      drawn.map((metric) => curve(metric, chosen)),
    ),
    flat.length > 0 && h("p.hint", `Always 0: ${flat.join(", ")}.`),
  );
}
