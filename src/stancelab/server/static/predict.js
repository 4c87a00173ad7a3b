// The page "Try it": one post, with its probabilities and the words that decided.

import {
  createElement, createLabelName, formatPercent, getElement, isolateText, sendRequest, setLabelColor, showAlert,
} from "./common.js";
import { getTargets, setUpTargetList } from "./targets.js";
import { setUpFileForm } from "./upload.js";

// In log-odds. A smaller effect is noise.
const MIN_EFFECT = 0.05;
const LONG_POST_CHARACTERS = 2000;
const UNSPACED_BOUNDARY = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\u3000-\u303f\uff00-\uffef]/u;

const form = getElement("post-form");
let model;
let requestCount = 0;

function showMessage(message, className) {
  Object.assign(getElement("result-message"), { textContent: message, className, hidden: !message });
  getElement("predictions").replaceChildren();
}

function createPrediction(label, probabilities, target) {
  const bars = model.classes.flatMap((name, index) => [
    createElement("bdi", { title: model.definitions[name] ?? "" }, name),
    setLabelColor(createElement("progress", { value: probabilities[index], ariaLabel: name }), model, name),
    createElement("data", { value: probabilities[index] }, formatPercent(probabilities[index], 1)),
  ]);
  const heading = [createLabelName(model, label), ...(target ? [" ", isolateText(target)] : [])];
  return createElement(
    "div", { className: "prediction stack" },
    createElement("p", { className: "predicted-label" }, ...heading),
    createElement("div", { className: "probabilities" }, ...bars),
    setLabelColor(createElement("p", { className: "explanation post-text", dir: "auto" }), model, label),
    createElement("p", { className: "note" }, "Finding the words that decided…"),
  );
}

function createWord({ text, effect }, maxEffect) {
  if (Math.abs(effect) < Math.max(MIN_EFFECT, maxEffect / 10)) return text;
  const title = `${effect > 0 ? "+" : ""}${effect.toFixed(2)} in log-odds`;
  const mark = createElement("mark", { title, className: effect < 0 ? "opposing" : "" }, text);
  mark.style.setProperty("--strength", Math.abs(effect) / maxEffect);
  return mark;
}

function showExplanation(prediction, label, { words }) {
  const maxEffect = Math.max(...words.map(({ effect }) => Math.abs(effect)));
  const nodes = words.flatMap((word, index) => {
    const boundary = index ? words[index - 1].text.at(-1) + word.text[0] : "";
    const separator = boundary && !UNSPACED_BOUNDARY.test(boundary) ? " " : "";
    return [separator, createWord(word, maxEffect)];
  });
  prediction.querySelector(".explanation").replaceChildren(...nodes);
  const legend = ["Shaded words speak for ", createLabelName(model, label), ", and underlined ones against it."];
  prediction.querySelector(".note").replaceChildren(...(maxEffect < MIN_EFFECT ? ["No single word decided."] : legend));
}

function showEvidence(prediction, passage) {
  prediction.querySelector(".explanation").replaceChildren(...(passage ? [createElement("mark", {}, passage)] : []));
  prediction.querySelector(".note").textContent = passage ? "This passage decided." : "No passage takes a stance.";
}

async function predictPost() {
  const requestNumber = ++requestCount;
  const { text, context } = form.elements;
  const body = { texts: text.value, targets: getTargets(form), context: context.value };
  showMessage("Predicting…", "note");
  try {
    // The explanation takes longer than the prediction, so the probabilities are shown first.
    const result = await sendRequest("POST", "/predict", { ...body, evidence: true });
    const { labels, probabilities, errors, targets, evidence } = result;
    if (requestNumber !== requestCount) return;
    if (labels.includes(null)) throw new Error(errors.find(Boolean));
    const predictions = labels.map((label, index) => createPrediction(label, probabilities[index], targets?.[index]));
    showMessage("", "note");
    getElement("predictions").append(...predictions);
    getElement("result").scrollIntoView({ block: "nearest" });
    // In a long post, a passage says more than the words, which would take minutes.
    if (evidence.some(Boolean) || (model.uses_windows && body.texts.length > LONG_POST_CHARACTERS)) {
      predictions.forEach((prediction, index) => showEvidence(prediction, evidence[index]));
      return;
    }
    const { explanations } = await sendRequest("POST", "/predict", { ...body, explain: true });
    predictions.forEach((prediction, index) => showExplanation(prediction, labels[index], explanations[index]));
  } catch (error) {
    if (requestNumber === requestCount) showMessage(error.message, "error");
  }
}

async function setUpPage() {
  model = await sendRequest("GET", "/model");
  getElement("subject").textContent = model.name;
  getElement("review-link").hidden = !model.has_review;
  getElement("context-field").hidden = !model.uses_context;
  getElement("targets").append(...model.targets.map((target) => new Option(target, target)));
  setUpTargetList(form, model, model.default_targets.length ? model.default_targets : model.targets.slice(0, 1));
  setUpFileForm(model);
}

const pageReady = setUpPage().catch((error) => showAlert(error.message));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  pageReady.then(predictPost);
});
form.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) pageReady.then(() => form.requestSubmit());
});
