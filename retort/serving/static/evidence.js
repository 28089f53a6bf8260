// The evidence behind a reply, as `/why` shows it in `retort chat`: the kNN neighbours of each token, the
// exemplars that the model read, and anything else that the system reports, such as a reranker's scores.

import { element } from "./common.js";

let tokenGroups = 0;

export function evidencePanel({ tokens = [], exemplars = [], ...others }) {
  const panel = element("details", { className: "evidence" }, element("summary", {}, "Why this reply?"));
  if (tokens.length) panel.append(...tokenBrowser(tokens));
  if (exemplars.length) {
    const items = exemplars.map(({ id, context, response }) => exchange(`Exemplar ${id}`, context.at(-1), response));
    panel.append(element("h3", {}, "Training examples that the model read first"), element("ul", {}, ...items));
  }
  for (const [name, value] of Object.entries(others)) {
    panel.append(note(`${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`));
  }
  panel.addEventListener("toggle", () => panel.scrollIntoView({ block: "nearest" }));
  return panel;
}

/** Return the reply's tokens, and the details of the selected one. As radio buttons, they obey the arrow keys. */
function tokenBrowser(tokens) {
  const name = `tokens-${tokenGroups++}`;
  const details = element("div", { className: "token-details" }, ...tokenDetails(tokens[0]));
  const group = element("div", { className: "tokens", role: "radiogroup", ariaLabel: "Tokens" });
  for (const token of tokens) {
    const button = element("input", { type: "radio", name, checked: token === tokens[0], className: "unseen" });
    button.addEventListener("change", () => details.replaceChildren(...tokenDetails(token)));
    const label = element("label", {}, button, token.text);
    label.style.setProperty("--knn", token.knn);
    group.append(label);
  }
  return [note("Select a token. The stronger its colour, the more of the retrieved neighbours back it."), group, details];
}

function tokenDetails({ model, knn, mixed, origins }) {
  const bars = Object.entries({ Model: model, kNN: knn, Mixed: mixed }).map(([name, value]) =>
    element("label", {}, `${name} `, element("b", {}, value.toFixed(2)), element("progress", { value })),
  );
  const items = origins.map(({ dialogue, context, response, share }) =>
    exchange(`Training dialogue ${dialogue + 1} · ${(100 * share).toFixed(0)}% of kNN`, context, response),
  );
  return [
    element("div", { className: "probabilities" }, ...bars),
    items.length ? element("ul", {}, ...items) : note("No retrieved training response has this token here."),
  ];
}

function exchange(title, context, response) {
  return element(
    "li",
    {},
    note(title),
    element("p", { className: "context", dir: "auto" }, context),
    element("p", { className: "response", dir: "auto" }, response),
  );
}

function note(text) {
  return element("p", { className: "note" }, text);
}
