// The chat page. It holds the conversation itself, and uses the same API as any other client.

import { addMessage, byId, call, element, onSend, scrollToEnd, showError } from "./common.js";
import { evidencePanel } from "./evidence.js";

let models = [];
let messages = [];
let request = new AbortController();

function newChat() {
  request.abort();
  messages = [];
  byId("messages").replaceChildren();
  byId("welcome").hidden = false;
  showError("");
}

function chooseModel() {
  const { tasks, default_task } = models[byId("model").selectedIndex];
  byId("task").replaceChildren(...tasks.map((task) => new Option(task, task, false, task === default_task)));
  byId("task").hidden = tasks.length < 2;
  newChat();
}

/** Yield the JSON of each server-sent event, until the end mark. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection broke before the reply was complete.");
    const lines = (unread + value).split("\n");
    unread = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
}

/** Stream the reply to `context` into a message of the page, and return the reply's text. */
async function streamReply(context, { row, bubble }, signal) {
  const persona = byId("persona").value.trim();
  const body = {
    model: byId("model").value,
    task: byId("task").value,
    messages: persona ? [{ role: "system", content: persona }, ...context] : context,
    stream: true,
    evidence: true,
  };
  for await (const event of events(await call("v1/chat/completions", body, signal))) {
    if (event.error) throw new Error(event.error.message);
    for (const { delta, evidence } of event.choices) {
      bubble.textContent += delta.content ?? "";
      if (evidence && Object.keys(evidence).length) row.append(evidencePanel(evidence));
    }
    scrollToEnd();
  }
  return bubble.textContent;
}

onSend(async (text) => {
  const { signal } = (request = new AbortController());
  const context = [...messages, { role: "user", content: text }];
  byId("welcome").hidden = true;
  const question = addMessage("user", text);
  const answer = addMessage("assistant", "");
  answer.row.ariaBusy = "true"; // a screen reader then waits for the whole reply
  try {
    messages = [...context, { role: "assistant", content: await streamReply(context, answer, signal) }];
    answer.row.ariaBusy = "false";
  } catch (error) {
    question.row.remove();
    answer.row.remove();
    if (!signal.aborted) throw error;
  }
});

byId("model").addEventListener("change", chooseModel);
byId("task").addEventListener("change", newChat);
byId("new").addEventListener("click", () => {
  newChat();
  byId("message").focus();
});

try {
  models = (await (await call("v1/models")).json()).data;
  byId("model").replaceChildren(...models.map(({ id }) => element("option", { value: id }, id)));
  chooseModel();
  byId("composer").hidden = byId("new").hidden = false;
  byId("message").focus();
} catch (error) {
  showError(`${error.message} Then reload this page.`);
}
