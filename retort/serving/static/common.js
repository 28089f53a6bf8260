// What the chat page and the rating page share: building elements, calling the server, and the message box.

export const byId = (id) => document.getElementById(id);

/** Build an element. Strings among the children become text nodes, so no text can ever become markup. */
export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function showError(message) {
  byId("error").textContent = message;
}

export function scrollToEnd() {
  const main = document.querySelector("main");
  main.scrollTop = main.scrollHeight;
}

/** Append a message to the conversation. Return its row, and the bubble that holds its text. */
export function addMessage(role, text) {
  const speaker = element("span", { className: "unseen" }, role === "user" ? "You: " : "Bot: ");
  const bubble = element("p", { className: "bubble", dir: "auto" }, text);
  const row = element("div", { className: `message ${role}` }, speaker, bubble);
  byId("messages").append(row);
  scrollToEnd();
  return { row, bubble };
}

/** Call `send(text)` for each message. If it throws, the text goes back into the box, to be sent again. */
export function onSend(send) {
  const box = byId("message");
  box.addEventListener("keydown", (event) => {
    // While Chinese or Japanese is being composed, Enter only confirms a word.
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      byId("composer").requestSubmit();
    }
  });
  byId("composer").addEventListener("submit", async (event) => {
    event.preventDefault();
    const text = box.value.trim().toWellFormed();
    if (!text || byId("send").disabled) return;
    box.value = "";
    box.focus();
    showError("");
    byId("send").disabled = true;
    try {
      await send(text);
    } catch (error) {
      box.value = `${text} ${box.value}`.trim();
      showError(error.message);
    } finally {
      byId("send").disabled = false;
    }
  });
}

/** GET a path, or POST `body` to it. Return the response, or throw an error with a message for the user. */
export async function call(path, body, signal) {
  const token = sessionStorage.getItem("token");
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: JSON.stringify(body),
    signal,
  }).catch(() => {
    throw new Error("The server cannot be reached. Try again in a moment.");
  });
  if (response.ok) return response;
  if (response.status === 401 && (await askForToken())) return call(path, body, signal);
  const answer = await response.json().catch(() => null);
  const message = answer?.error?.message ?? `The server answered with the status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** Ask for the server's token, and return whether the user entered one. */
async function askForToken() {
  const dialog = byId("token-dialog");
  if (sessionStorage.getItem("token")) byId("token-title").textContent = "The server refused that token";
  dialog.returnValue = byId("token").value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  sessionStorage.setItem("token", byId("token").value.trim());
  return dialog.returnValue === "entered";
}

// A link may end in #token=TOKEN. Browsers send no fragment to servers. It is also removed from the address bar.
if (location.hash.startsWith("#token=")) {
  const fragment = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")); // a + is not a space here
  sessionStorage.setItem("token", fragment.get("token"));
  history.replaceState(null, "", location.pathname + location.search);
}
