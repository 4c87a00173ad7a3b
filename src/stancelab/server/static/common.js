// What the pages share. Text from posts and files is only ever added as text nodes, never parsed as HTML.

const COLOR_COUNT = 8;
const SHORTCUT_COUNT = 9;
const MAX_UNDO_COUNT = 1000;

export const getElement = (id) => document.getElementById(id);
export const formatCount = (count) => count.toLocaleString("en");
export const formatPercent = (fraction, digits = 0) => `${(100 * fraction).toFixed(digits)}%`;
export const pluralize = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Isolates a name or a cell, so that right-to-left text cannot reorder what stands around it.
export const isolateText = (text) => createElement("bdi", {}, text);

// Returns the quotation of what a post replies to, which is hidden if `context` is empty.
export function createContextQuote(context) {
  const caption = createElement("p", { className: "note" }, "In reply to");
  // The start of the thread and the parent may differ in direction, so each gets a line.
  const text = createElement("p", { className: "post-text", dir: "auto" }, context.replace(" » ", " »\n"));
  return createElement("blockquote", { hidden: !context }, caption, text);
}

export class RequestError extends Error {
  // `status` is 0 if there was no response.
  constructor(status, responseText = "") {
    super(describeFailure(status, responseText));
    this.status = status;
  }
}

function describeFailure(status, responseText) {
  if (status === 0) return "The server does not answer. Start it again, and repeat the last step.";
  if (status === 413) return "That is over the server's size limit.";
  try {
    return JSON.parse(responseText).detail;
  } catch {
    return `The server answered with status ${status}.`;
  }
}

export async function sendRequest(method, path, body) {
  let response;
  let text;
  try {
    response = await fetch(path, { method, body: JSON.stringify(body), headers: { "Content-Type": "application/json" } });
    text = await response.text();
  } catch {
    throw new RequestError(0);
  }
  if (!response.ok) throw new RequestError(response.status, text);
  return text ? JSON.parse(text) : null;
}

export function showAlert(message) {
  getElement("alert").textContent = message;
  getElement("alert").hidden = !message;
}

// Returns a function that queues an action. Actions run one at a time, and a failure drops those that wait behind it.
export function createActionQueue() {
  let tail = Promise.resolve();
  let failureCount = 0;
  return (action) => {
    const failuresBefore = failureCount;
    tail = tail.then(async () => {
      if (failureCount !== failuresBefore) return;
      try {
        await action();
      } catch (error) {
        failureCount += 1;
        showAlert(error.message);
        if (!(error instanceof RequestError)) reportError(error);
      }
    });
    return tail;
  };
}

// `labelSet` has `classes`, and `stances` if those are favor, against and none under any names.
export function setLabelColor(element, labelSet, label) {
  const index = labelSet.classes.indexOf(label);
  const colorIndex = labelSet.stances?.[index] ?? index % COLOR_COUNT;
  element.style.setProperty("--label-color", index < 0 ? "var(--muted)" : `var(--color-${colorIndex})`);
  return element;
}

export const createLabelName = (labelSet, label) =>
  setLabelColor(createElement("bdi", { className: "label-name" }, label), labelSet, label);

export function createChoiceButton(value, caption, shortcut, onChoose) {
  const button = createElement("button", { type: "button", value }, isolateText(caption));
  // The second click of a double click would label the next post.
  button.addEventListener("click", (event) => event.detail < 2 && onChoose(value));
  if (shortcut) {
    button.ariaKeyShortcuts = shortcut;
    button.prepend(createElement("kbd", { ariaHidden: "true" }, shortcut));
  }
  return button;
}

export function createLabelButtons(labelSet, onChoose) {
  return labelSet.classes.map((label, index) => {
    const shortcut = index < SHORTCUT_COUNT ? String(index + 1) : null;
    return setLabelColor(createChoiceButton(label, label, shortcut, onChoose), labelSet, label);
  });
}

export function markPressedButton(container, label) {
  for (const button of container.querySelectorAll("button")) button.ariaPressed = String(button.value === label);
}

// Returns a key's name whatever the keyboard's layout: "1" for that key on AZERTY, and "j" on a Russian keyboard.
function getKeyName(event) {
  const [, digit, letter] = event.code.match(/^(?:Digit(\d)|Key(\w))$/) ?? [];
  if (digit && event.key !== "/") return digit;
  if (letter && !/^[ -~]$/.test(event.key)) return letter.toLowerCase();
  return event.key.length === 1 ? event.key.toLowerCase() : event.key;
}

// Keys in `repeatable` also fire while held. A held label key would label posts that nobody has read.
export function bindShortcuts(handlers, repeatable = []) {
  document.addEventListener("keydown", (event) => {
    if (event.isComposing || event.altKey) return;
    const name = (event.ctrlKey || event.metaKey ? "Control+" : "") + getKeyName(event);
    if (event.target.matches("input, textarea, select") && name !== "Escape") return;
    if (name === "Enter" && event.target.matches("button, a, summary")) {
      if (event.repeat) event.preventDefault();
      return;
    }
    if (!Object.hasOwn(handlers, name)) return;
    event.preventDefault();
    if (!event.repeat || repeatable.includes(name)) handlers[name]();
  });
}

export function getLabelShortcuts(labelSet, onChoose) {
  const labels = labelSet.classes.slice(0, SHORTCUT_COUNT);
  return Object.fromEntries(labels.map((label, index) => [index + 1, () => onChoose(label)]));
}

export function showLabelShortcutRange(labelSet) {
  getElement("last-label-key").textContent = Math.min(labelSet.classes.length, SHORTCUT_COUNT);
}

// The value belongs to this tab, and survives a reload.
export const loadTabState = (name, fallback) => JSON.parse(sessionStorage.getItem(name)) ?? fallback;
export const saveTabState = (name, value) => sessionStorage.setItem(name, JSON.stringify(value));

// The changes of labels that this tab has made. `button` is disabled while there are none.
export class UndoStack {
  #name = `undo ${location.pathname}`;
  #changes = loadTabState(this.#name, []);
  #button;

  constructor(button) {
    this.#button = button;
    this.#save();
  }

  #save() {
    saveTabState(this.#name, this.#changes.slice(-MAX_UNDO_COUNT));
    this.#button.disabled = !this.#changes.length;
  }

  push({ index, key }, label, previousLabel) {
    this.#changes.push({ index, key, label, previousLabel });
    this.#save();
  }

  // If the server cannot be reached or cannot write, the change stays. If it refuses the request, it is dropped.
  async undo(revert) {
    const change = this.#changes.pop();
    if (!change) return;
    try {
      await revert(change);
    } catch (error) {
      if (error.status === 0 || error.status >= 500) this.#changes.push(change);
      throw error;
    } finally {
      this.#save();
    }
  }
}
