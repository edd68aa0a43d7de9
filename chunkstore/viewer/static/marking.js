// The controls that mark samples, and the dialog that hands a list of ids to a command.

import { clearMarks, isMarked, markCount, markGroups, marksFile, openMarks, setMarks } from "./marks.js";
import { counted, failure, number } from "./render.js";
import { api, query, request } from "./server.js";

const $ = (id) => document.getElementById(id);
const boxesInGrid = () => [...$("grid").querySelectorAll("input.mark:enabled")];
let lastClicked = null;

export function showMarks() {
  for (const box of document.querySelectorAll("input.mark")) box.checked = isMarked(box.value);
  $("marked").textContent = `${number(markCount())} marked`;
  $("marked").classList.toggle("some", markCount() > 0);
  $("download-marked").textContent = `Download ${counted(markCount(), "marked id")}`;
  $("download-marked").disabled = $("clear-marks").disabled = !markCount();
}

function mark(boxes, state) {
  const isKept = setMarks(boxes.map((box) => box.value), state);
  $("marks-unsaved").hidden = isKept;
}

/** The open sample; or else the card under the pointer, or the one with the focus. */
export function toggleCurrent() {
  const card = document.querySelector(".card:has(:focus-visible)") ?? document.querySelector(".card:hover");
  const box = $("sample").open ? $("sample-mark") : card?.querySelector("input.mark");
  if (box && !box.disabled) mark([box], !box.checked);
}

export function togglePage() {
  mark(boxesInGrid(), !boxesInGrid().every((box) => box.checked));
}

/** Each file has a name of its own, or a browser would number it, and the command would take an older one. */
function save(blob, stem) {
  const name = `${stem}-${new Date().toISOString().replace(/\D/g, "").slice(2, 16)}.txt`;
  const anchor = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  anchor.click();
  setTimeout(() => URL.revokeObjectURL(anchor.href), 60_000);
  showCommands(name);
}

let opened = null;

function showCommands(name) {
  $("delete-command").textContent = `${opened.commands.delete} ${name}`;
  $("save-command").textContent = `${opened.commands.save} ${name}`;
}

export function markIn(dataset) {
  opened = dataset;
  openMarks(dataset.url, dataset.split, showMarks);
}

/** `listed` is what the grid pages through, or null while that is still being found. */
export function showIdLists(listed) {
  $("download-listed").textContent = listed ? `Download all ${counted(listed.samples, "listed id")}` : "Still filtering…";
  $("download-listed").disabled = !listed?.samples;
  $("download-listed").onclick = async () => {
    $("download-listed").disabled = true;
    try {
      save(await (await request(`api/ids?${query({ dataset: listed.token })}`)).blob(), "listed");
    } catch (error) {
      $("ids-failure").replaceChildren(failure(error.message));
    }
    $("download-listed").disabled = false;
  };
  $("ids-failure").replaceChildren();
  showCommands("FILE");
  $("id-lists").showModal();
}

$("download-marked").onclick = async () => {
  try {
    for (const ids of markGroups()) await api("marks", { dataset: opened.token, ids: JSON.stringify(ids) });
    save(marksFile(), "marked");
  } catch (error) {
    $("ids-failure").replaceChildren(failure(error.message));
  }
};
$("clear-marks").onclick = () => confirm(`Forget ${counted(markCount(), "mark")}?`) && clearMarks();
$("mark-page").onclick = togglePage;
$("sample-mark").onclick = () => mark([$("sample-mark")], $("sample-mark").checked);

$("grid").addEventListener("click", (event) => {
  if (!event.target.matches("input.mark")) return;
  const boxes = boxesInGrid();
  const [from, to] = [boxes.indexOf(lastClicked), boxes.indexOf(event.target)];
  const isRange = event.shiftKey && from >= 0;
  mark(isRange ? boxes.slice(Math.min(from, to), Math.max(from, to) + 1) : [event.target], event.target.checked);
  lastClicked = event.target;
});
