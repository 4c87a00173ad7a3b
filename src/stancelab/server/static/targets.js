// A form's list of targets, which the user can extend and shorten.

import { createElement } from "./common.js";

function createTargetInput(model, label, placeholder, value) {
  const input = createElement(model.accepts_any_target ? "input" : "select", { name: "target", ariaLabel: label });
  if (model.accepts_any_target) {
    Object.assign(input, { dir: "auto", autocomplete: "off", placeholder: placeholder ?? "Such as Rent control" });
    input.setAttribute("list", "targets");
  } else {
    if (placeholder) input.append(new Option(placeholder, ""));
    input.append(...[...new Set([...model.targets, value])].filter(Boolean).map((name) => new Option(name, name)));
  }
  return Object.assign(input, { value, required: !placeholder });
}

// With a `placeholder`, the target may be left empty.
export function setUpTargetList(form, model, initialTargets, placeholder) {
  const fieldset = form.querySelector(".targets");
  const label = fieldset.querySelector("legend").textContent;

  function addRow(value) {
    const input = createTargetInput(model, label, placeholder, value);
    const row = createElement("div", {}, input);
    if (fieldset.querySelector("div")) {
      row.append(createElement("button", { type: "button", ariaLabel: "Remove this target", onclick: () => row.remove() }, "−"));
    } else if (model.accepts_any_target || model.targets.length > 1) {
      const addTarget = () => addRow(model.targets.find((name) => !getTargets(form).includes(name)) ?? "").focus();
      row.append(createElement("button", { type: "button", title: "Add a target", ariaLabel: "Add a target", onclick: addTarget }, "+"));
    }
    fieldset.append(row);
    return input;
  }

  for (const target of initialTargets.length ? initialTargets : [""]) addRow(target);
}

export const getTargets = (form) => [...new Set(new FormData(form).getAll("target"))];
