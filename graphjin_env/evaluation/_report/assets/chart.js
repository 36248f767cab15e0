// The frame of a chart. It stretches to its box, so its dots and labels are HTML on top of the drawing.

const at = (x, y) => ({ left: `${x}%`, top: `${y}%` });

// Maps a range to 0…100. A range of one value goes to the middle.
const scale = (from, to) => (value) => (to === from ? 50 : (100 * (value - from)) / (to - from));

// A line through [x, y] points, with a gap where y is null. A lone point shows as a dot.
const pathThrough = (points) =>
  points
    .map(([x, y], index) => {
      if (y == null) return "";
      return points[index - 1]?.[1] == null ? `M${x.toFixed(3)} ${y.toFixed(2)}h0` : `L${x.toFixed(3)} ${y.toFixed(2)}`;
    })
    .join("");

const stroke = (classes, d) => svg("path", { class: classes, d });

// `paths` are drawn in a box of 100 by 100, and `overlay` is placed on it with `at`.
function chartFrame({ title, readout, yLabels, xLabels, centred, paths, overlay, events }) {
  const attributes = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title.alt };
  const labels = (selector, texts) =>
    h(
      selector,
      texts.map((text) => h("span", text)),
    );
  return h(
    "figure.chart",
    h("figcaption", h("b", title.text), readout),
    labels("div.y", yLabels),
    h(
      "div.plot",
      svg("svg", { ...attributes, ...events }, stroke("grid", "M0 0H100M0 50H100M0 100H100"), paths),
      overlay,
    ),
    labels(centred ? "div.x.centred" : "div.x", xLabels),
  );
}
