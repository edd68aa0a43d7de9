// The controls that mark samples, and the dialog that hands a list of ids to a command.

import { link } from "./address.js";
import { clearMarks, isMarked, markCount, markedView, openMarks, setMarks } from "./marks.js";
import { counted, element, failure, number } from "./render.js";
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

// Any key makes the focus visible, even that of an earlier click, so that cannot tell which the user means.
let isPointing = true;
for (const name of ["pointermove", "wheel"]) addEventListener(name, () => (isPointing = true), { passive: true });
$("grid").addEventListener("focusin", () => (isPointing = false));

/** The open sample; or else the card under the pointer or the one with the focus, whichever moved last. */
export function toggleCurrent() {
  const [hovered, focused] = [".card:hover", ".card:focus-within"].map((own) => document.querySelector(own));
  const card = isPointing ? (hovered ?? focused) : (focused ?? hovered);
  const box = $("sample").open ? $("sample-mark") : card?.querySelector("input.mark");
  if (box && !box.disabled) mark([box], !box.checked);
}

export function togglePage() {
  mark(boxesInGrid(), !boxesInGrid().every((box) => box.checked));
}

let opened = null;

export function markIn(dataset) {
  opened = dataset;
  openMarks(dataset, showMarks);
}

/** A delete acts on the newest version. With an `obstacle` there, its command is not given. */
function showCommands({ commands }, name, { obstacle, newest } = {}) {
  $("delete-command").textContent = obstacle ? "" : `${commands.delete} ${name}`;
  $("delete-command").hidden = Boolean(obstacle);
  $("delete-obstacle").hidden = !obstacle;
  const way = element("a", { href: link({ version: newest, view: null }) }, `Show version ${newest}, and download again`);
  $("delete-obstacle").replaceChildren(obstacle ?? "", " ", way);
  $("save-command").textContent = `${commands.save} ${name}`;
}

/** Each file has a name of its own, or a browser would number it, and the command would take an older one. */
async function download(button, stem, findView) {
  const dataset = opened;
  button.disabled = true;
  $("ids-failure").replaceChildren();
  showCommands(dataset, "FILE");
  try {
    const view = { dataset: (await findView()).token };
    const file = await (await request(`api/ids?${query(view)}`)).blob();
    const verdict = await api("deletable", view);
    const name = `${stem}-${new Date().toISOString().replace(/\D/g, "").slice(2, 16)}.txt`;
    const anchor = element("a", { href: URL.createObjectURL(file), download: name });
    showCommands(dataset, name, verdict);
    anchor.click();
    setTimeout(() => URL.revokeObjectURL(anchor.href), 60_000);
  } catch (error) {
    $("ids-failure").replaceChildren(failure(error.message));
  }
  button.disabled = false;
}

/** `listed` is what the grid pages through, or null while that is still being found. */
export function showIdLists(listed) {
  $("download-listed").textContent = listed ? `Download all ${counted(listed.samples, "listed id")}` : "Still filtering…";
  $("download-listed").disabled = !listed?.samples;
  $("download-listed").onclick = () => download($("download-listed"), "listed", () => listed);
  $("ids-failure").replaceChildren();
  showCommands(opened, "FILE");
  $("id-lists").showModal();
}

$("download-marked").onclick = () => download($("download-marked"), "marked", markedView);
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
