// What happened in one episode.

const block = (title, body) => h("div.part", h("h4", title), body);
const plain = (text, kind = "plain") => (text.trim() ? h(`pre.${kind}`, indented(text)) : h("p.hint", "empty"));

// How to draw each kind of part that _transcript.py yields.
const PARTS = {
  facts: ({ text }) => h("p.hint", text),
  heading: ({ title, text }) => h("h3.turn", title, h("small", text)),
  code: ({ title, text }) => block(title, text.trim() ? code(text) : plain(text)),
  output: ({ title, text }) => block(title, plain(text)),
  result: ({ title, text }) => block(title, plain(text, "result")),
  error: ({ title, text }) => h("div.part.failed", h("h4", title), plain(text, "error")),
  caution: ({ title, text }) => h("p.caution", h("b", `${title}: `), text),
  note: ({ title, text }) => h("p.note", h("b", `${title}: `), prose(text)),
  folded: ({ title, text }) => folded(title, () => plain(text, "result")),
  prompt: ({ messages }) => {
    const size = sum(messages.map(({ text }) => text.length));
    const title = `Prompt (${counted(messages.length, "message")}, ${counted(size, "character")})`;
    return folded(title, () => messages.map(PARTS.result));
  },
  score: (part) => [scoreParts(part.text), PARTS.folded(part)],
};

function scoreParts(text) {
  let score;
  try {
    score = JSON.parse(text);
  } catch {
    return null; // It was too long to keep whole.
  }
  const checks = Object.entries(score.vector ?? {}).filter(([, value]) => typeof value === "boolean");
  const check = ([name, met]) => h("span", symbol(met ? "passed" : "failed"), name.replace("_", " "));
  const findings = Object.entries(score).filter(([name]) => /_detail$|^(missing|forbidden|violation)_/.test(name));
  const finding = ([name, value]) => h("p.finding", h("span", `${name.replaceAll("_", " ")}: `), asText(value));
  return block("Score", [h("p.legend", checks.map(check)), findings.map(finding)]);
}

function transcriptView(attempt) {
  const parts = transcriptOf(attempt);
  if (!parts) return h("p.note", prose(whyNoTranscript(attempt)));
  const merged = []; // A prompt's messages fold as one.
  for (const numbers of parts) {
    const [kind, title, ...pieces] = numbers.map((number) => data.texts[number]);
    const part = { kind, title, text: pieces.join("") };
    if (part.kind !== "prompt") merged.push(part);
    else if (merged.at(-1)?.messages) merged.at(-1).messages.push(part);
    else merged.push({ kind: "prompt", messages: [part] });
  }
  return merged.map((part) => PARTS[part.kind](part));
}

function whyNoTranscript({ reason, group: { log, task, step } }) {
  if (reason === "not_run") return "This attempt was not run.";
  if (log.sample == null) return "This run kept no transcripts: give `measure` a log to write with `out=`.";
  const flag = step ? `--step ${step.step}` : `--task ${shellWord(task.task_id)}`;
  return `To stay small, this page left this transcript out. To read it, build the report again with \`${flag}\`.`;
}

const shellWord = (text) => (/^\w[\w.-]*$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
