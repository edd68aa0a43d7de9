// The address after "#" says all that is shown: split, version, view, start and sample.
// Controls only change the address, so links, reloads and the back button all work.

import { card, counted, element, failure, fieldItem, highlighted, number, sampleColumns, versionItem } from "./render.js";
import { api, query } from "./server.js";

const PAGE = 60;
const $ = (id) => document.getElementById(id);

const shown = { choice: null, dataset: null, start: null };
let matches = { positions: [], count: 0 };
let turn = 0; // An answer to an earlier turn is dropped.

function address() {
  const parameters = new URLSearchParams(location.hash.slice(1));
  const whole = (name) => (/^\d{1,15}$/.test(parameters.get(name)) ? Number(parameters.get(name)) : null);
  const [split, view] = [parameters.get("split"), parameters.get("view")];
  return { split, version: whole("version"), view, start: whole("start"), sample: whole("sample") };
}

const link = (changes) => `#${query({ ...address(), ...changes })}`;
const go = (changes) => location.assign(link(changes));
const pageOf = (position) => position - (position % PAGE);
const toSample = (position) => ({ start: pageOf(position), sample: position });

function notify(message) {
  $("notice").textContent = message ?? "";
  $("notice").hidden = !message;
  if (message) scrollTo(0, 0);
}

async function show() {
  const mine = ++turn;
  const { split, version, view, start: asked, sample } = address();
  document.body.classList.add("busy");
  notify(null);
  $("versions").close();
  if (sample === null) $("sample").close();
  try {
    const choice = query({ split, version, view });
    if (choice !== shown.choice) {
      const dataset = await api("dataset", { split, version, view });
      if (mine !== turn) return;
      Object.assign(shown, { choice, dataset, start: null });
      matches = { positions: [], count: 0 };
      showDataset(dataset);
    }
    const { token, samples } = shown.dataset;
    const start = pageOf(Math.max(0, Math.min(asked ?? sample ?? 0, samples - 1)));
    showPager(start);
    const ifCurrent = (display) => (answer) => mine === turn && display(answer);
    await Promise.all([
      start !== shown.start &&
        api("page", { dataset: token, start, count: PAGE }).then(ifCurrent((cards) => showGrid(start, cards))),
      sample !== null && api("sample", { dataset: token, position: sample }).then(ifCurrent(showSample)),
    ]);
  } catch (error) {
    if (mine !== turn) return;
    // What was shown before must not pass for what the address names.
    Object.assign(shown, { choice: null, start: null });
    $("grid").replaceChildren();
    $("sample").close();
    notify(error.message);
  } finally {
    if (mine === turn) document.body.classList.remove("busy");
  }
}

function fillChoice(name, options, selected) {
  $(name).replaceChildren(...options.map(([text, value]) => new Option(text, value, false, value === selected)));
}

function showDataset({ url, samples, size, version, split, splits, view, views, fields, attrs }) {
  const name = url.replace(/\/+$/, "").split("/").pop();
  document.title = `${name} · chunkstore`;
  $("name").textContent = name;
  $("url").textContent = url;
  $("totals").textContent = `${counted(samples, "sample")} · ${view ? "about " : ""}${size}`;
  $("version").textContent = version;
  fillChoice("split", splits.map((each) => [each, each]), split);
  fillChoice("view", [["All samples", ""], ...views.map((each) => [each, each])], view ?? "");
  $("split-choice").hidden = !splits.length;
  $("view-choice").hidden = !views.length && !view;
  const largest = Math.max(...fields.map((field) => field.bytes));
  $("fields").replaceChildren(...fields.map((field) => fieldItem(field, largest)));
  $("attrs").hidden = !attrs;
  $("attrs").querySelector("pre").replaceChildren(highlighted(attrs));
}

function showPager(start) {
  const { samples } = shown.dataset;
  const last = Math.min(start + PAGE, samples) - 1;
  $("range").textContent = samples ? `${number(start)}–${number(last)} of ${number(samples)}` : "";
  $("previous").disabled = start === 0;
  $("next").disabled = start + PAGE >= samples;
  $("random").disabled = samples <= PAGE;
  $("previous").onclick = () => go({ start: start - PAGE, sample: null });
  $("next").onclick = () => go({ start: start + PAGE, sample: null });
  $("random").onclick = () => {
    const pages = Math.ceil(samples / PAGE);
    const step = 1 + Math.floor(Math.random() * (pages - 1));
    go({ start: ((start / PAGE + step) % pages) * PAGE, sample: null });
  };
}

function showGrid(start, cards) {
  shown.start = start;
  $("grid").replaceChildren(...cards.map((each) => card(shown.dataset.token, each, link(toSample(each.position)))));
  $("grid").classList.toggle("wide", !cards.some((each) => each.visual?.kind === "image"));
  if (!cards.length) $("grid").append(element("p", { className: "muted" }, "There are no samples here."));
  scrollTo(0, 0);
}

function showSample(sample) {
  const { position } = sample;
  $("sample-id").textContent = sample.id;
  $("sample-position").textContent = `#${position}`;
  $("sample-previous").disabled = position === 0;
  $("sample-next").disabled = position === shown.dataset.samples - 1;
  $("matches").hidden = matches.count < 2 || !matches.positions.includes(position);
  $("matches").replaceChildren(
    `${number(matches.count)} samples have this id:`,
    ...matches.positions.map((each) => element("a", { href: link(toSample(each)) }, `#${each}`)),
  );
  $("sample-fields").replaceChildren(...sampleColumns(shown.dataset.token, sample));
  if (!$("sample").open) $("sample").showModal();
}

function stepSample(step) {
  const position = address().sample + step;
  // Replacing the address lets the back button leave the sample, however far one has stepped.
  if (position >= 0 && position < shown.dataset.samples) location.replace(link(toSample(position)));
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
  if (!$("find-text").value || !shown.dataset) return;
  try {
    matches = await api("find", { dataset: shown.dataset.token, text: $("find-text").value });
    $("find-text").blur();
    go(toSample(matches.positions[0]));
  } catch (error) {
    notify(error.message);
  }
};

const FROM_THE_TOP = { version: null, view: null, start: null, sample: null };
$("split").onchange = () => go({ ...FROM_THE_TOP, split: $("split").value });
$("view").onchange = () => go({ ...FROM_THE_TOP, view: $("view").value || null });
$("version").onclick = showVersions;
$("version-list").onclick = (event) => event.target.closest("a") && $("versions").close();
$("sample-previous").onclick = () => stepSample(-1);
$("sample-next").onclick = () => stepSample(1);
$("sample").onclose = () => {
  if ($("sample").open) return;
  $("sample-fields").replaceChildren(); // Stops whatever is playing.
  const { sample } = address();
  if (sample === null || shown.choice === null) return;
  go({ start: pageOf(sample), sample: null });
  document.querySelector(`.card[data-position="${sample}"] a`)?.focus();
};

for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector(".close").onclick = () => dialog.close();
  dialog.onmousedown = (event) => event.target === dialog && dialog.close();
}

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || $("versions").open) return;
  if (event.target.matches("input, select, audio, video")) return;
  const actions = $("sample").open
    ? { ArrowLeft: () => stepSample(-1), ArrowRight: () => stepSample(1) }
    : {
        ArrowLeft: () => $("previous").click(),
        ArrowRight: () => $("next").click(),
        r: () => $("random").click(),
        "/": () => $("find-text").select(),
      };
  if (!actions[event.key]) return;
  event.preventDefault();
  actions[event.key]();
};

addEventListener("hashchange", show);
show();
