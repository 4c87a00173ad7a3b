// The review: predictions from the least certain on. A card shows a correction only once the server has saved it.

import {
  UndoStack, bindShortcuts, createActionQueue, createChoiceButton, createContextQuote, createElement, createLabelButtons,
  createLabelName, formatCount, formatPercent, getElement, getLabelShortcuts, isolateText, loadTabState,
  markPressedButton, pluralize, saveTabState, sendRequest, setLabelColor, showAlert, showLabelShortcutRange,
} from "./common.js";

const WITHDRAWN_LABEL = "UNKNOWN";
const SEARCH_DELAY_MS = 200;
// The next page is loaded when the selection is this close to the end of the list.
const PREFETCH_DISTANCE = 3;

const filterForm = getElement("filters");
const list = getElement("posts");
const enqueue = createActionQueue();
const postByCard = new WeakMap();
const undoStack = new UndoStack(getElement("undo"));
let model;
let description;
let selectedCard = null;
let nextStart = null;
// The filters of the posts in the list.
let filterQuery = null;

function showCounts(counts) {
  const total = formatCount(counts.post_count);
  getElement("counts").textContent = `${formatCount(counts.reviewed_count)} of ${total} reviewed`;
  Object.assign(getElement("progress"), { max: counts.post_count, value: counts.reviewed_count });
  getElement("status").replaceChildren(
    `${formatCount(counts.changed_count)} changed. Saved in `, isolateText(description.corrections_file),
  );
}

function createPredictionSummary(post) {
  if (post.prediction === null) return "No prediction";
  const segments = model.classes.map((label, index) => {
    const segment = setLabelColor(createElement("span"), model, label);
    segment.style.flexGrow = post.probabilities[index];
    return segment;
  });
  const title = model.classes.map((label, index) => `${label} ${formatPercent(post.probabilities[index])}`).join(", ");
  const confidence = formatPercent(Math.max(...post.probabilities));
  return createElement(
    "span", { className: "row" },
    createElement("span", {}, createLabelName(model, post.prediction), ` ${confidence}`),
    createElement("span", { className: "distribution", role: "img", title }, ...segments),
  );
}

function createDetails(post) {
  const details = [
    post.target,
    post.id && `ID ${post.id}`,
    post.row_count > 1 && pluralize(post.row_count, "row"),
    post.is_in_training && "in training",
  ];
  const nodes = details.filter(Boolean).flatMap((detail) => [" · ", isolateText(detail)]);
  return createElement("span", { className: "details" }, ...nodes.slice(1));
}

function describeCorrection({ correction, prediction }) {
  if (correction === null) return "";
  if (correction === WITHDRAWN_LABEL) return "✓ Excluded";
  return correction === prediction ? "✓ Confirmed" : "✓ Changed";
}

function showPost(card, post) {
  postByCard.set(card, post);
  markPressedButton(card, post.correction);
  card.querySelector(".success").textContent = describeCorrection(post);
}

function createCard(post) {
  const card = createElement("article", { className: "card stack", tabIndex: -1 });
  const toggleLabel = (label) =>
    enqueue(() => correctPost(card, postByCard.get(card).correction === label ? null : label));
  const buttons = createLabelButtons(model, toggleLabel);
  buttons.push(createChoiceButton(WITHDRAWN_LABEL, "Exclude", "x", toggleLabel));
  card.append(
    createElement("div", { className: "row note" }, createDetails(post), createPredictionSummary(post)),
    createContextQuote(post.context),
    createElement("p", { className: "post-text", dir: "auto" }, post.text),
    createElement(
      "div", { className: "row spread" },
      createElement("div", { className: "label-buttons" }, ...buttons), createElement("span", { className: "success" }),
    ),
  );
  card.addEventListener("focusin", () => markSelected(card));
  showPost(card, post);
  return card;
}

function markSelected(card) {
  if (selectedCard) selectedCard.ariaCurrent = null;
  selectedCard = card;
  if (card) card.ariaCurrent = "true";
}

function focusCard(card) {
  markSelected(card);
  card?.focus({ preventScroll: true });
  card?.scrollIntoView({ block: "nearest" });
}

async function fetchPosts(query, start) {
  const page = await sendRequest("GET", `/review/posts?${query}&start=${start}`);
  nextStart = page.next_start;
  getElement("more").hidden = nextStart === null;
  showCounts(page.counts);
  return page;
}

async function loadMorePosts() {
  if (nextStart !== null) list.append(...(await fetchPosts(filterQuery, nextStart)).posts.map(createCard));
}

async function applyFilters() {
  const values = [...new FormData(filterForm)];
  const query = String(new URLSearchParams(values.filter(([, value]) => value)));
  if (query === filterQuery) return;
  const page = await fetchPosts(query, 0);
  filterQuery = query;
  saveTabState("filters", values);
  showAlert("");
  list.replaceChildren(...page.posts.map(createCard));
  const matches = `${pluralize(page.match_count, "post")}, least certain first`;
  getElement("match-count").textContent = page.match_count ? matches : "No post matches.";
  markSelected(list.firstElementChild);
}

async function selectNextCard() {
  if (!selectedCard) return;
  const isNearEnd = [...list.children].slice(-PREFETCH_DISTANCE).includes(selectedCard);
  if (isNearEnd) await loadMorePosts();
  focusCard(selectedCard.nextElementSibling ?? selectedCard);
}

const findCard = (key) => [...list.children].find((card) => postByCard.get(card).key === key);

async function saveCorrection({ index, key }, label, previousLabel) {
  try {
    const saved = await sendRequest("PUT", `/review/posts/${index}`, { key, label, previous_label: previousLabel });
    showAlert("");
    return saved;
  } catch (error) {
    if (error.status === 409) await refreshPost(index, key);
    throw error;
  }
}

// Shows what another tab has saved, or starts again if the server now has other posts.
async function refreshPost(index, key) {
  const { posts: [post], counts } = await sendRequest("GET", `/review/posts?start=${index}&limit=1`);
  if (post?.key === key) {
    if (findCard(key)) showPost(findCard(key), post);
    showCounts(counts);
  } else {
    filterQuery = null;
    await applyFilters();
  }
}

async function correctPost(card, label) {
  if (!card?.isConnected) return;
  const previous = postByCard.get(card);
  markSelected(card);
  if (label !== previous.correction) {
    const { post, counts } = await saveCorrection(previous, label, previous.correction);
    undoStack.push(post, label, previous.correction);
    showPost(card, post);
    showCounts(counts);
  }
  if (label !== null) await selectNextCard();
}

async function revertCorrection(change) {
  const { post, counts } = await saveCorrection(change, change.previousLabel, change.label);
  // After a reload or another filter, the post is no longer in the list.
  const card = findCard(post.key) ?? list.insertBefore(createCard(post), list.firstElementChild);
  showPost(card, post);
  showCounts(counts);
  focusCard(card);
}

function setUpFilters() {
  const { target, prediction, search } = filterForm.elements;
  target.append(...description.targets.map((name) => new Option(name, name)));
  prediction.append(...model.classes.map((name) => new Option(name, name)));
  getElement("target-filter").hidden = description.targets.length < 2;
  for (const [name, value] of loadTabState("filters", [])) filterForm.elements[name].value = value;
  for (const select of [target, prediction]) select.selectedIndex = Math.max(select.selectedIndex, 0);
  let timer;
  filterForm.addEventListener("input", (event) => {
    clearTimeout(timer);
    timer = setTimeout(() => enqueue(applyFilters), event.target === search ? SEARCH_DELAY_MS : 0);
  });
  filterForm.addEventListener("submit", (event) => {
    event.preventDefault();
    enqueue(applyFilters);
    enqueue(() => focusCard(selectedCard));
  });
}

function setUpShortcuts() {
  const correctSelected = (label) => enqueue(() => correctPost(selectedCard, label));
  const confirmPrediction = () => {
    const prediction = postByCard.get(selectedCard)?.prediction;
    return prediction && correctPost(selectedCard, prediction);
  };
  const next = () => enqueue(selectNextCard);
  const previous = () => enqueue(() => focusCard(selectedCard?.previousElementSibling ?? selectedCard));
  const undo = () => enqueue(() => undoStack.undo(revertCorrection));
  bindShortcuts({
    ...getLabelShortcuts(model, correctSelected),
    Enter: () => enqueue(confirmPrediction),
    x: () => correctSelected(WITHDRAWN_LABEL),
    Delete: () => correctSelected(null),
    Backspace: () => correctSelected(null),
    u: undo,
    "Control+z": undo,
    j: next,
    ArrowDown: next,
    k: previous,
    ArrowUp: previous,
    "/": () => filterForm.elements.search.focus(),
    Escape: () => focusCard(selectedCard),
  }, ["j", "k", "ArrowDown", "ArrowUp"]);
  showLabelShortcutRange(model);
  getElement("undo").addEventListener("click", undo);
}

function setUpRetraining() {
  // Lines break between arguments, and not at their hyphens.
  const commandParts = description.retrain_command.split(" ").flatMap((part) => [" ", createElement("span", {}, part)]);
  getElement("command").replaceChildren(...commandParts.slice(1));
  getElement("retraining").open = matchMedia("(width >= 52rem)").matches;
  getElement("copy").addEventListener("click", () => {
    getSelection().selectAllChildren(getElement("command"));
    // There is no clipboard over plain HTTP from another machine. The command is then only selected.
    navigator.clipboard?.writeText(description.retrain_command);
  });
}

enqueue(async () => {
  [model, description] = await Promise.all([sendRequest("GET", "/model"), sendRequest("GET", "/review/description")]);
  getElement("subject").textContent = `${model.name} · ${description.posts_file}`;
  setUpFilters();
  setUpShortcuts();
  setUpRetraining();
  getElement("more").addEventListener("click", () => enqueue(loadMorePosts));
  await applyFilters();
});
