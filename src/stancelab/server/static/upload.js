// Uploads a file, follows its job, and offers the labelled file.

import {
  RequestError, createElement, formatCount, getElement, isolateText, loadTabState, pluralize, saveTabState, sendRequest,
} from "./common.js";
import { setUpTargetList } from "./targets.js";

const POLL_INTERVAL_MS = 300;
const JOB_STATE_NAME = "job";
const SHARES_NOTE = "Counting these labels gives biased shares. For shares with intervals, use stancelab estimate.";

const form = getElement("file-form");
// The chosen file, and the upload or job that is under way. A task that is no longer current shows nothing.
let file = null;
let currentTask = null;

function showJob({ name, message, fraction, notes = [], action }) {
  getElement("job").hidden = false;
  getElement("job-progress").hidden = action === "retry";
  getElement("job-progress").value = fraction ?? 0;
  getElement("job-message").replaceChildren(...(name ? [isolateText(name), ": "] : []), message);
  getElement("job-message").className = action === "retry" ? "error" : "";
  getElement("job-notes").replaceChildren(...notes.map((note) => createElement("p", {}, note)));
  getElement("download").hidden = action !== "download";
  getElement("retry").hidden = action !== "retry" || !file;
  getElement("cancel").hidden = action !== "cancel";
}

function showFailure(message) {
  showJob({ message, action: "retry" });
  getElement("read-options").open = true;
}

function showStatus(job) {
  const { name, notes, row_count: rowCount, labelled_count: labelledCount } = job;
  if (job.state === "failed") {
    showFailure(job.error);
  } else if (job.state === "done") {
    const withoutLabel = job.unlabelled_count ? `, ${formatCount(job.unlabelled_count)} without a label` : "";
    const message = `${pluralize(rowCount, "row")} done${withoutLabel}`;
    getElement("download").href = `/files/${job.id}/output`;
    showJob({ name, message, fraction: 1, notes: [...notes, SHARES_NOTE], action: "download" });
  } else if (job.state === "labelling") {
    const message = `${formatCount(labelledCount)} of ${pluralize(rowCount, "row")}`;
    showJob({ name, message, fraction: labelledCount / (rowCount || 1), notes, action: "cancel" });
  } else {
    const message = job.state === "waiting" ? "waiting for another file" : "checking the rows";
    showJob({ name, message, action: "cancel" });
  }
}

async function followJob(task) {
  while (task === currentTask) {
    const job = await sendRequest("GET", `/files/${task.jobId}`);
    if (task !== currentTask) return;
    showStatus(job);
    if (job.state === "done" || job.state === "failed") return;
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
  }
}

// Unlike fetch, XMLHttpRequest reports the progress of an upload.
function uploadFile(task) {
  const query = new URLSearchParams(new FormData(form));
  query.set("name", file.name);
  return new Promise((resolve, reject) => {
    const request = task.upload = new XMLHttpRequest();
    request.upload.onprogress = ({ loaded, total }) =>
      showJob({ name: file.name, message: "uploading", fraction: loaded / (total || 1), action: "cancel" });
    request.onloadend = () => request.status === 202
      ? resolve(JSON.parse(request.responseText))
      : reject(new RequestError(request.status, request.responseText));
    request.open("POST", `/files?${query}`);
    request.send(file);
  });
}

function cancelTask() {
  const task = currentTask;
  currentTask = null;
  task?.upload?.abort();
  // The job is gone either way, if the server has stopped.
  if (task?.jobId) sendRequest("DELETE", `/files/${task.jobId}`).catch(() => {});
  saveTabState(JOB_STATE_NAME, null);
  getElement("job").hidden = true;
}

async function labelFile(chosenFile) {
  if (!chosenFile) return;
  cancelTask();
  file = chosenFile;
  const task = currentTask = {};
  try {
    task.jobId = (await uploadFile(task)).id;
    saveTabState(JOB_STATE_NAME, task.jobId);
    await followJob(task);
  } catch (error) {
    if (task === currentTask) showFailure(error.message);
  }
}

function acceptDrops() {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  document.addEventListener("dragover", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    document.body.classList.add("dragging");
  });
  document.addEventListener("dragleave", () => document.body.classList.remove("dragging"));
  document.addEventListener("drop", (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    document.body.classList.remove("dragging");
    labelFile(event.dataTransfer.files[0]);
  });
}

export function setUpFileForm(model) {
  setUpTargetList(form, model, model.default_targets, "From the file");
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    labelFile(file);
  });
  // The format and the explanations are chosen before the job runs, so a change runs it again.
  for (const name of ["format", "explain"]) {
    form.elements[name].addEventListener("change", () => currentTask && labelFile(file));
  }
  const fileInput = getElement("file");
  fileInput.addEventListener("change", () => {
    labelFile(fileInput.files[0]);
    fileInput.value = "";
  });
  labelFile(fileInput.files[0]);
  getElement("cancel").addEventListener("click", cancelTask);
  acceptDrops();
  const jobId = loadTabState(JOB_STATE_NAME, null);
  if (jobId && !currentTask) followJob(currentTask = { jobId }).catch(cancelTask);
}
