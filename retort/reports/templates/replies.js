"use strict";
// Replies are users' text: they enter the page through textContent alone.
const PAGE_SIZE = 25;
const byId = (id) => document.getElementById(id);
const { texts, tasks } = JSON.parse(byId("reply-data").textContent);
const searchable = texts.map((text) => text.toLowerCase());
let matches = [];

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className, dir: "auto" });
}

const isSorted = () => byId("sort").value !== "";
const chosenMetric = (task) => task.metrics.find((metric) => metric.name === byId("sort-metric").value);
const scoreOf = (system, position) => system?.scores[byId("sort-metric").value]?.[position] ?? NaN;

// The chosen system's score minus that of the system it is set against. NaN if either has no score.
function gapOf(task, position) {
  const [first, second] = ["sort-system", "sort-against"].map((id) =>
    scoreOf(task.systems.find((system) => system.label === byId(id).value), position),
  );
  return first - second;
}

function card({ task, example, position, gap }) {
  const list = document.createElement("dl");
  example.context.forEach((text, turn) => {
    const kind = (place) => (example.grounding.includes(place) ? "grounding" : "context");
    const label = turn && kind(turn - 1) === kind(turn) ? "" : kind(turn);
    list.append(element("dt", label), element("dd", texts[text], "context"));
  });
  task.systems.forEach((system, index) => {
    const name = element("dt", system.label);
    const score = scoreOf(system, position);
    if (isSorted() && !Number.isNaN(score)) name.append(" ", element("small", score.toFixed(2), "score"));
    list.append(name, element("dd", texts[example.replies[index]], system.trained ? "trained" : ""));
    for (const [context, response] of example.exemplars?.[index] ?? []) {
      list.append(element("dt", ""), element("dd", `exemplar: ${texts[context]} → ${texts[response]}`, "context"));
    }
  });
  let title = `${task.title}, example ${example.id}, ${example.subset}`;
  if (isSorted()) title += `, gap ${gap > 0 ? "+" : ""}${gap.toFixed(2)}`;
  const article = element("article", "", example.subset);
  article.append(element("h4", title), list);
  return article;
}

function showMore() {
  const list = byId("examples");
  list.append(...matches.slice(list.childElementCount, list.childElementCount + PAGE_SIZE).map(card));
  byId("count").textContent = `${list.childElementCount} of ${matches.length} examples`;
  byId("more").hidden = list.childElementCount === matches.length;
}

function matchesIn(task) {
  const [subset, slice] = [byId("subset").value, byId("slice").value];
  const wanted = byId("search").value.trim().toLowerCase();
  const inSlice = new Set(task.slices[slice]);
  const fits = ({ example, position }) =>
    (!subset || example.subset === subset || (subset === "clean" && example.subset === "novel")) &&
    (!slice || inSlice.has(position)) &&
    [...example.context, ...example.replies].some((text) => searchable[text].includes(wanted));
  return task.examples.map((example, position) => ({ task, example, position })).filter(fits);
}

function sortedByGap(unsorted) {
  const direction = byId("sort").value === "wins" ? 1 : -1;
  const lead = ({ task, gap }) => direction * (chosenMetric(task).lowerIsBetter ? -gap : gap);
  return unsorted
    .map((match) => ({ ...match, gap: gapOf(match.task, match.position) }))
    .filter(({ gap }) => !Number.isNaN(gap))
    .sort((first, second) => lead(second) - lead(first));
}

function update() {
  const chosenTask = byId("task").value;
  matches = (chosenTask ? [tasks[chosenTask]] : tasks).flatMap(matchesIn);
  if (isSorted()) matches = sortedByGap(matches);
  byId("sort-choices").hidden = !isSorted();
  byId("examples").replaceChildren();
  showMore();
}

// Adds an option for each distinct [value, title] of any task.
function fillMenu(id, optionsOf) {
  for (const [value, title] of new Map(tasks.flatMap(optionsOf))) byId(id).add(new Option(title, value));
}

const scoredSystems = (task) => task.systems.slice(1).map(({ label }) => [label, label]);
fillMenu("slice", (task) => Object.keys(task.slices).map((name) => [name, name]));
fillMenu("sort-metric", (task) => task.metrics.map(({ name, title }) => [name, title]));
fillMenu("sort-system", scoredSystems);
fillMenu("sort-against", scoredSystems);
[byId("sort-system").value, byId("sort-against").value] = [tasks[0].pair[0], tasks[0].pair.at(-1)];
byId("slice").parentElement.hidden = byId("slice").length === 1;
byId("sort").parentElement.hidden = byId("sort-metric").length === 0;

byId("filters").addEventListener("input", update);
byId("more").addEventListener("click", showMore);
update();
