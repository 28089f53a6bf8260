// The page for blind rating. The server holds the conversation, and this page only draws the server's view of it.

import { addMessage, byId, call, element, onSend, scrollToEnd, showError } from "./common.js";

const CONFLICT = 409;
const LANGUAGES = new Intl.DisplayNames(["en"], { type: "language" });
const rater = new URLSearchParams(location.search).get("rater")?.trim();

let view; // the server's RaterView
let drawn = []; // the messages on the page, with any that the server has yet to answer
let isGrading = false; // whether the form for the grades is open

/** Send one of the rater's actions, and draw the result. The server counts a repeated action once. */
async function act(action, details) {
  const position = view && { conversation_id: view.conversation_id, turn: view.messages.length };
  try {
    draw(await (await call(`rating/${action}`, { rater, ...position, ...details })).json());
  } catch (error) {
    if (error.status === CONFLICT) await act("view"); // another tab may have moved the conversation on
    throw error;
  }
}

/** Like `act`, but show any error. */
async function answer(action, details) {
  showError("");
  await act(action, details).catch((error) => showError(error.message));
}

function draw(next) {
  if (next.conversation_id !== view?.conversation_id) startConversation(next);
  view = next;
  drawMessages(view.messages);
  byId("progress").textContent = `${view.rater}: ${view.answers} ${view.answers === 1 ? "answer" : "answers"} saved`;
  const replies = Math.floor(view.messages.length / 2);
  const isFull = replies >= view.max_replies;
  const isPicking = view.offered.length > 0;
  byId("pick").hidden = !isPicking;
  byId("offered").replaceChildren(...view.offered.map(offerButton));
  byId("composer").hidden = isPicking || isFull;
  byId("new").hidden = view.criteria.length > 0 || isPicking || !replies;

  const missing = view.min_replies - replies;
  byId("grades").hidden = !isGrading;
  byId("next-step").hidden = !view.criteria.length || isGrading;
  byId("finish").hidden = missing > 0;
  byId("hint").textContent = missing > 0 ? `You can grade after ${missing} more ${missing > 1 ? "replies" : "reply"}.` : "";
  // The focus goes to the question, not to a reply, so that a second Enter cannot pick that reply by accident.
  byId(isPicking ? "pick" : "message").focus();
  scrollToEnd();
}

function startConversation({ task, criteria, min_replies, max_message_characters }) {
  const [written, replied] = task.split("-").map(languageName);
  const languages = `Write in ${written}.${written === replied ? "" : ` The replies are in ${replied}.`}`;
  byId("instructions").textContent = criteria.length
    ? `Chat with the bot for ${min_replies} or more turns, and then grade it. Each chat may be with a different bot. ${languages}`
    : `Chat, and pick the better of two replies each time. The chat goes on from your pick. ${languages}`;
  byId("instructions").hidden = false;
  byId("message").maxLength = max_message_characters;
  byId("criteria").replaceChildren(...criteria.map(criterionField));
  isGrading = false;
}

function languageName(code) {
  return /^[a-z]{2,3}$/.test(code) ? LANGUAGES.of(code) : code;
}

/** Redraw only the messages that changed, so that a screen reader announces each message once. */
function drawMessages(messages) {
  let kept = 0;
  while (kept < drawn.length && drawn[kept].content === messages[kept]?.content) kept++;
  [...byId("messages").children].slice(kept).forEach((row) => row.remove());
  messages.slice(kept).forEach(({ role, content }) => addMessage(role, content));
  drawn = messages;
}

function offerButton(text, choice) {
  const title = element("span", { className: "note" }, `Reply ${"AB"[choice]}`);
  const button = element("button", { type: "button" }, title, element("span", { dir: "auto" }, text));
  button.addEventListener("click", () => answer("pick", { choice }));
  return button;
}

function criterionField({ name, question, grades }) {
  const options = grades.map((meaning, grade) =>
    element(
      "label",
      {},
      element("input", { type: "radio", name, value: grade, required: true }),
      element("b", {}, String(grade)),
      meaning,
    ),
  );
  return element("fieldset", {}, element("legend", {}, element("b", {}, `${name}: `), question), ...options);
}

onSend(async (text) => {
  drawMessages([...view.messages, { role: "user", content: text }, { role: "assistant", content: "" }]);
  byId("messages").lastChild.ariaBusy = "true";
  try {
    await act("message", { text });
  } finally {
    drawMessages(view.messages);
  }
});

byId("finish").addEventListener("click", () => {
  isGrading = true;
  draw(view);
  byId("criteria").querySelector("input").focus();
});
byId("grades").addEventListener("submit", (event) => {
  event.preventDefault();
  const given = [...new FormData(event.target)].map(([name, grade]) => [name, Number(grade)]);
  answer("grades", { grades: Object.fromEntries(given) });
});
byId("tie").addEventListener("click", () => answer("pick", { choice: null }));
byId("new").addEventListener("click", () => answer("new"));

if (rater) {
  await answer("view");
} else {
  // Submitting this form reloads the page as /?rater=NAME.
  byId("sign-in").hidden = false;
  byId("sign-in").elements.rater.focus();
}
