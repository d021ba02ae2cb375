// Draws the list of questions a screenful at a time. Text enters the page only as text nodes, never as markup.
// A question is first described as a tree of plain objects. Drawing and search both read that tree, so they agree.
"use strict";
const PAGE = 20, BARS = 8, CONTROLS = ["search", "order", "split", "set"];
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
let found = [], phrase = "";

const part = (tag, className, ...children) => ({ tag, className, children: children.filter((one) => one != null) });
const percent = (share) => (share < 1 ? "<1%" : `${Math.round(share)}%`);
const bar = (text, share, look = "", shown = percent(share)) =>
  ({ ...part("div", `bar ${look}`, part("span", "", text), part("i", "", shown)), share });

function drawn(tree) {
  if (typeof tree === "string") return tree;
  const node = document.createElement(tree.tag);
  if (tree.className) node.className = tree.className.trim();
  if (tree.share != null) node.style.setProperty("--share", `${tree.share}%`);
  node.append(...tree.children.map(drawn));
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

function statedBars(shares = []) {
  const rest = 100 - shares.reduce((sum, [, share]) => sum + share, 0);
  const unnamed = shares.length && rest > shares.length / 2 ? bar("something else", rest, "rest") : null;
  return part("div", "", ...shares.map(([answer, share]) => bar(answer, share)), unnamed);
}

function facts(outcome, name) {
  const parts = [];
  if (outcome.shares != null) parts.push(`share score ${outcome.shares.toFixed(3)}`);
  if (outcome.gain != null && name !== "greedy") {
    const tone = outcome.gain > 0 ? "good" : outcome.gain < 0 ? "bad" : "";
    parts.push(part("span", tone, `gain ${(1000 * outcome.gain).toFixed(1)}`));
  }
  if (outcome.problem) parts.push(part("span", "bad", outcome.problem.replace("_", " ")));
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
    const heading = [title, ...known.map(([name, value]) => `${name} ${value.toFixed(2)}`)].join(" · ");
    return part("div", "explanation", part("div", "facts", heading), ...draw());
  };
  const marked = (piece, index) => (index % 2 ? part("mark", "", piece) : piece);
  const step = ([text, agreement]) =>
    part("li", "", agreement == null ? part("div", "text", text) : bar(text, 100 * agreement, "", agreement.toFixed(2)));
  return [
    box("Important words", words, () => [
      part("div", "text", ...words.pieces.map(marked)),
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
    if (!outcome || !Object.keys(outcome).length) return [];
    const text = outcome.text == null ? null : part("div", "text", outcome.text);
    const title = part("b", "", kind === "teacher" || kind === "control" ? `${name} (${kind})` : name);
    const words = part("div", "", title, " ", facts(outcome, name), text, answer(outcome));
    return part("div", `outcome ${kind}`, words, statedBars(outcome.stated), ...explained(outcome.explanation ?? {}));
  });
}

// `others` are the systems in the fold, which is filled only when it is opened.
function described(question) {
  const accepted = question.accepted.slice(0, BARS).join(" | ") + (question.accepted.length > BARS ? " | …" : "");
  const meta = [question.set, question.split, accepted && `accepted: ${accepted}`].filter(Boolean).join(" · ");
  const bars = [...question.sampled.map((one) => bar(...one)), ...question.unnamed.map((one) => bar(...one, "rest"))];
  const sampled = bars.length ? part("div", "sampled", part("b", "", "The base model's real answers"), ...bars) : null;
  const others = outcomes(question, data.leading);
  const fold = others.length ? part("details", "", part("summary", "", `Other systems (${others.length})`)) : null;
  const columns = part("div", sampled ? "columns" : "", sampled, part("div", "", ...outcomes(question, 0, data.leading), fold));
  return { shown: part("article", "", part("h3", "", question.question), part("div", "meta", meta), columns), others };
}

function article(question) {
  const { shown, others } = described(question), node = drawn(shown), fold = node.querySelector("details");
  if (!fold) return node;
  const fill = () => fold.children.length === 1 && fold.append(...others.map(drawn));
  fold.addEventListener("toggle", fill);
  if (phrase && !searched(question).shown.includes(phrase)) {
    fold.open = true;
    fill();
  }
  return node;
}

function searched(question) {
  if (!question.words) {
    const { shown, others } = described(question);
    const hidden = [...others.map(textOf), ...question.accepted.slice(BARS)].join(" ");
    question.words = { shown: folded(textOf(shown)), hidden: folded(hidden) };
  }
  return question.words;
}

// Ahead of the first search, in slices that keep the page responsive.
function prepareSearch(from = 0) {
  data.questions.slice(from, from + 100).forEach(searched);
  if (from + 100 < data.questions.length) setTimeout(prepareSearch, 0, from + 100);
}

// Each order gives the focus's outcome a rank, lowest first. The data comes worst first, and sorting is stable.
const orders = {
  "Worst first": () => 0,
  "Best first": (_, question) => -question.place,
  "Largest loss to greedy": (outcome) => outcome.gain,
  "Largest gain over greedy": (outcome) => (outcome.gain == null ? null : -outcome.gain),
  "Most confidently wrong": (outcome) => (outcome.correct === false && outcome.confidence != null ? -outcome.confidence : null),
};
const rankOf = (order, question) => orders[order](question.outcomes[0] ?? {}, question) ?? Number.MAX_VALUE;
const some = (field) => data.questions.some((question) => question.outcomes[0]?.[field] != null);
const legend = [
  some("shares") && " A share score says how true one summary's shares are; higher is better, and the teacher's is the one to reach.",
  some("gain") && " A gain is by SelfReflect, over the greedy answer, × 1000; higher is better.",
  some("explanation") && " An explanation's scores run from 0 to 1; higher is better.",
].filter(Boolean).join("");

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
  phrase = folded(byId("search").value).trim();
  const [order, split, set] = ["order", "split", "set"].map((id) => byId(id).value);
  found = data.questions
    .filter((one) => (!split || one.split === split) && (!set || one.set === set))
    .filter((one) => !phrase || searched(one).shown.includes(phrase) || searched(one).hidden.includes(phrase))
    .sort((a, b) => rankOf(order, a) - rankOf(order, b));
  byId("list").replaceChildren();
  byId("count").textContent = `${found.length} of ${data.questions.length} questions, ordered for ${data.systems[0].name}.${legend}`;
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

data.questions.forEach((question, place) => (question.place = place));
for (const order of Object.keys(orders)) {
  if (data.questions.some((question) => rankOf(order, question) !== Number.MAX_VALUE)) byId("order").add(new Option(order));
}
for (const field of ["split", "set"]) {
  const values = [...new Set(data.questions.map((question) => question[field]))].sort();
  byId(field).append(new Option(`Every ${field}`, ""), ...values.map((value) => new Option(value, value)));
  byId(field).hidden = values.length < 2;
}
for (const id of CONTROLS) {
  const control = byId(id);
  control.value = history.state?.values?.[id] ?? control.value;
  if (control.selectedIndex < 0) control.selectedIndex = 0; // the page was written anew since
  control.addEventListener(id === "search" ? "input" : "change", () => search());
}
byId("more").addEventListener("click", () => {
  show(byId("list").children.length + PAGE);
  remember();
});
addEventListener("hashchange", remember);
search(Math.max(PAGE, history.state?.count ?? 0));
setTimeout(prepareSearch);
