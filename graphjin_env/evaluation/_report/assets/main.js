// Draws the view that the address names.

const VIEWS = new Map([
  ["overview", { draw: overview, tab: "overview" }],
  ["tasks", { draw: tasksView, tab: "tasks" }],
  ["episode", { draw: episodeView, tab: "tasks" }],
  ["training", { draw: trainingView, tab: "training" }],
  ["group", { draw: groupView, tab: "training" }],
]);
const TABS = [
  checkpoints.length && ["overview", "Overview"],
  checkpoints.length && ["tasks", "Tasks"],
  trainings.length && ["training", "Training"],
].filter(Boolean);

const [header, main] = [document.querySelector("header"), document.querySelector("main")];
let drawnView;
let chosenPair = {}; // It stays chosen from tab to tab.

function draw() {
  const state = here();
  const name = state.view ?? TABS[0][0];
  const view = VIEWS.get(name);
  const focused = document.activeElement.id;
  const checkpointIds = [state.before, state.after, state.checkpoint].filter((id) => id && id !== EVERY_CHECKPOINT);
  const isKnown = TABS.some(([id]) => id === view?.tab) && checkpointIds.every((id) => named(checkpoints, id));
  if (isKnown && state.before && state.after) chosenPair = { before: state.before, after: state.after };

  const tab = ([id, label]) =>
    h("a", { href: address({ view: id, ...chosenPair }), "aria-current": id === view?.tab && "page" }, label);
  header.replaceChildren(
    h("div", h("h1", "graphjin-env report"), h("nav", TABS.map(tab)), data.notice && h("p.notice", data.notice)),
  );
  const content = isKnown && view.draw(state);
  main.replaceChildren(h("div", content || h("p.empty", "This report does not have what the address names.")));

  // Within a view, the keyboard keeps its place. A new view starts at its top, or at the row that it was left by.
  if (name === drawnView) (document.getElementById(focused) ?? main).focus({ preventScroll: true });
  else if (drawnView) {
    scrollTo(0, history.state?.scroll ?? 0);
    const row = document.getElementById(history.state?.row ?? `row-${state.row}`);
    (row ?? main).focus({ preventScroll: !row });
  }
  drawnView = name;
}

// Going back to a list returns to the same place in it.
function rememberPlace(event) {
  const row = event.target.closest(".row")?.querySelector(".what a")?.id;
  history.replaceState({ scroll: scrollY, row }, "");
}

addEventListener("click", rememberPlace, true);
addEventListener("hashchange", draw);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input") || !checkpoints.length)
    return;
  event.preventDefault();
  if (drawnView !== "tasks") {
    history.pushState(null, "", address({ view: "tasks", ...chosenPair }));
    draw();
  }
  document.getElementById("search").focus();
});
draw();
