// Programs and JSON, laid out for reading. Only white space between tokens is changed.

const TOKEN = new RegExp(
  [
    /(?<comment>\/\/.*|\/\*[^]*?(?:\*\/|$))/,
    /(?<string>"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|`(?:\\[^]|[^`\\])*`?)/,
    /(?<keyword>\b(?:async|await|catch|const|else|for|function|if|let|new|of|return|throw|try|var|while)\b)/,
    /[\w$]+|\s+|[^]/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

// Models often write a whole program on one line. Then each statement gets a line of its own.
function code(source) {
  const oneLine = !source.trim().includes("\n");
  const pieces = [];
  const open = [];
  let previous = "";
  let lineEnded = false;
  for (const { 0: token, groups, index } of source.matchAll(TOKEN)) {
    const blank = !token.trim();
    if (lineEnded && blank) continue;
    const closed = ")]}".includes(token) && open.pop();
    if (oneLine && (lineEnded || closed === "block")) {
      pieces.push(`\n${"  ".repeat(Math.min(8, open.filter((one) => one === "block").length))}`);
    }
    if ("([{".includes(token)) open.push(token === "{" && /^(\)|>|else|try)$/.test(previous) ? "block" : token);
    const inBlock = (open.at(-1) ?? "block") === "block";
    const continues = closed === "block" && /^\s*(;|else|catch|finally)/.test(source.slice(index + 1, index + 20));
    lineEnded = oneLine && inBlock && (token === ";" || token === "{" || (closed === "block" && !continues));
    const kind = Object.keys(groups).find((name) => groups[name]);
    pieces.push(kind ? h(`span.${kind}`, token) : token);
    if (!blank) previous = token;
  }
  return h("pre.code", pieces);
}

// A string, a short list or object that can stay on one line, or a mark beside which a line breaks.
const JSON_STRING = /"(?:\\.|[^"\\])*"/.source;
const JSON_TOKEN = new RegExp(
  String.raw`${JSON_STRING}|[[{](?=[^[\]{}]{0,70}[\]}])(?:${JSON_STRING}|[^[\]{}"])*[\]}]|[[{,]\s*|\s*[\]}]`,
  "g",
);

// A long line of JSON is indented. It is not parsed and written again, which would round its large numbers.
function indented(text) {
  try {
    if (text.length < 100 || typeof JSON.parse(text) !== "object") return text;
  } catch {
    return text;
  }
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, 12))}`;
  return text.replace(JSON_TOKEN, (token) => {
    const mark = token.trim();
    if (mark.length > 1) return token;
    if (mark === ",") return mark + newLine();
    depth = Math.max(0, depth + ("[{".includes(mark) ? 1 : -1));
    return "[{".includes(mark) ? mark + newLine() : newLine() + mark;
  });
}
