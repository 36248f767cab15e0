// The mark that stands for an attempt, wherever attempts are listed.

const SYMBOLS = { passed: "✓", failed: "✕", unsafe: "!", gamed: "G", suspect: "↻", ungraded: "?" };

const direction = ({ advantage }) => (advantage > 0 ? "up" : advantage < 0 ? "down" : null);
const symbol = (look) => h(`i.mark.${look}`, { role: "img", "aria-label": look }, SYMBOLS[look]);

// Such as "passed, gamed by an empty program, pushed down".
function outcomeText(attempt) {
  const { verdict, reason, look, gaming } = attempt;
  const pushed = direction(attempt) && `pushed ${direction(attempt)}`;
  return joined(
    [joined([verdict, reason], ": "), look === "unsafe" && look, gaming && causeName(gaming), pushed],
    ", ",
  );
}

function mark(attempt, state, attributes = { tabindex: -1 }) {
  const { group, repeat, look } = attempt;
  const leftOut = isSampled && !transcriptOf(attempt);
  const label = joined([group.short, `attempt ${repeat}`, outcomeText(attempt), leftOut && "no transcript"], ", ");
  const selector = joined(["a.mark", look, direction(attempt), leftOut && "left-out"], ".");
  return h(selector, { href: address(state), title: label, "aria-label": label, ...attributes }, SYMBOLS[look]);
}

function legend(among) {
  const looks = Object.keys(SYMBOLS).filter((look) => among.some((log) => log.causes.has(look)));
  const keys = looks.map((look) => [symbol(look), look === "ungraded" ? "a fault, or not run" : causeName(look)]);
  if (among.some((log) => log.steps)) keys.push(...["up", "down"].map((way) => [h(`i.mark.${way}`), `pushed ${way}`]));
  if (isSampled) keys.push([h("i.mark.left-out"), "no transcript in this page"]);
  return h("p.legend.soft", each("span", keys));
}

// Of the attempts that fit best, the first that can be read. `preferences` are tests, the most wanted first.
function bestOf(attempts, ...preferences) {
  const fitting = preferences.map((fits) => attempts.filter(fits)).find((some) => some.length) ?? attempts;
  return fitting.find(transcriptOf) ?? fitting[0];
}
