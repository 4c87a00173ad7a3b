// The filterable list of mistakes. Posts are inserted only through textContent, so they are never parsed as HTML.
const INITIAL_CARD_COUNT = 10;
const CARD_COUNT_INCREMENT = 50;

function createElement(tag, text, className) {
  return Object.assign(document.createElement(tag), { textContent: text ?? "", className: className ?? "" });
}

function createCard({ target, text, context, gold, predicted, confidence, tokens }, labels) {
  const card = createElement("article");
  const caption = createElement("p", "", "note");
  caption.append(`${target} · gold `, createElement("b", labels[gold]));
  caption.append(", predicted ", createElement("b", labels[predicted]), ` (${confidence}%)`);
  card.append(caption);
  if (context) card.append(createElement("p", `In reply to: ${context}`, "note context"));
  card.append(createElement("p", text));
  if (tokens) {
    const heatMap = card.appendChild(createElement("p", "", "tokens"));
    for (const [token, percent, opacity] of tokens) {
      const tokenElement = heatMap.appendChild(createElement("span", token));
      tokenElement.append(createElement("small", percent));
      tokenElement.style.setProperty("--weight", opacity);
    }
  }
  return card;
}

function createMatrixRows(labels, matrix) {
  const headerRow = createElement("tr");
  headerRow.append(...["Gold \\ predicted", ...labels].map((name) => createElement("th", name)));
  const bodyRows = matrix.map((counts, goldIndex) => {
    const row = createElement("tr");
    row.append(createElement("td", labels[goldIndex]));
    counts.forEach((count, predictedIndex) => {
      row.append(createElement("td", count, goldIndex === predictedIndex ? "correct" : ""));
    });
    return row;
  });
  return [headerRow, ...bodyRows];
}

const normalizeText = (text) => text.normalize("NFKC").toLowerCase();

for (const browser of document.querySelectorAll(".browser")) {
  const { models, posts, labels, targets } = JSON.parse(browser.querySelector("script").textContent);
  const form = browser.querySelector("form");
  const { model: modelSelect, target: targetSelect, gold: goldSelect, predicted: predictedSelect, query: queryInput } = form.elements;
  const showMoreButton = browser.querySelector("button");
  let cardCount = INITIAL_CARD_COUNT;

  models.forEach((model, index) => modelSelect.add(new Option(model.name, index)));
  for (const name of ["", ...targets]) targetSelect.add(new Option(name || "all", name));
  if (targets.length < 2) targetSelect.parentElement.style.display = "none";
  for (const select of [goldSelect, predictedSelect]) {
    select.add(new Option("any", ""));
    labels.forEach((name, index) => select.add(new Option(name, index)));
  }

  // The filters are stored in the URL's query, so that they survive a reload and can be shared.
  const getParameterName = (control) => `${browser.closest("section").id}-${control.name}`;
  const getValue = (control) => (control.options ? control.selectedOptions[0].text : control.value);
  const restoreFilters = () => {
    const parameters = new URLSearchParams(location.search);
    for (const control of form.elements) {
      const value = parameters.get(getParameterName(control));
      if (value === null) continue;
      if (control.options) control.selectedIndex = Math.max([...control.options].findLastIndex(({ text }) => text === value), 0);
      else control.value = value;
    }
  };
  const saveFilters = () => {
    const url = new URL(location.href);
    for (const control of form.elements) {
      const isDefault = control.options ? control.selectedIndex === 0 : !control.value;
      if (isDefault) url.searchParams.delete(getParameterName(control));
      else url.searchParams.set(getParameterName(control), getValue(control));
    }
    history.replaceState(null, "", url);
  };

  const matchesFilters = (mistake) => {
    const filters = [[targetSelect, mistake.target], [goldSelect, mistake.gold], [predictedSelect, mistake.predicted]];
    const normalizedText = normalizeText(mistake.text);
    return filters.every(([select, value]) => ["", String(value)].includes(select.value))
      && normalizeText(queryInput.value).split(/\s+/).every((word) => normalizedText.includes(word));
  };
  const renderMistakes = () => {
    const { name, mistakes, matrices, seed, mistakeCount } = models[modelSelect.value];
    const matches = mistakes.map((mistake) => ({ ...mistake, ...posts[mistake.postIndex] })).filter(matchesFilters);
    let summary = `${matches.length} mistake${matches.length === 1 ? "" : "s"} of ${name} with seed ${seed}, the most confident first.`;
    if (mistakeCount > mistakes.length) summary += ` Only the ${mistakes.length} most confident of ${mistakeCount} are in this page.`;
    const cards = matches.slice(0, cardCount).map((mistake) => createCard(mistake, labels));
    browser.querySelector(".matrix").replaceChildren(...createMatrixRows(labels, matrices[targetSelect.selectedIndex]));
    browser.querySelector(".count").textContent = summary;
    browser.querySelector(".mistakes").replaceChildren(...cards);
    showMoreButton.hidden = matches.length <= cardCount;
  };
  const handleFilterChange = () => {
    cardCount = INITIAL_CARD_COUNT;
    renderMistakes();
    saveFilters();
  };

  form.addEventListener("input", handleFilterChange);
  form.addEventListener("change", handleFilterChange);
  form.addEventListener("submit", (event) => event.preventDefault());
  showMoreButton.addEventListener("click", () => {
    cardCount += CARD_COUNT_INCREMENT;
    renderMistakes();
  });
  // After a back navigation, a browser may restore the form's values without firing an input event.
  addEventListener("pageshow", () => setTimeout(renderMistakes));
  restoreFilters();
  renderMistakes();
}
