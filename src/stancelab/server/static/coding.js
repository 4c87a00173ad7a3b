// Coding: one post at a time, in the drawn order. The page moves on only once the server has saved the label.

import {
  UndoStack, bindShortcuts, createActionQueue, createContextQuote, createElement, createLabelButtons, createLabelName,
  formatCount, getElement, getLabelShortcuts, isolateText, markPressedButton, sendRequest, showAlert,
  showLabelShortcutRange,
} from "./common.js";

const notesInput = getElement("notes");
const enqueue = createActionQueue();
const undoStack = new UndoStack(getElement("undo"));
let task;
let progress;
// The post in view, or null on the final screen.
let post = null;

function showCodebook() {
  getElement("subject").textContent = task.workbook_file;
  getElement("codebook").replaceChildren(...task.classes.flatMap((label) => [
    createElement("dt", {}, createLabelName(task, label)),
    createElement("dd", { dir: "auto" }, task.definitions[label] ?? ""),
  ]));
  getElement("labels").replaceChildren(...createLabelButtons(task, chooseLabel));
  for (const link of document.querySelectorAll("a[download]")) link.download = `${task.coder}-labelled.xlsx`;
  showLabelShortcutRange(task);
}

function createQuestion() {
  if (!post.target) return ["Choose this post's label"];
  const question = ["Stance towards ", createElement("b", {}, isolateText(post.target))];
  return post.target_description ? [...question, ": ", isolateText(post.target_description)] : question;
}

function createShownCell([name, cell]) {
  const term = createElement("dt", { className: "note" }, isolateText(name));
  return createElement("div", {}, term, createElement("dd", { dir: "auto" }, cell));
}

function showPost(isNewPost) {
  getElement("question").replaceChildren(...createQuestion());
  getElement("shown-cells").replaceChildren(...Object.entries(post.shown_cells).map(createShownCell));
  getElement("shown-cells").hidden = !getElement("shown-cells").childElementCount;
  markPressedButton(getElement("labels"), post.label);
  if (isNewPost) {
    document.querySelector("blockquote").replaceWith(createContextQuote(post.context));
    getElement("text").textContent = post.text;
    getElement("text").scrollTop = 0;
    getElement("position").scrollIntoView({ block: "nearest" });
    notesInput.value = post.notes;
  }
}

function showState(state) {
  const isNewPost = state.post?.key !== post?.key;
  ({ post, progress } = state);
  const total = formatCount(progress.post_count);
  getElement("position").textContent = post ? `Post ${formatCount(post.index + 1)} of ${total}` : "Done";
  getElement("counts").textContent = `${formatCount(progress.labelled_count)} labelled`;
  Object.assign(getElement("progress"), { max: progress.post_count, value: progress.labelled_count });
  getElement("post").hidden = !post;
  getElement("finished").hidden = Boolean(post);
  getElement("previous").disabled = post?.index === 0;
  getElement("next").disabled = !post?.label;
  if (post) showPost(isNewPost);
}

async function openPost(index) {
  showState(await sendRequest("GET", `/coding/posts/${index}`));
  showAlert("");
}

// Another tab may have gone on, so the server says which post is next.
async function openFirstUnlabelledPost() {
  const previousWorkbook = task?.workbook_file;
  task = await sendRequest("GET", "/coding/description");
  if (task.workbook_file !== previousWorkbook && previousWorkbook) return location.reload();
  if (task.progress.next_index === null) showState({ post: null, progress: task.progress });
  else await openPost(task.progress.next_index);
}

async function openNextPost() {
  if (!post?.label) return;
  const index = post.index + 1;
  const isAtEnd = index === progress.post_count || index > (progress.next_index ?? Infinity);
  await (isAtEnd ? openFirstUnlabelledPost() : openPost(index));
}

async function saveLabel({ index, key }, label, previousLabel, notes = null) {
  try {
    const update = { key, label, previous_label: previousLabel, notes };
    const state = await sendRequest("PUT", `/coding/posts/${index}`, update);
    showAlert("");
    return state;
  } catch (error) {
    getElement("status").replaceChildren();
    if (error.status === 409 || error.status === 404) await openFirstUnlabelledPost();
    throw error;
  }
}

function showSaved({ index, label }) {
  const outcome = label ? createLabelName(task, label) : "no label";
  getElement("status").replaceChildren(`✓ Post ${formatCount(index + 1)} saved: `, outcome);
}

const getChangedNotes = () => (notesInput.value === post.notes ? null : notesInput.value);

// Queues an action on the post that is in view now. It is dropped if another post is in view when its turn comes.
function enqueueForPost(action) {
  const key = post?.key;
  enqueue(() => key && key === post?.key && action());
}

function chooseLabel(label) {
  enqueueForPost(async () => {
    const previousLabel = post.label;
    const state = await saveLabel(post, label, previousLabel, getChangedNotes());
    if (label !== previousLabel) undoStack.push(post, label, previousLabel);
    showState(state);
    try {
      await (previousLabel ? openNextPost() : openFirstUnlabelledPost());
    } finally {
      showSaved(state.post);
    }
  });
}

async function saveNotes() {
  if (!post || getChangedNotes() === null) return;
  showState(await saveLabel(post, post.label, post.label, getChangedNotes()));
  getElement("status").textContent = "✓ Note saved";
}

async function revertLabel(change) {
  showState(await saveLabel(change, change.previousLabel, change.label));
  showSaved(post);
}

// A note that could not be saved keeps its post in view.
const navigateWith = (action) => () => enqueue(async () => {
  await saveNotes();
  await action();
});

function setUpControls() {
  const back = navigateWith(() => post?.index !== 0 && openPost((post?.index ?? progress.post_count) - 1));
  const next = navigateWith(openNextPost);
  const undo = navigateWith(() => undoStack.undo(revertLabel));
  bindShortcuts({
    ...getLabelShortcuts(task, chooseLabel),
    ArrowLeft: back,
    ArrowRight: next,
    e: navigateWith(openFirstUnlabelledPost),
    u: undo,
    "Control+z": undo,
    n: () => notesInput.focus(),
    Escape: () => notesInput.blur(),
  }, ["ArrowLeft", "ArrowRight"]);
  getElement("previous").addEventListener("click", back);
  getElement("next").addEventListener("click", next);
  getElement("undo").addEventListener("click", undo);
  notesInput.addEventListener("change", () => enqueueForPost(saveNotes));
  notesInput.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.isComposing) notesInput.blur();
  });
}

enqueue(async () => {
  await openFirstUnlabelledPost();
  showCodebook();
  setUpControls();
});
