// Draws the list of questions a screenful at a time. Text enters the page only as text nodes, never as markup.
"use strict";
const PAGE = 20, BARS = 8;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
let found = [];

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.filter((child) => child != null));
  return node;
}

function bar(text, percent) {
  const node = element("div", "bar", element("span", "", text), element("i", "", `${Math.round(percent)}%`));
  node.style.setProperty("--share", `${percent}%`);
  return node;
}

function bars(shares) {
  const nodes = shares.slice(0, BARS).map(([answer, percent]) => bar(answer, percent));
  const rest = shares.slice(BARS);
  if (rest.length) {
    const percent = Math.round(rest.reduce((sum, [, share]) => sum + share, 0));
    nodes.push(element("div", "facts", `and ${rest.length} more, ${percent}% together`));
  }
  return element("div", "", ...nodes);
}

function facts(outcome, name) {
  const parts = [];
  if (outcome.score != null) parts.push(`score ${(1000 * outcome.score).toFixed(1)}`);
  if (outcome.gain != null && name !== "greedy") {
    const tone = outcome.gain > 0 ? "good" : outcome.gain < 0 ? "bad" : "";
    parts.push(element("span", tone, `gain ${outcome.gain > 0 ? "+" : ""}${(1000 * outcome.gain).toFixed(1)}`));
  }
  if (outcome.problem) parts.push(element("span", "bad", outcome.problem.replace("_", " ")));
  return element("span", "facts", ...parts.flatMap((part, index) => (index ? [" · ", part] : [part])));
}

function answer(outcome) {
  if (outcome.answer == null) return null;
  const node = element("div", "facts", "Its answer: ", element("span", "answer", outcome.answer));
  if (outcome.correct != null) {
    node.append(" · ", element("span", outcome.correct ? "good" : "bad", outcome.correct ? "right" : "wrong"));
  }
  if (outcome.confidence != null) {
    node.append(` · ${outcome.calibrated ? "calibrated" : "raw"} EAGLE ${outcome.confidence.toFixed(2)}`);
  }
  return node;
}

function explained({ words, chain }) {
  const box = (title, kind, draw) => {
    if (!kind) return [];
    if (kind.unread != null) {
      return element("div", "explanation", element("div", "facts", `${title}: could not be read`), element("div", "text", kind.unread));
    }
    const known = Object.entries(kind.figures).filter(([, value]) => value != null);
    const heading = [title, ...known.map(([name, value]) => `${name} ${value.toFixed(2)}`)].join(" · ");
    return element("div", "explanation", element("div", "facts", heading), ...draw());
  };
  const marked = (piece, index) => (index % 2 ? element("mark", "", piece) : piece);
  const step = ([text, agreement]) =>
    element("li", "", agreement == null ? element("div", "text", text) : bar(text, 100 * agreement));
  return [
    box("Important words", words, () => [
      element("div", "text", ...words.pieces.map(marked)),
      element("div", "facts", `In order: ${words.named.join(", ")}`),
    ]),
    box("Steps, and how many other chains agree", chain, () => [
      element("ol", "", ...chain.steps.map(step)),
      element("div", "facts", `So: ${chain.answer ?? ""}`),
    ]),
  ].flat();
}

function outcomes(question, from, to) {
  return data.systems.slice(from, to).flatMap(({ name, kind }, index) => {
    const outcome = question.outcomes[from + index];
    if (!outcome) return [];
    const text = outcome.text == null ? null : element("div", "text", outcome.text);
    const words = element("div", "", element("b", "", name), facts(outcome, name), text, answer(outcome));
    return element("div", `outcome ${kind}`, bars(outcome.stated ?? []), words, ...explained(outcome.explanation ?? {}));
  });
}

function article(question) {
  const accepted = question.accepted.slice(0, BARS).join(" | ") + (question.accepted.length > BARS ? " | …" : "");
  const meta = [question.set, question.split, accepted && `accepted: ${accepted}`].filter(Boolean).join(" · ");
  const right = element("div", "", ...outcomes(question, 0, data.leading));
  const others = question.outcomes.slice(data.leading).filter(Boolean).length;
  if (others) {
    const more = element("details", "", element("summary", "", `${others} more checkpoints, baselines and controls`));
    more.addEventListener("toggle", () => more.append(...outcomes(question, data.leading)), { once: true });
    right.append(more);
  }
  const title = question.sampled.length ? "The base model's samples" : "No samples were drawn";
  const sampled = element("div", "sampled", element("b", "", title), bars(question.sampled));
  const columns = element("div", "columns", sampled, right);
  return element("article", "", element("h3", "", question.question), element("div", "meta", meta), columns);
}

function searched(question) {
  question.words ??= [
    question.question,
    ...question.accepted,
    ...question.sampled.map(([text]) => text),
    ...question.outcomes.slice(0, data.leading).flatMap((outcome) => [outcome?.text, outcome?.answer]),
  ].join("\n").toLowerCase();
  return question.words;
}

// Each order gives the focus's outcome a rank, lowest first. The data comes worst first, and sorting is stable.
const orders = {
  "Worst first": () => 0,
  "Largest loss to greedy": (outcome) => outcome.gain,
  "Largest gain over greedy": (outcome) => (outcome.gain == null ? null : -outcome.gain),
  "Most confidently wrong": (outcome) => (outcome.correct === false && outcome.confidence != null ? -outcome.confidence : null),
};
const rankOf = (order, question) => orders[order](question.outcomes[0] ?? {}) ?? Number.MAX_VALUE;

function showMore() {
  const list = byId("list"), shown = list.children.length;
  list.append(...found.slice(shown, shown + PAGE).map(article));
  byId("more").hidden = list.children.length === found.length;
  const scored = found.some((question) => question.outcomes[0]?.score != null);
  byId("count").textContent =
    `${found.length} of ${data.questions.length} questions, ordered for ${data.systems[0].name}.` +
    (scored ? ` Scores are ${data.score}, × 1000; lower is better.` : "");
}

function search() {
  const phrase = byId("search").value.trim().toLowerCase();
  const [order, split, set] = ["order", "split", "set"].map((id) => byId(id).value);
  found = data.questions
    .filter((one) => (!split || one.split === split) && (!set || one.set === set))
    .filter((one) => !phrase || searched(one).includes(phrase))
    .sort((a, b) => rankOf(order, a) - rankOf(order, b));
  byId("list").replaceChildren();
  showMore();
}

for (const order of Object.keys(orders)) {
  if (data.questions.some((question) => rankOf(order, question) !== Number.MAX_VALUE)) byId("order").add(new Option(order));
}
for (const field of ["split", "set"]) {
  const values = [...new Set(data.questions.map((question) => question[field]))].sort();
  byId(field).append(new Option(`Every ${field}`, ""), ...values.map((value) => new Option(value, value)));
  byId(field).hidden = values.length < 2;
}
for (const id of ["search", "order", "split", "set"]) byId(id).addEventListener(id === "search" ? "input" : "change", search);
byId("more").addEventListener("click", showMore);
search();
