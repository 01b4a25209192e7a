"""The labelling page. It is a Python string because a Flower app cannot carry HTML."""

import string

PAGE = string.Template("""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline';
  script-src 'sha256-$digest'">
<link rel="icon" href="data:,">
<title>Images to label - fedflower</title>
<style>
* { box-sizing: border-box }
[hidden] { display: none !important }
body { font: 15px/1.4 system-ui, sans-serif; color: #1c2430; background: #f6f8fa; margin: 0;
  height: 100vh; height: 100dvh; display: flex; flex-direction: column }
header { background: #fff; padding: 10px 16px; border-bottom: 1px solid #dde3ea;
  display: grid; gap: 8px; grid-template-columns: minmax(0, 1fr) }
h1 { font-size: 18px; margin: 0 }
p { margin: 0 }
.row { display: flex; flex-wrap: wrap; gap: 6px 10px; align-items: center }
.quiet { color: #586574; font-size: 13px }
#progress { flex: 1; white-space: nowrap }
#classes { max-height: 22vh; overflow-y: auto; gap: 6px }
#classes > span { display: flex; max-width: min(100%, 20em) }
.remove, .count, kbd { flex: none }
#problem { background: #fdeee4; border-radius: 6px; padding: 6px 10px; overflow-wrap: anywhere }
button, input { font: inherit; color: inherit; background: #fff; border: 1px solid #b6c0cc;
  border-radius: 6px; padding: 4px 10px; min-width: 0; max-width: 100% }
button { cursor: pointer; display: inline-flex; gap: 6px; align-items: baseline;
  white-space: nowrap }
button:hover { border-color: #1558b0 }
#save { background: #1558b0; border-color: #1558b0; color: #fff }
kbd { font: 12px ui-monospace, monospace; background: #e6ebf1; border-radius: 4px; padding: 1px 5px;
  color: #1c2430 }
.name { overflow: hidden; text-overflow: ellipsis; white-space: pre; unicode-bidi: plaintext }
main { flex: 1; min-height: 0; display: grid; grid-template-columns: minmax(0, 1fr) minmax(0, 1fr) }
#current { padding: 12px 16px; display: flex; flex-direction: column; gap: 8px; min-height: 0 }
#large { flex: 1; min-height: 0; width: 100%; object-fit: contain; background: #e6ebf1;
  border-radius: 8px }
#grid { overflow-y: auto; padding: 12px; display: grid; gap: 8px; align-content: start;
  grid-template-columns: repeat(auto-fill, minmax(130px, 1fr)); grid-auto-rows: max-content }
figure { margin: 0; background: #fff; border: 2px solid #dde3ea; border-radius: 8px;
  overflow: hidden; cursor: pointer; scroll-margin: 12px }
figure img { display: block; width: 100%; height: 110px; object-fit: contain; background: #e6ebf1 }
figcaption { padding: 2px 6px; font-size: 13px; color: #586574; font-style: italic }
figure.labelled { border-color: #1a7f4b }
figure.labelled figcaption { background: #1a7f4b; color: #fff; font-style: normal }
figure.selected { outline: 3px solid #1558b0; outline-offset: 1px }
@media (max-width: 700px) {
  main { grid-template: minmax(0, 2fr) minmax(0, 1fr) / minmax(0, 1fr) }
  #keys { display: none }
}
</style>
</head>
<body>
<header>
  <div class="row">
    <h1>Images to label</h1>
    <span id="progress" class="quiet" role="status"></span>
    <button id="save">Save the table</button>
  </div>
  <div id="classes" class="row"></div>
  <form id="new" class="row">
    <input id="name" list="names" placeholder="New class" aria-label="New class" autocomplete="off">
    <datalist id="names"></datalist>
    <button>Add and use</button>
    <span id="keys" class="quiet"><kbd>+</kbd> new class &nbsp; <kbd>Enter</kbd> take the guess
      &nbsp; <kbd>&larr;</kbd> <kbd>&rarr;</kbd> move or skip &nbsp; <kbd>Delete</kbd> clear</span>
  </form>
  <p id="problem" role="alert" hidden></p>
  <noscript>This page needs JavaScript. Or fill in to-label.csv in a spreadsheet.</noscript>
</header>
<main>
  <section id="current">
    <img id="large" alt="The selected image">
    <p id="file" class="name quiet"></p>
    <div class="row">
      <button id="accept">Take the guess: <b id="guess" class="name"></b></button>
      <button id="clear">Clear the label: <b id="label" class="name"></b></button>
      <button id="skip">Next</button>
    </div>
  </section>
  <section id="grid"></section>
</main>
<script id="batch" type="application/json">$batch</script>
<script>$script</script>
</body>
</html>
""")

SCRIPT = r"""
"use strict";
const byId = (id) => document.getElementById(id);
const batch = JSON.parse(byId("batch").textContent), images = batch.images;
const KEYS = [..."1234567890abcdefghijklmnopqrstuvwxyz"], STORE = "fedflower-labels-" + batch.key;
let work = { labels: images.map(() => ""), added: [], selected: 0, isSaved: true };
let isKept = true, shownClasses = null;

const classes = () => [...new Set([...batch.classes, ...work.added])];
const spelling = (name) =>
  name.normalize("NFKC").toLowerCase().replace(/\.+$/, "").replace(/(?<=\p{L})[\s_-]+(?=.)/gu, "");

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function warn(text) {
  byId("problem").textContent = text;
  byId("problem").hidden = !text;
}

function withStorage(use) {
  try {
    use(localStorage);
  } catch {
    isKept = false;
  }
  warn(isKept ? "" : "This browser keeps no work for the page. Save the table before you leave.");
}

function load() {
  withStorage((storage) => Object.assign(work, JSON.parse(storage.getItem(STORE))));
  show();
}

function change(values) {
  Object.assign(work, values);
  withStorage((storage) => storage.setItem(STORE, JSON.stringify(work)));
  show();
}

function select(place) {
  change({ selected: Math.max(0, Math.min(place, images.length - 1)) });
}

function setLabel(name) {
  work.labels[work.selected] = name;
  const later = work.labels.indexOf("", work.selected);
  const next = later < 0 ? work.labels.indexOf("") : later;
  change({ isSaved: false, selected: next < 0 ? work.selected : next });
}

function takeGuess() {
  if (images[work.selected].guess) setLabel(images[work.selected].guess);
}

function addClass(typed) {
  const name = typed.normalize("NFC").replace(/[\s\p{Cc}]+/gu, " ").trim();
  if (!name.replace(/\p{Cf}/gu, "")) return warn("Type the name of the class first.");
  if ([...name].length > batch.longestName) {
    return warn(`The name of a class has at most ${batch.longestName} characters.`);
  }
  const known = classes().find((each) => each === name)
    ?? classes().find((each) => spelling(each) === spelling(name));
  if (!known) work.added.push(name);
  byId("name").value = "";
  document.activeElement.blur();
  setLabel(known ?? name);
}

function save() {
  const quoted = (cell) => /[",;\t|]/.test(cell) ? `"${cell.replaceAll('"', '""')}"` : cell;
  const asText = (cell) => /^\s*[=+@-]/.test(cell) ? "'" + cell : cell;  // and not a formula
  const rows = images.map(({ file, guess, client }, k) =>
    [file, ...[work.labels[k], guess, client].map(asText), work.labels[k] && "yes"]);
  const lines = [[...batch.columns, "verbatim"], ...rows].map((row) => row.map(quoted).join(","));
  const text = lines.join("\r\n") + "\r\n", mark = /[^\0-\x7f]/.test(text) ? "\ufeff" : "";
  const href = URL.createObjectURL(new Blob([mark + text], { type: "text/csv" }));
  element("a", { href, download: `labels-${batch.key.slice(0, 8)}.csv` }).click();
  change({ isSaved: true });
}

function classButtons(name, place) {
  const key = KEYS[place] ? [element("kbd", {}, KEYS[place])] : [];
  const button = element("button", { title: name, onclick: () => setLabel(name) }, ...key,
    element("span", { className: "name" }, name), element("span", { className: "count quiet" }));
  const remove = () => change({ added: work.added.filter((each) => each !== name) });
  const cross = { className: "remove", title: "Remove this unused class", onclick: remove };
  return element("span", {}, button, element("button", cross, "\u00d7"));
}

function showClasses() {
  const names = classes();
  if (JSON.stringify(names) !== shownClasses) {
    shownClasses = JSON.stringify(names);
    byId("classes").replaceChildren(...names.map(classButtons));
    byId("names").replaceChildren(...names.map((value) => element("option", { value })));
  }
  names.forEach((name, place) => {
    const count = work.labels.filter((label) => label === name).length;
    const buttons = byId("classes").children[place];
    buttons.querySelector(".count").textContent = count ? `(${count})` : "";
    buttons.querySelector(".remove").hidden = count > 0 || batch.classes.includes(name);
  });
}

function show() {
  showClasses();
  cards.forEach((card, k) => {
    const label = work.labels[k], guess = images[k].guess;
    const caption = label || (guess ? `guess: ${guess}` : "no label");
    if (card.lastChild.textContent !== caption) card.lastChild.textContent = caption;
    card.classList.toggle("labelled", Boolean(label));
    card.classList.toggle("selected", k === work.selected);
  });
  cards[work.selected].scrollIntoView({ block: "nearest" });
  const image = images[work.selected], label = work.labels[work.selected];
  byId("large").src = image.picture;
  byId("file").textContent = byId("file").title =
    `${work.selected + 1}. ${image.file}${image.client && ` (${image.client})`}`;
  byId("guess").textContent = image.guess;
  byId("label").textContent = label;
  byId("accept").hidden = !image.guess;
  byId("clear").hidden = !label;
  const done = work.labels.filter(Boolean).length;
  const state = !work.isSaved ? ", not saved yet" : done ? ", saved" : "";
  byId("progress").textContent = `${done} of ${images.length} labelled${state}`;
}

function onKey(event) {
  if (event.target === byId("name")) return event.key === "Escape" && event.target.blur();
  if ((event.ctrlKey || event.metaKey) && event.key === "s") return event.preventDefault(), save();
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Enter" && event.target.closest("button")) return;
  const columns = getComputedStyle(byId("grid")).gridTemplateColumns.split(" ").length;
  const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns }[event.key];
  const name = classes()[KEYS.indexOf(event.key.toLowerCase())];
  if (step) select(work.selected + step);
  else if (event.repeat) return;  // a key that is held down must not label a row of images
  else if (name) setLabel(name);
  else if (event.key === "Enter") takeGuess();
  else if (event.key === "Delete" || event.key === "Backspace") setLabel("");
  else if (event.key === "+") byId("name").focus();
  else return;
  event.preventDefault();
}

const cards = images.map((image, k) =>
  element("figure", { title: image.file, onclick: () => select(k) },
    element("img", { src: image.picture, alt: image.file, decoding: "async" }),
    element("figcaption", { className: "name" })));

if (images.length) {
  byId("grid").append(...cards);
  byId("save").onclick = save;
  byId("accept").onclick = takeGuess;
  byId("clear").onclick = () => setLabel("");
  byId("skip").onclick = () => select(work.selected + 1);
  byId("new").onsubmit = (event) => (event.preventDefault(), addClass(byId("name").value));
  // After a click, Enter must take the guess, and not press that button again.
  addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
  addEventListener("keydown", onKey);
  addEventListener("storage", (event) => event.key === STORE && load());  // from another tab
  addEventListener("beforeunload", (event) => isKept || work.isSaved || event.preventDefault());
  load();
} else {
  for (const id of ["save", "new", "current"]) byId(id).hidden = true;
  byId("progress").textContent = "This batch has no image for you to label.";
}
"""
