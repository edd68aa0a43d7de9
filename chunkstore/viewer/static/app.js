// Shows what the address names, and wires the controls to the address.

import { address, FIRST_PAGE, go, link, NO_SAMPLE } from "./address.js";
import { card, counted, element, failure, fieldItem, highlighted, number, sampleColumns, versionItem } from "./render.js";
import { api, query } from "./server.js";

const PAGE = 60;
const PATIENCE_MS = 2000;
const $ = (id) => document.getElementById(id);

// Each step is kept with the key of what it was asked for, and is asked for again only when that changes.
// `listed` is what the grid pages through: the dataset, or the filter's matches.
const shown = { choice: null, dataset: null, filter: null, listed: null, page: null, position: null };
let matches = { positions: [], count: 0 };
let turn = new AbortController();

const pageOf = (position) => position - (position % PAGE);
const toPosition = (position) => ({ ...FIRST_PAGE, sample: position });
const anchor = (text, href) => element("a", { href }, text);

function say(id, message, ...links) {
  $(id).replaceChildren(message ?? "", ...links);
  $(id).hidden = !message;
}

function notify(message, ...links) {
  say("notice", message, ...links);
  if (message) scrollTo(0, 0);
}

async function show() {
  // Hanging up also stops a filter that the server is running.
  turn.abort();
  turn = new AbortController();
  const { signal } = turn;
  const asked = address();
  const ask = async (name, parameters) => {
    try {
      return await api(name, parameters, signal);
    } finally {
      signal.throwIfAborted();
    }
  };
  document.body.classList.add("busy");
  notify(null);
  $("versions").close();
  const timer = setTimeout(() => signal.aborted || showWaiting(asked), PATIENCE_MS);
  try {
    await loadDataset(asked, ask);
    await loadFilter(asked, ask);
    const position = await loadSample(asked, ask);
    await loadPage(asked, position, ask);
    showMatches();
  } catch (error) {
    if (!signal.aborted) showFailure(asked, error);
  } finally {
    clearTimeout(timer);
    if (!signal.aborted) document.body.classList.remove("busy");
  }
}

async function loadDataset({ split, version, view }, ask) {
  const choice = query({ split, version, view });
  if (choice === shown.choice) return;
  Object.assign(shown, { choice: null, listed: null });
  const dataset = await ask("dataset", { split, version, view });
  Object.assign(shown, { choice, dataset });
  showDataset(dataset);
}

async function loadFilter({ filter }, ask) {
  if (shown.listed && filter === shown.filter) return;
  $("filter-text").value = filter ?? "";
  shown.listed = null;
  const listed = filter ? await ask("filter", { dataset: shown.dataset.token, text: filter }) : shown.dataset;
  Object.assign(shown, { filter, listed });
  matches = { positions: [], count: 0 };
}

/** The position of the sample that is now open, if one is. A sample that is gone leaves the grid in view. */
async function loadSample({ id, row, sample: position }, ask) {
  if (id !== null || position !== null) {
    try {
      const sample = await ask("sample", { dataset: shown.listed.token, id, row, position });
      history.replaceState(null, "", link({ ...FIRST_PAGE, ...sample.link }));
      showSample(sample);
      return sample.position;
    } catch (error) {
      if (error.name === "AbortError") throw error;
      notify(error.message);
    }
  }
  shown.position = null;
  $("sample").close();
  return null;
}

async function loadPage(asked, position, ask) {
  const { token, samples } = shown.listed;
  const start = pageOf(Math.max(0, Math.min(position ?? asked.start ?? 0, samples - 1)));
  const parameters = { dataset: token, start, count: PAGE };
  for (const role of ["picture", "caption"]) {
    const field = shown.dataset.fields.findIndex((each) => each.field === asked[role]);
    $(role).selectedIndex = field + 1;
    if (field >= 0) parameters[role] = field;
  }
  showPager(start);
  const page = query({ ...parameters, choice: shown.choice, filter: shown.filter });
  if (page === shown.page) return;
  showGrid(await ask("page", parameters));
  shown.page = page;
}

const clearFilter = (text) => anchor(text, link({ ...FIRST_PAGE, filter: null }));

function showWaiting({ filter }) {
  if (filter && shown.choice !== null && !shown.listed) say("status", "Still filtering…", clearFilter("Cancel"));
  else say("status", "Still waiting for the store. If it does not answer, the error can take a minute to come.");
}

function showMatches() {
  if (!shown.filter) return say("status", null);
  const { samples, is_condition } = shown.listed;
  const how = is_condition ? "the condition" : "all these words";
  const verb = samples === 1 ? "matches" : "match";
  say("status", `${number(samples)} of ${counted(shown.dataset.samples, "sample")} ${verb} ${how}.`, clearFilter("Clear"));
}

function showFailure({ split, version, view, filter }, error) {
  // What was shown before must not pass for what the address names.
  Object.assign(shown, { page: null, position: null });
  $("grid").replaceChildren();
  $("sample").close();
  say("status", null);
  if (!shown.listed) showPager(0);
  if (shown.choice !== null && filter && !shown.listed) {
    const links = [clearFilter("Clear the filter")];
    // Words such as "image in a frame" look like a condition.
    if (!filter.includes('"')) links.push(anchor("Search for these words", link({ ...FIRST_PAGE, filter: `"${filter}"` })));
    return notify(error.message, ...links);
  }
  shown.choice = null;
  const wayBack = version === null && view === null ? "#" : `#${query({ split })}`;
  if (location.hash.length > 1) notify(error.message, anchor("Show the whole dataset", wayBack));
  else notify(error.message);
}

function fillChoice(name, options, selected) {
  $(name).replaceChildren(...options.map(([text, value]) => new Option(text, value, false, value === selected)));
}

function showDataset({ url, samples, size, version, version_samples, split, splits, view, views, fields, attrs }) {
  const name = [url.replace(/[\\/]+$/, "").split(/[\\/]/).pop(), split].filter(Boolean).join(" · ");
  document.title = `${name} · chunkstore`;
  $("name").textContent = name;
  $("url").textContent = url;
  $("totals").textContent = `${counted(samples, "sample")} · ${view ? "about " : ""}${size}`;
  $("version").textContent = version;
  const named = (each) => [each, each];
  fillChoice("split", splits.map(named), split);
  fillChoice("view", [["All samples", ""], ...views.map(named)], view ?? "");
  for (const role of ["picture", "caption"]) {
    fillChoice(role, [["Best guess", ""], ...fields.map((each) => named(each.field))], "");
  }
  $("split-choice").hidden = !splits.length;
  $("view-choice").hidden = !views.length && !view;
  $("fields-title").textContent = view ? `Fields of the whole dataset (${counted(version_samples, "sample")})` : "Fields";
  const largest = Math.max(...fields.map((field) => field.bytes));
  $("fields").replaceChildren(...fields.map((field) => fieldItem(field, largest)));
  $("attrs").hidden = !attrs;
  $("attrs").querySelector("pre").replaceChildren(highlighted(attrs));
}

function showPager(start) {
  const samples = shown.listed?.samples ?? 0;
  const last = Math.min(start + PAGE, samples) - 1;
  $("range").textContent = samples ? `${number(start)}–${number(last)} of ${number(samples)}` : "";
  $("previous").disabled = start === 0;
  $("next").disabled = start + PAGE >= samples;
  $("random").disabled = samples <= PAGE;
  $("random").onclick = () => {
    const pages = Math.ceil(samples / PAGE);
    const step = 1 + Math.floor(Math.random() * (pages - 1));
    go({ ...NO_SAMPLE, start: ((start / PAGE + step) % pages) * PAGE });
  };
}

function turnPage(step) {
  if (!shown.listed?.samples) return;
  const last = pageOf(shown.listed.samples - 1);
  // The address is ahead of the grid while keys are pressed faster than pages come.
  const start = Math.min(pageOf(address().start ?? 0), last) + step * PAGE;
  if (start >= 0 && start <= last) go({ ...NO_SAMPLE, start });
}

function showGrid(cards) {
  const made = cards.map((each) => {
    const byLabel = each.label_filter && link({ ...FIRST_PAGE, filter: each.label_filter });
    return card(shown.listed.token, each, link({ ...FIRST_PAGE, ...each.link }), byLabel);
  });
  $("grid").replaceChildren(...made);
  $("grid").classList.toggle("wide", !cards.some((each) => each.visual?.kind === "image"));
  if (!cards.length) $("grid").append(element("p", { className: "muted" }, "There are no samples here."));
  scrollTo(0, 0);
}

function showSample(sample) {
  const { position } = sample;
  shown.position = position;
  $("sample-id").textContent = sample.id;
  $("sample-position").textContent = `#${position}`;
  $("sample-previous").disabled = position === 0;
  $("sample-next").disabled = position === shown.listed.samples - 1;
  $("matches").hidden = matches.count < 2 || !matches.positions.includes(position);
  $("matches").replaceChildren(
    `${number(matches.count)} samples have this id:`,
    ...matches.positions.map((each) => anchor(`#${each}`, link(toPosition(each)))),
  );
  $("sample-fields").replaceChildren(...sampleColumns(shown.listed.token, sample));
  if (!$("sample").open) $("sample").showModal();
}

function stepSample(step) {
  if (!shown.listed) return;
  // A position in the address is one that is still on its way.
  const position = (address().sample ?? shown.position) + step;
  // Replacing the address lets the back button leave the sample, however far one has stepped.
  if (position >= 0 && position < shown.listed.samples) location.replace(link(toPosition(position)));
}

async function showVersions() {
  $("version-list").replaceChildren(element("p", { className: "muted" }, "Loading…"));
  $("versions").showModal();
  try {
    const versions = await api("versions", { split: shown.dataset?.split ?? address().split });
    const item = (info) =>
      versionItem(info, link({ version: info.version, view: null }), info.version === shown.dataset?.version);
    $("version-list").replaceChildren(...versions.map(item));
  } catch (error) {
    $("version-list").replaceChildren(failure(error.message));
  }
}

$("find").onsubmit = async (event) => {
  event.preventDefault();
  if (!$("find-text").value || !shown.listed) return;
  try {
    matches = await api("find", { dataset: shown.listed.token, text: $("find-text").value });
    $("find-text").blur();
    go(toPosition(matches.positions[0]));
  } catch (error) {
    notify(error.message);
  }
};

$("filter").onsubmit = (event) => {
  event.preventDefault();
  $("filter-text").blur();
  const filter = $("filter-text").value.trim() || null;
  // The same address fires no event, and a filter that failed may work now.
  if (!shown.listed && filter === address().filter) show();
  else go({ ...FIRST_PAGE, filter });
};
// The browser's own button for clearing the box submits nothing.
$("filter-text").oninput = (event) => !event.inputType && !event.target.value && go({ ...FIRST_PAGE, filter: null });

$("split").onchange = () => go({ ...FIRST_PAGE, version: null, view: null, split: $("split").value });
$("view").onchange = () => go({ ...FIRST_PAGE, version: null, view: $("view").value || null });
$("picture").onchange = () => go({ picture: $("picture").value || null });
$("caption").onchange = () => go({ caption: $("caption").value || null });
$("version").onclick = showVersions;
$("version-list").onclick = (event) => event.target.closest("a") && $("versions").close();
$("previous").onclick = () => turnPage(-1);
$("next").onclick = () => turnPage(1);
$("sample-previous").onclick = () => stepSample(-1);
$("sample-next").onclick = () => stepSample(1);
$("sample").onclose = () => {
  if ($("sample").open) return;
  $("sample-fields").replaceChildren(); // Stops whatever is playing.
  const { position } = shown;
  if (position === null) return;
  go({ ...NO_SAMPLE, start: pageOf(position) });
  document.querySelector(`.card[data-position="${position}"] a`)?.focus();
};

for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector(".close").onclick = () => dialog.close();
  dialog.onmousedown = (event) => event.target === dialog && dialog.close();
}

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || $("versions").open) return;
  if (event.target.matches("input, audio, video")) return;
  // A list keeps its letters, and the arrows up and down.
  if (event.target.matches("select") && !event.key.startsWith("Arrow")) return;
  const actions = $("sample").open
    ? { ArrowLeft: () => stepSample(-1), ArrowRight: () => stepSample(1) }
    : {
        ArrowLeft: () => turnPage(-1),
        ArrowRight: () => turnPage(1),
        r: () => $("random").click(),
        f: () => $("filter-text").select(),
        "/": () => $("find-text").select(),
      };
  if (!actions[event.key]) return;
  event.preventDefault();
  actions[event.key]();
};

const wide = matchMedia("(min-width: 761px)");
wide.onchange = () => ($("about").open = wide.matches);
wide.onchange();

addEventListener("hashchange", show);
show();
