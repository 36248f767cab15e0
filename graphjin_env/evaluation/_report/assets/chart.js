// A small line chart by step. It stretches to its box, so its labels are HTML beside the drawing.

const MOST_POINTS = 160;

// The mean of each run of `size` steps, as [step, value]. The value is null if none of them has one.
function averaged(steps, metric, size) {
  const means = [];
  for (let start = 0; start < steps.length; start += size) {
    const some = steps.slice(start, start + size);
    const values = some.map(({ metrics }) => metrics[metric]).filter((value) => value != null);
    const mean = values.length ? values.reduce((sum, value) => sum + value) / values.length : null;
    means.push([(some[0].step + some.at(-1).step) / 2, mean]);
  }
  return means;
}

const stepsPerPoint = (steps) => Math.ceil(steps.length / MOST_POINTS);

// `series` maps each metric to its label. `onpick` is called with the step that was clicked.
function chart({ title, series, format, axis = format }, steps, chosen, onpick) {
  const lines = Object.keys(series).map((metric) => averaged(steps, metric, stepsPerPoint(steps)));
  const values = lines
    .flat()
    .map(([, value]) => value)
    .filter((value) => value != null);
  const [low, high] = [Math.floor(Math.min(0, ...values)), Math.ceil(Math.max(1, ...values))];
  const [first, last] = [steps[0].step, steps.at(-1).step];
  const x = (step) => (last > first ? (100 * (step - first)) / (last - first) : 50);
  const y = (value) => 100 - (100 * (value - low)) / (high - low);

  // Each piece starts with a segment of no length, so that a lone point shows as a dot.
  const path = (line) =>
    line
      .map(([step, value], index) => {
        if (value == null) return "";
        return line[index - 1]?.[1] == null ? `M${x(step)} ${y(value)}h0` : `L${x(step)} ${y(value)}`;
      })
      .join("");
  const cursor = svg("path", { class: "cursor" });
  const readout = h("span.readout");
  const show = ({ step, metrics }, marked) => {
    cursor.setAttribute("d", marked ? `M${x(step)} 0V100` : "");
    const figures = Object.entries(series).map(([metric, label], index) =>
      h("span", label && [h(`i.key.series${index}`), `${label} `], h("b", format(metrics[metric]))),
    );
    readout.replaceChildren(...figures, h("span", `at step ${step}`));
  };
  const rest = () => show(chosen ?? steps.at(-1), chosen);
  const nearest = (event) => {
    const box = drawing.getBoundingClientRect();
    const distance = ({ step }) => Math.abs(x(step) - (100 * (event.clientX - box.left)) / box.width);
    return steps.reduce((best, one) => (distance(one) < distance(best) ? one : best));
  };
  const drawing = svg(
    "svg",
    {
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${title} by step`,
      onpointermove: (event) => show(nearest(event), true),
      onpointerleave: rest,
      onclick: (event) => onpick(nearest(event)),
    },
    svg("path", { class: "grid", d: "M0 0H100M0 50H100M0 100H100" }),
    cursor,
    lines.map((line, index) => svg("path", { class: `line series${index}`, d: path(line) })).reverse(),
  );
  rest();
  return h(
    "figure.chart",
    h("figcaption", h("b", title), readout),
    h("div.y", h("span", axis(high)), h("span", axis(low))),
    drawing,
    h("div.x", h("span", first), h("span", "step"), h("span", last)),
  );
}
