// Draws the list of questions a screenful at a time. Text enters the page only as text nodes, never as markup.
// A question is first described as a tree of plain objects. Drawing and search both read that tree, so they agree.
"use strict";
const PAGE = 20, BARS = 8, CONTROLS = ["search", "order", "split", "set"];
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const SPLITS = { test: "test", dev: "development" };
let found = [], words = [];

const part = (tag, className, ...children) => ({ tag, className, children: children.filter((one) => one != null) });
const percent = (share) => (share < 1 ? "<1%" : `${Math.round(share)}%`);
const bar = (text, share, look = "", shown = percent(share)) =>
  ({ ...part("div", `bar ${look}`, part("span", "", text), part("i", "", shown)), share });

const fixed = (value, digits) => value.toFixed(digits).replace(/^-(?=[0.]+$)/, "");

function drawn(tree) {
  if (typeof tree === "string") return marked(tree);
  const node = document.createElement(tree.tag);
  if (tree.className) node.className = tree.className.trim();
  if (tree.share != null) node.style.setProperty("--share", `${tree.share}%`);
  node.append(...tree.children.flatMap(drawn));
  return node;
}

function textOf(tree) {
  if (typeof tree === "string") return tree;
  const text = tree.children.map(textOf).join("");
  return tree.tag === "span" || tree.tag === "mark" ? text : ` ${text} `;
}

const STROKED = { ø: "o", ł: "l", đ: "d", ı: "i", ß: "ss", æ: "ae", œ: "oe", ς: "σ", "’": "'" };
const folded = (text) =>
  text.normalize("NFKD").toLowerCase().replace(/[\u0300-\u036f]/g, "")
    .replace(/[øłđıßæœς’]/g, (letter) => STROKED[letter]).replace(/\s\s+|[^\S ]/g, " ");

// Returns a text's pieces, with the searched words in marks. Folding changes lengths, so it goes letter by letter.
function marked(text) {
  if (!words.length) return [text];
  const letters = [...text], pieces = letters.map(folded), whole = pieces.join("");
  const owners = pieces.flatMap((piece, index) => Array(piece.length).fill(index)), hit = letters.map(() => false);
  for (const word of words) {
    for (let at = whole.indexOf(word); at >= 0; at = whole.indexOf(word, at + 1)) {
      hit.fill(true, owners[at], owners[at + word.length] ?? letters.length);
    }
  }
  const nodes = [];
  for (let start = 0, end = 1; start < letters.length; end++) {
    if (hit[end] === hit[start]) continue;
    const piece = letters.slice(start, end).join("");
    nodes.push(hit[start] ? Object.assign(document.createElement("mark"), { className: "hit", textContent: piece }) : piece);
    start = end;
  }
  return nodes;
}

function named(rows = []) {
  const heading = rows.length ? [part("span", "facts", "it names"), part("i", "facts", "stated"), part("i", "facts", "true")] : [];
  const cells = ([name, stated, real]) =>
    [part("span", "name", name), part("i", "", percent(stated)), part("i", "true", real == null ? "?" : percent(real))];
  return part("div", "named", ...heading, ...rows.flatMap(cells));
}

function facts({ gain, problem }) {
  const parts = [];
  if (gain != null) parts.push(`SelfReflect gain ${fixed(1000 * gain, 1)}`);
  if (problem) parts.push(part("span", "bad", problem.replace("_", " ")));
  return part("span", "facts", ...parts.flatMap((one, index) => (index ? [" · ", one] : [one])));
}

function answer({ answer, correct, confidence, fit }) {
  if (answer == null) return null;
  const grade = correct == null ? [] : [" · ", part("span", correct ? "good" : "bad", correct ? "right" : "wrong")];
  const rated = confidence == null ? null : ` · ${data.method} confidence ${percent(100 * confidence)} (${fit ?? "raw"})`;
  return part("div", "facts", "Plain answer: ", part("span", "answer", answer), ...grade, rated);
}

function explained({ words, chain }) {
  const box = (title, kind, draw) => {
    if (!kind) return [];
    if (kind.unread != null) {
      return part("div", "explanation", part("div", "facts", `${title}: could not be read`), part("div", "text", kind.unread));
    }
    const known = Object.entries(kind.figures).filter(([, value]) => value != null);
    const heading = [title, ...known.map(([name, value]) => `${name} ${fixed(value, 2)}`)].join(" · ");
    return part("div", "explanation", part("div", "facts", heading), ...draw());
  };
  const important = (piece, index) => (index % 2 ? part("mark", "", piece) : piece);
  const step = ([text, agreement]) =>
    part("li", "", agreement == null ? part("div", "text", text) : bar(text, 100 * agreement, "", agreement.toFixed(2)));
  return [
    box("Important words", words, () => [
      part("div", "text", ...words.pieces.map(important)),
      part("div", "facts", `In order: ${words.named.join(", ")}`),
    ]),
    box("Steps, each with the agreement of other chains", chain, () => [
      part("ol", "", ...chain.steps.map(step)),
      part("div", "facts", `So: ${chain.answer ?? ""}`),
    ]),
  ].flat();
}

function outcomes(question, from, to) {
  return data.systems.slice(from, to).flatMap(({ name, kind }, index) => {
    const outcome = question.outcomes[from + index];
    if (!Object.keys(outcome).length) return [];
    const text = outcome.text == null ? null : part("div", "text", outcome.text);
    const title = part("b", "", kind === "teacher" || kind === "control" ? `${name} (${kind})` : name);
    const said = part("div", "", title, " ", facts(outcome), text, answer(outcome));
    return part("div", "outcome", said, named(outcome.named), ...explained(outcome.explanation ?? {}));
  });
}

// `others` are the systems in the fold, which is filled only when it is opened.
function described(question) {
  const accepted = question.accepted.slice(0, BARS).join(" | ") + (question.accepted.length > BARS ? " | …" : "");
  const meta = [question.set, question.split, accepted && `accepted: ${accepted}`].filter(Boolean).join(" · ");
  const [likely, rest] = question.bars, bars = [...likely.map((one) => bar(...one)), ...rest.map((one) => bar(...one, "rest"))];
  const sampled = bars.length ? part("div", "sampled", part("b", "", "The base model's real answers"), ...bars) : null;
  const others = outcomes(question, 1);
  const fold = others.length ? part("details", "", part("summary", "", `Other systems (${others.length})`)) : null;
  const columns = part("div", sampled ? "columns" : "", sampled, part("div", "", ...outcomes(question, 0, 1), fold));
  return { shown: part("article", "", part("h3", "", question.question), part("div", "meta", meta), columns), others };
}

function article(question) {
  const { shown, others } = described(question), node = drawn(shown), fold = node.querySelector("details");
  const order = orders[byId("order").value], outcome = question.outcomes[0];
  if (order) {
    const key = order.rank(outcome) == null ? `Not ranked: ${order.lacking}` : order.shown(outcome);
    node.querySelector(".meta").after(Object.assign(document.createElement("div"), { className: "key", textContent: key }));
  }
  if (!fold) return node;
  const fill = () => fold.children.length === 1 && fold.append(...others.map(drawn));
  fold.addEventListener("toggle", fill);
  if (!holds(searched(question).shown)) {
    fold.open = true;
    fill();
  }
  return node;
}

const holds = (text) => words.every((word) => text.includes(word));

function searched(question) {
  if (!question.texts) {
    const { shown, others } = described(question), { named = [], answer } = question.outcomes[0];
    const own = [question.question, ...question.accepted, ...[...question.bars[0], ...named].map(([name]) => name), answer];
    const all = [shown, ...others, ...question.accepted].map(textOf).join(" ");
    question.texts = { own: folded(own.join(" ")), shown: folded(textOf(shown)), all: folded(all) };
  }
  return question.texts;
}

// Ahead of the first search, in slices that keep the page responsive.
function prepareSearch(from = 0) {
  data.questions.slice(from, from + 100).forEach(searched);
  if (from + 100 < data.questions.length) setTimeout(prepareSearch, 0, from + 100);
}

// An order ranks the outcome of the checkpoint in focus, lowest first, and says its figure on each card.
const byShares = {
  rank: ({ shortfall }) => (shortfall == null ? null : -shortfall),
  shown: ({ shortfall }) => `Share score ${fixed(Math.abs(shortfall), 3)} ${shortfall < -0.0005 ? "above" : "below"} the teacher's`,
  lacking: "no share score",
};
const byGain = { rank: ({ gain }) => gain, shown: ({ gain }) => `SelfReflect gain ${fixed(1000 * gain, 1)}`, lacking: "not judged" };
const byConfidence = {
  rank: ({ correct, confidence }) => (correct == null || confidence == null ? null : correct ? confidence : -1 - confidence),
  shown: ({ correct, confidence }) => `${correct ? "Right" : "Wrong"}, with confidence ${percent(100 * confidence)}`,
  lacking: "no graded confidence",
};
const reversed = (order) => order && { ...order, rank: (outcome) => (order.rank(outcome) == null ? null : -order.rank(outcome)) };
const usable = (order) => order && data.questions.some((question) => order.rank(question.outcomes[0]) != null);
const deciding = [byShares, byGain, byConfidence].find(usable);
const orders = {
  "Worst first": deciding,
  "Best first": reversed(deciding),
  "Largest loss to greedy": byGain,
  "Largest gain over greedy": reversed(byGain),
  "Most confidently wrong": byConfidence,
};

function show(count) {
  const list = byId("list"), drawing = document.createDocumentFragment();
  while (list.children.length > count) list.lastChild.remove();
  found.slice(list.children.length, count).forEach((question) => drawing.append(article(question)));
  list.append(drawing);
  byId("more").hidden = list.children.length === found.length;
}

// The browser's own memory of the controls is off. The page keeps theirs and the list's together, in the history.
function remember() {
  const values = Object.fromEntries(CONTROLS.map((id) => [id, byId(id).value]));
  history.replaceState({ values, count: byId("list").children.length }, "");
}

function search(count = PAGE) {
  words = folded(byId("search").value).split(" ").filter(Boolean);
  const order = orders[byId("order").value], split = byId("split").value, set = byId("set").value;
  const inSet = data.questions.filter((one) => !set || one.set === set), inSplit = (one) => one.split === split;
  // A number or a short word is somewhere on most cards, so a match in a question or its answers shuts out the others.
  const matching = (field) => inSet.filter((one) => !words.length || holds(searched(one)[field]));
  const direct = matching("own"), matches = direct.length ? direct : matching("all");
  const rank = (question) => order?.rank(question.outcomes[0]) ?? Number.MAX_VALUE;
  found = matches.filter(inSplit).sort((a, b) => rank(a) - rank(b));
  const unranked = order ? found.filter((one) => rank(one) === Number.MAX_VALUE).length : 0;
  const elsewhere = words.length ? matches.length - found.length : 0;
  byId("list").replaceChildren();
  byId("count").textContent = [
    `${found.length} of ${data.questions.filter(inSplit).length} ${SPLITS[split]} questions, for ${data.systems[0].name}.`,
    unranked && `Not ranked, and so last: ${unranked} (${order.lacking}).`,
    data.questions.some((one) => one.outcomes[0].named?.some(([, , real]) => real == null)) &&
      "A ? is a true share that this earlier sweep did not store.",
    elsewhere && `Matches among the ${SPLITS[split === "test" ? "dev" : "test"]} questions: ${elsewhere}.`,
  ].filter(Boolean).join(" ");
  show(count);
  remember();
}

let beforePrinting = null;
addEventListener("beforeprint", () => {
  beforePrinting ??= { count: byId("list").children.length, closed: [...document.querySelectorAll(".fold:not([open])")] };
  beforePrinting.closed.forEach((fold) => (fold.open = true));
  show(found.length);
});
addEventListener("afterprint", () => {
  beforePrinting?.closed.forEach((fold) => (fold.open = false));
  show(beforePrinting?.count ?? PAGE);
  beforePrinting = null;
});

const valuesOf = (field) => [...new Set(data.questions.map((question) => question[field]))].sort();
byId("order").append(...Object.keys(orders).filter((name) => usable(orders[name])).map((name) => new Option(name)));
byId("split").append(...[...new Set([data.split, ...valuesOf("split")])].map((one) => new Option(`${SPLITS[one]} questions`, one)));
byId("set").append(new Option("every set", ""), ...valuesOf("set").map((one) => new Option(one, one)));
for (const [id, fewest] of [["order", 1], ["split", 2], ["set", 3]]) byId(id).hidden = byId(id).length < fewest;
for (const id of CONTROLS) {
  const control = byId(id);
  control.value = history.state?.values?.[id] ?? control.value;
  if (control.selectedIndex < 0 && control.length) control.selectedIndex = 0; // the page was written anew since
  control.addEventListener(id === "search" ? "input" : "change", () => search());
}
byId("more").addEventListener("click", () => {
  const before = byId("list").children.length;
  show(before + PAGE);
  Object.assign(byId("list").children[before], { tabIndex: -1 }).focus();
  remember();
});
addEventListener("hashchange", remember);
search(Math.max(PAGE, history.state?.count ?? 0));
setTimeout(prepareSearch);
