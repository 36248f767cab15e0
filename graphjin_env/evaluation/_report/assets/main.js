// Draws the view that the address names.

const VIEWS = new Map([
  ["overview", { draw: overview, tab: "overview" }],
  ["tasks", { draw: tasksView, tab: "tasks" }],
  ["episode", { draw: episodeView, tab: "tasks" }],
  ["training", { draw: trainingView, tab: "training" }],
  ["group", { draw: episodeView, tab: "training" }],
]);
const TABS = [
  checkpoints.length && ["overview", "Overview"],
  ["tasks", "Tasks"],
  trainings.length && ["training", "Training"],
].filter(Boolean);

const [header, main] = [document.querySelector("header"), document.querySelector("main")];
let drawnView;

// The first log that the address names and this report does not have.
function unknownLog(state) {
  const measured = [state.before, state.after, state.checkpoint, state.view === "episode" && state.beside];
  const unknown = measured.find((id) => id && id !== EVERY_LOG && !named(checkpoints, id));
  return unknown ?? (state.log && !named(trainings, state.log) && state.log);
}

// A view marks the part of it that a choice changes.
const showChoice = () => main.querySelector(".changes")?.scrollIntoView({ block: "nearest" });

function draw() {
  const state = here();
  const name = state.view ?? (checkpoints.length ? "overview" : "training");
  const view = VIEWS.get(name);
  const focused = document.activeElement.id;
  const unknown = unknownLog(state);
  chosenPair = unknown ? {} : { before: state.before, after: state.after };

  const tab = ([id, label]) =>
    h("a", { href: address({ view: id }), "aria-current": id === view?.tab && "page" }, label);
  header.replaceChildren(
    h("div", h("h1", "graphjin-env report"), h("nav", TABS.map(tab)), data.notice && h("p.notice", data.notice)),
  );
  const content = !unknown && TABS.some(([id]) => id === view?.tab) && view.draw(state);
  const lacks = unknown ? `the log ${unknown}` : "what the address names";
  main.replaceChildren(h("div", content || h("p.empty", `This report does not have ${lacks}.`)));

  // Within a view, the keyboard keeps its place, and a choice comes into sight. So does the step of a shared link.
  // A new view starts at its top, or at the row that it was left by.
  if (name === drawnView || !drawnView) {
    if (drawnView) (document.getElementById(focused) ?? main).focus({ preventScroll: true });
    if (state.step || (drawnView && state.before)) showChoice();
  } else {
    scrollTo(0, history.state?.scroll ?? 0);
    const row = document.getElementById(history.state?.row ?? `row-${state.row}`);
    (row ?? main).focus({ preventScroll: !row });
  }
  drawnView = name;
}

// Going back to a list returns to the same place in it.
function rememberPlace(event) {
  const row = event.target.closest(".row")?.querySelector(".what > a")?.id;
  history.replaceState({ scroll: scrollY, row }, "");
}

addEventListener("click", rememberPlace, true);
main.addEventListener("click", ({ target }) => target.closest("a")?.hash === location.hash && showChoice());
addEventListener("hashchange", draw);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.matches("input")) return;
  event.preventDefault();
  if (drawnView !== "tasks") {
    history.pushState(null, "", address({ view: "tasks" }));
    draw();
  }
  document.getElementById("search").focus();
});
draw();
