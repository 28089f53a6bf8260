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

function card({ task, example }) {
  const list = document.createElement("dl");
  example.context.forEach((text, turn) => {
    const kind = (place) => (example.grounding.includes(place) ? "grounding" : "context");
    const label = turn && kind(turn - 1) === kind(turn) ? "" : kind(turn);
    list.append(element("dt", label), element("dd", texts[text], "context"));
  });
  task.systems.forEach((system, index) => {
    const reply = element("dd", texts[example.replies[index]], system.trained ? "trained" : "");
    list.append(element("dt", system.label), reply);
    for (const [context, response] of example.exemplars?.[index] ?? []) {
      list.append(element("dt", ""), element("dd", `exemplar: ${texts[context]} → ${texts[response]}`, "context"));
    }
  });
  const article = element("article", "", example.subset);
  article.append(element("h4", `${task.title}, example ${example.id}, ${example.subset}`), list);
  return article;
}

function showMore() {
  const list = byId("examples");
  list.append(...matches.slice(list.childElementCount, list.childElementCount + PAGE_SIZE).map(card));
  byId("count").textContent = `${list.childElementCount} of ${matches.length} examples`;
  byId("more").hidden = list.childElementCount === matches.length;
}

function filter() {
  const [chosenTask, subset] = [byId("task").value, byId("subset").value];
  const wanted = byId("search").value.trim().toLowerCase();
  const fits = (example) =>
    (!subset || example.subset === subset || (subset === "clean" && example.subset === "novel")) &&
    [...example.context, ...example.replies].some((text) => searchable[text].includes(wanted));
  matches = (chosenTask ? [tasks[chosenTask]] : tasks).flatMap((task) =>
    task.examples.filter(fits).map((example) => ({ task, example })),
  );
  byId("examples").replaceChildren();
  showMore();
}

for (const id of ["task", "subset", "search"]) byId(id).addEventListener("input", filter);
byId("more").addEventListener("click", showMore);
filter();
