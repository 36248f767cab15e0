// The frame of a chart. It fills its box, so its dots and labels are HTML on top of the drawing.

const at = (x, y) => ({ left: `${x}%`, top: `${y}%` });

// Maps a range to 0…100. A range of one value goes to the middle, and null stays null.
const scale = (from, to) => (value) => (value == null ? null : to === from ? 50 : (100 * (value - from)) / (to - from));

// A line through [x, y] points, with a gap where y is null. A lone point shows as a dot.
function pathThrough(points) {
  const piece = ([x, y], index) => (points[index - 1]?.[1] == null ? `M${x} ${y}h0` : `L${x} ${y}`);
  return points.map((point, index) => (point[1] == null ? "" : piece(point, index))).join("");
}

const stroke = (classes, d) => svg("path", { class: classes, d });

// `paths` are drawn in a box of 100 by 100, and `overlay` is placed on it with `at`.
function chartFrame({ title, readout, yLabels, xLabels, paths, overlay, events }) {
  const attributes = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": title.alt };
  const drawing = svg("svg", { ...attributes, ...events }, stroke("grid", "M0 0H100M0 50H100M0 100H100"), paths);
  return h(
    "figure.chart",
    h("figcaption", h("b", title.text), readout),
    h("div.y", each("span", yLabels)),
    h("div.plot", drawing, overlay),
    xLabels,
  );
}
