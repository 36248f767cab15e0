// The metrics of every training log, on one pair of axes for each.

const UNITS = { share: percent, reward: decimal(3), count: known((value) => String(Number(value.toFixed(1)))) };
const ALWAYS_DRAWN = ["pass_rate", "reward", "groups_that_differ"];
const REACH = 6; // pixels to either side of the pointer

const allSteps = trainings.flatMap(({ steps }) => steps);
const measuredAtSteps = checkpoints.filter(({ step, summary }) => step != null && summary.pass_rate != null);
const stepNumbers = [...allSteps, ...measuredAtSteps].map(({ step }) => step);
const lowest = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const highest = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const [firstStep, lastStep] = [lowest(stepNumbers), highest(stepNumbers)];
// A step's mean takes in so many steps on each side of it.
const SMOOTHING = Math.min(25, Math.floor((lastStep - firstStep) / 12));

// The least of …, 0.1, 0.2, 0.5, 1, 2, 5, 10, … that is no less than `value`.
const roundedUp = (value) =>
  [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(value))).find((round) => round >= value);

// The history is one line. Abandoned steps branch off it, with a line for each segment.
function linesOf(log) {
  const lines = [];
  for (const steps of [log.steps.filter(({ abandoned }) => abandoned), log.history]) {
    for (const [index, step] of steps.entries()) {
      const before = steps[index - 1];
      const continues = before?.step < step.step && (!step.abandoned || before.segment === step.segment);
      if (continues) lines.at(-1).push(step);
      else lines.push([step]);
    }
  }
  return lines;
}

// The mean of a metric around each step of a line.
function smoothed(steps, metric) {
  return steps.map((step, index) => {
    const around = steps.slice(Math.max(0, index - SMOOTHING), index + SMOOTHING + 1);
    const values = around.map(({ metrics }) => metrics[metric]).filter((value) => value != null);
    return [step, step.metrics[metric] == null ? null : sum(values) / values.length];
  });
}

function stepLabels(x) {
  const gap = roundedUp(Math.max(1, (lastStep - firstStep) / 6));
  const labels = [];
  for (let step = Math.ceil(firstStep / gap) * gap; step <= lastStep; step += gap) {
    labels.push(h("span", { style: { left: `${x(step)}%` } }, whole(step)));
  }
  return h("div.x.ticks", labels);
}

// The marks of measured checkpoints take no click and need no pointer: this line has their figures and their links.
const seriesOf = (log) => trainings[log.training]?.series ?? "unowned";
function measuredResults() {
  const isHeldOut = measuredAtSteps.every(({ provenance }) => provenance.identity?.side === "eval");
  const result = (log) => {
    const text = h("span", { title: log.name }, `step ${log.step}: `, h("b", percent(ratesOf(log).rate)));
    return tasksLink(log.state, h(`i.key.measured.${seriesOf(log)}`), text);
  };
  const title = h("span.soft", isHeldOut ? "Held-out results" : "Measured checkpoints");
  return measuredAtSteps.length > 0 && h("p.legend.results", title, measuredAtSteps.map(result));
}

function curve(metric, chosen) {
  const [title, unit] = data.curves[metric];
  const format = UNITS[unit];
  const valueOf = (step) => step.metrics[metric];
  const values = allSteps.map(valueOf).filter((value) => value != null);
  const leastTop = unit === "share" && !ALWAYS_DRAWN.includes(metric) ? 0.1 : 1; // A few gamed episodes must show.
  const [low, high] = [Math.floor(Math.min(0, lowest(values))), roundedUp(Math.max(leastTop, highest(values)))];
  const [x, y] = [scale(firstStep, lastStep), scale(high, low)];
  const lines = trainings.flatMap(linesOf);
  const means = new Map(lines.flatMap((steps) => smoothed(steps, metric)));

  // Under a line of means lies every single step, so that a collapse of one still shows.
  const draw = (steps) => {
    const classes = `${steps[0].log.series} ${steps[0].abandoned ? "abandoned" : ""}`;
    const through = (value) => pathThrough(steps.map((step) => [x(step.step), y(value(step))]));
    const line = stroke(
      `line ${classes}`,
      through((step) => means.get(step)),
    );
    return [SMOOTHING > 0 && stroke(`single ${classes}`, through(valueOf)), line];
  };
  const measuredMark = (log) =>
    h(`i.point.measured.${seriesOf(log)}`, { style: at(x(log.step), y(ratesOf(log).rate)) });
  const resumeLines = (log) => {
    const line = ({ step, changes }) =>
      stroke(`resume ${log.series} ${changesText(changes) ? "changed" : ""}`, `M${x(step)} -4V104`);
    return log.resumes.map(line);
  };

  const cursor = stroke("cursor", "");
  const [place, figures] = [h("span.readout"), h("span.readout.values")];
  const show = (step) => {
    cursor.setAttribute("d", `M${x(step.step)} 0V100`);
    const figure = (log) => {
      const own = log === step.log ? step : log.history.findLast((one) => one.step === step.step);
      if (!own || valueOf(own) == null) return null;
      const mean = SMOOTHING > 0 && `, mean ${format(means.get(own))}`;
      return h("span", trainings.length > 1 && h(`i.key.${log.series}`), h("b", format(valueOf(own))), mean);
    };
    place.textContent = `at step ${step.step}${step.abandoned ? ", abandoned" : ""}`;
    figures.replaceChildren(...trainings.map(figure).filter(Boolean));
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
    readout: [place, figures],
    yLabels: [high, low].map((value) => (unit === "share" ? `${whole(100 * value)}%` : whole(value))),
    xLabels: [stepLabels(x), metric === "pass_rate" && measuredResults()],
    paths: [trainings.map(resumeLines), cursor, lines.map(draw)],
    overlay: metric === "pass_rate" && measuredAtSteps.map(measuredMark),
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
  return h(
    "p.legend",
    trainings.filter(({ steps }) => steps.length).map((log) => key(log.series, nameTag(log))),
    allSteps.some(({ abandoned }) => abandoned) && key("abandoned", "abandoned steps"),
    resumes.length > 0 && key("resume", "a resume"),
    resumes.some(({ changes }) => changesText(changes)) && key("resume.changed", "with other settings"),
  );
}

function curves(chosen) {
  const has = (test) => (metric) => allSteps.some(({ metrics }) => test(metrics[metric]));
  const recorded = Object.keys(data.curves).filter(has((value) => value != null));
  const drawn = recorded.filter((metric) => ALWAYS_DRAWN.includes(metric) || has(Boolean)(metric));
  const flat = recorded.filter((metric) => !drawn.includes(metric)).map((metric) => data.curves[metric][0]);
  const means =
    SMOOTHING > 0 && `A bold line is a moving mean of ${2 * SMOOTHING + 1} steps, and a faint one has each step.`;
  const charts = drawn.map((metric) => curve(metric, chosen));
  const zeros = flat.length > 0 && h("p.hint", `Always 0: ${flat.join(", ").toLowerCase()}.`);
  const hint = joined([means, "Click a curve to open a step."], " ");
  return section("Training by step", hint, curveLegend(), h("div.charts", charts), zeros);
}
