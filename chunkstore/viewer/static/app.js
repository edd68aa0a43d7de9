// Shows what the address names, and wires the controls to the address.

import { address, EVERYTHING, FIRST_PAGE, go, link, narrowedBy, NO_SAMPLE } from "./address.js";
import { listing, stepsOf } from "./listing.js";
import { markIn, showIdLists, showMarks, toggleCurrent, togglePage } from "./marking.js";
import { showOverview } from "./overview.js";
import { asMark, card, counted, element, failure, fieldItem, highlighted, number, sampleColumns, versionItem } from "./render.js";
import { api, query } from "./server.js";

const PAGE = 60;
const PATIENCE_MS = 2000;
const $ = (id) => document.getElementById(id);

// Each step is kept with the key of what it was asked for, and is asked for again only when that changes.
// `listed` is what the grid pages through: the dataset, or the result of the last of the `steps`.
const shown = { choice: null, dataset: null, steps: [], listed: null, page: null, position: null };
// The last address that could be shown, which a wrong filter falls back to.
let lastGood = null;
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

async function show(refusal) {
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
  $("id-lists").close();
  const timer = setTimeout(() => signal.aborted || showWaiting(asked), PATIENCE_MS);
  try {
    await loadDataset(asked, ask);
    showControls(asked, refusal);
    await loadListing(asked, ask);
    showOverview($("overview"), shown.steps.findLast(isFilter)?.result.token ?? shown.dataset.token, asked.overview, narrowedBy);
    const position = await loadSample(asked, ask);
    await loadPage(asked, position, ask);
    showMatches(asked);
    lastGood = { choice: shown.choice, hash: location.hash };
  } catch (error) {
    if (!signal.aborted) showFailure(asked, error, refusal);
  } finally {
    clearTimeout(timer);
    if (!signal.aborted) document.body.classList.remove("busy");
  }
}

const isFilter = (step) => step.name !== "sort";
const choiceOf = ({ split, version, view }) => query({ split, version, view });

async function loadDataset({ split, version, view }, ask) {
  if (choiceOf({ split, version, view }) === shown.choice) return;
  Object.assign(shown, { choice: null, listed: null, steps: [], page: null, position: null });
  // A tick on a card of the last dataset would mark a sample of this one.
  $("grid").replaceChildren();
  $("sample").close();
  const dataset = await ask("dataset", { split, version, view });
  // With its version in it, a copy of the address shows the same samples after any commit. A view has its own.
  if (view === null) history.replaceState(null, "", link({ version: dataset.version }));
  Object.assign(shown, { choice: choiceOf(address()), dataset });
  showDataset(dataset);
  markIn(dataset);
  api("columns", { dataset: dataset.token }).then(
    (names) => $("columns").replaceChildren(...names.map((name) => new Option(name, name))),
    () => $("columns").replaceChildren(),
  );
}

async function loadListing(asked, ask) {
  const before = shown.listed;
  shown.listed = null;
  const isAtStart = !asked.start && asked.id === null && asked.sample === null;
  const showFirst = async (first) => {
    showGrid(first, await ask("page", pageRequest(first, 0, asked)));
    shown.page = null;
    document.body.classList.remove("busy");
    say("status", "These are the first matches. Still counting the others…", clearFilter("Cancel"));
  };
  shown.steps = await listing(shown.dataset, stepsOf(asked), shown.steps, ask, isAtStart && PAGE, showFirst);
  shown.listed = shown.steps.at(-1)?.result ?? shown.dataset;
  if (shown.listed !== before) matches = { positions: [], count: 0 };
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

function pageRequest({ token }, start, asked) {
  const show = [...new Set([asked.sort, ...asked.show].filter(Boolean))];
  const request = { dataset: token, start, count: PAGE, show: JSON.stringify(show) };
  for (const role of ["picture", "caption"]) {
    const field = shown.dataset.fields.findIndex((each) => each.field === asked[role]);
    $(role).selectedIndex = field + 1;
    if (field >= 0) request[role] = field;
  }
  return request;
}

async function loadPage(asked, position, ask) {
  const start = pageOf(Math.max(0, Math.min(position ?? asked.start ?? 0, shown.listed.samples - 1)));
  const request = pageRequest(shown.listed, start, asked);
  showPager(start);
  const page = query({ ...request, choice: shown.choice, steps: shown.steps.map((step) => step.key) });
  if (page === shown.page) return;
  showGrid(shown.listed, await ask("page", request));
  shown.page = page;
}

const clearFilter = (text) => anchor(text, link(EVERYTHING));
const chip = (text, href) => element("a", { className: "chip", href, title: "Remove" }, element("bdi", {}, text), " ✕");

function showWaiting(asked) {
  if (!document.body.classList.contains("busy")) return;
  const isListing = stepsOf(asked).length && shown.choice !== null && !shown.listed;
  if (isListing) say("status", "Still at work…", anchor("Cancel", link({ ...EVERYTHING, sort: null })));
  else say("status", "Still waiting for the store. If it does not answer, the error can take a minute to come.");
}

/** `refusal` is what an address that has just failed said, which stays in view. */
function showControls({ filter, sort, descending, show, overview, view }, refusal) {
  const typed = refusal?.filter ?? filter ?? "";
  if (document.activeElement !== $("filter-text")) $("filter-text").value = typed;
  $("sort").value = sort ?? "";
  $("overview-column").value = overview ?? "";
  $("direction").textContent = descending ? "↓ Descending" : "↑ Ascending";
  $("direction").hidden = !sort;
  $("shown").replaceChildren(...show.map((name) => chip(name, link({ show: show.filter((each) => each !== name) }))));
  const { version, newest } = shown.dataset;
  const isOld = newest > version && view === null;
  say("newer", isOld ? `This is version ${version}. There is a newer one.` : null, anchor(`Show version ${newest}`, link({ version: newest })));
  if (refusal) notify(refusal.message, ...refusal.links());
}

function showMatches({ filter, narrow }) {
  const steps = shown.steps.filter(isFilter).map((step) => step.result);
  const [{ is_condition, unreadable, named }, ...narrowed] = filter ? steps : [{}, ...steps];
  const links = (named ?? []).map(({ id, link: to }) => anchor(id, link({ ...EVERYTHING, ...to })));
  say("unreadable", unreadable ? `${counted(unreadable, "sample")} could not be decoded, and the condition passed over:` : null, ...links);
  if (!steps.length) return say("status", null);
  const { samples } = steps.at(-1);
  const how = !filter ? "" : is_condition ? " the condition" : " all these words";
  const chips = narrowed.map(({ text }, place) => chip(text, link({ ...FIRST_PAGE, narrow: narrow.toSpliced(place, 1) })));
  const verb = samples === 1 ? "matches" : "match";
  say("status", `${number(samples)} of ${counted(shown.dataset.samples, "sample")} ${verb}${how}.`, ...chips, clearFilter("Clear"));
}

function showFailure(asked, error, earlier) {
  const { split, version, view, filter } = asked;
  const plain = link({ ...EVERYTHING, sort: null, show: [] });
  const fallback = lastGood?.choice === shown.choice && lastGood.hash !== location.hash ? lastGood.hash : plain;
  if (shown.choice !== null && !earlier && link({}) !== plain) {
    // The grid stays, and the address goes back to what it shows.
    history.replaceState(null, "", fallback);
    const isNew = filter && filter !== address().filter;
    // Words such as "image in a frame" look like a condition.
    const asWords = () => anchor("Search for these words", link({ ...FIRST_PAGE, filter: `"${filter}"` }));
    return show({ message: error.message, filter: isNew ? filter : null, links: () => (isNew && !filter.includes('"') ? [asWords()] : []) });
  }
  // What was shown before must not pass for what the address names.
  Object.assign(shown, { choice: null, listed: null, page: null, position: null });
  $("grid").replaceChildren();
  $("sample").close();
  for (const id of ["status", "newer", "unreadable"]) say(id, null);
  showOverview($("overview"), null, null);
  showPager(0);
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
  $("range").textContent = $("range-below").textContent = samples ? `${number(start)}–${number(last)} of ${number(samples)}` : "";
  $("pager-below").hidden = samples <= PAGE;
  $("previous").disabled = $("previous-below").disabled = start === 0;
  $("next").disabled = $("next-below").disabled = start + PAGE >= samples;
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

function showGrid({ token }, cards) {
  const made = cards.map((each) => {
    const opening = () => link({ ...FIRST_PAGE, ...each.link });
    const node = card(token, each, opening(), token === shown.dataset.token);
    // The grid outlasts changes to the rest of the address.
    node.querySelector(".open").onclick = (event) => void (event.currentTarget.href = opening());
    return node;
  });
  $("grid").replaceChildren(...made);
  showMarks();
  $("grid").classList.toggle("wide", !cards.some((each) => each.visual?.kind === "image"));
  if (!cards.length) $("grid").append(element("p", { className: "muted" }, "There are no samples here."));
  scrollTo(0, 0);
}

function showSample(sample) {
  const { position } = sample;
  shown.position = position;
  $("sample-id").textContent = sample.id;
  const isWhole = shown.listed.token === shown.dataset.token;
  $("sample-position").textContent = isWhole ? `#${position}` : `${number(position + 1)} of ${number(shown.listed.samples)}`;
  asMark($("sample-mark"), sample);
  showMarks();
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

function stepFocus(step) {
  const cards = [...$("grid").querySelectorAll(".card")];
  const place = cards.findIndex((each) => each.contains(document.activeElement));
  cards[place < 0 ? 0 : place + step]?.querySelector(".open").focus({ focusVisible: true });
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
  // The same address fires no event, and there may be an error to clear.
  if (link({ ...FIRST_PAGE, filter }) === location.hash) show();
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
$("previous").onclick = $("previous-below").onclick = () => turnPage(-1);
$("next").onclick = $("next-below").onclick = () => turnPage(1);
$("marked").onclick = () => shown.dataset && showIdLists(shown.listed);
$("overview").querySelector(".close").onclick = () => go({ overview: null });
$("direction").onclick = () => go({ ...FIRST_PAGE, descending: address().descending ? null : 1 });

/** A box for a field or a key, which acts on Enter, and at once on a choice from its list. */
function onColumn(id, act) {
  // A key may itself end in a space.
  const isListed = () => [...$("columns").options].some((option) => option.value === $(id).value);
  $(id).onchange = () => act((isListed() ? $(id).value : $(id).value.trim()) || null);
  $(id).oninput = (event) => ["insertReplacementText", undefined].includes(event.inputType) && $(id).blur();
  // A browser lists only the names that match what the box holds.
  $(id).onfocus = () => $(id).select();
}
onColumn("overview-column", (overview) => go({ overview }));
onColumn("sort", (sort) => go({ ...FIRST_PAGE, sort }));
onColumn("show", (name) => {
  $("show").value = "";
  if (name) go({ show: [...new Set([...address().show, name])] });
});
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
  if (event.ctrlKey || event.metaKey || event.altKey || $("versions").open || $("id-lists").open) return;
  if (event.target.matches("input:not(.mark), audio, video")) return;
  // A list keeps its letters, and the arrows up and down.
  if (event.target.matches("select") && !event.key.startsWith("Arrow")) return;
  const actions = $("sample").open
    ? { ArrowLeft: () => stepSample(-1), ArrowRight: () => stepSample(1), x: toggleCurrent }
    : {
        ArrowLeft: () => turnPage(-1),
        ArrowRight: () => turnPage(1),
        x: toggleCurrent,
        a: togglePage,
        j: () => stepFocus(1),
        k: () => stepFocus(-1),
        r: () => $("random").click(),
        f: () => $("filter-text").select(),
        "/": () => $("find-text").select(),
      };
  if (!actions[event.key]) return;
  event.preventDefault();
  actions[event.key]();
};

const wide = matchMedia("(min-width: 961px)");
wide.onchange = () => ($("about").open = wide.matches);
wide.onchange();

addEventListener("hashchange", () => show());
show();
