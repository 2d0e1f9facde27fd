"use strict";
// Every page is in the document already. This script only shows, hides and reorders.

const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const [search, sort, list, preview] = ["search", "sort", "list", "preview"].map(byId);
const map = document.querySelector(".map");
const pages = all(".page");
const N_LISTED = 4; // The latents under a unit in the list, until the reader asks for more.
const reportTitle = document.title;
const rows = all("li", list).map((element) => ({
  element,
  link: element.firstElementChild,
  unit: element.dataset.unit,
  measures: JSON.parse(element.dataset.measures),
}));
let listed = rows;
let opened = null;

// Searching and sorting

const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

/** A term must start a word, except in scripts that do not put spaces between words. */
function pattern(term) {
  const start = /^[\p{Ll}\p{N}]/u.test(term) ? "(?<![\\p{Ll}\\p{N}])" : "";
  return new RegExp(start + term.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"), "u");
}

const pageOf = (row) => byId(`unit-${row.unit}`);
const textOf = (selector, root) => fold(all(selector, root).map((part) => part.textContent).join(" "));

/** The unit's latents that the query names or numbers, and then those that fire on its terms. */
function matchingLatents(row, terms) {
  if (!terms.length) return [];
  row.latents ??= all(".latent", pageOf(row)).map((element) => ({
    element,
    name: textOf("h4 .name", element),
    peaks: textOf(".excerpt b", element),
  }));
  const id = fold(search.value).trim().replace(/\s+/, "-");
  const has = (text) => terms.every((term) => term.test(text));
  const named = row.latents.filter((latent) => latent.element.id === id || has(latent.name));
  return [...new Set([...named, ...row.latents.filter((latent) => has(latent.peaks))])].map(({ element }) => element);
}

/** Links to these latents, under their unit in the list. */
function listLatents(row, latents, limit = N_LISTED) {
  row.element.querySelector(".matches")?.remove();
  if (!latents.length) return;
  const box = Object.assign(document.createElement("div"), { className: "matches" });
  for (const latent of latents.slice(0, limit)) {
    const link = Object.assign(document.createElement("a"), { href: `#${latent.id}` });
    const parts = [...all(".close-ups > :first-child", latent), ...latent.querySelector("h4").childNodes];
    link.append(...parts.map((part) => part.cloneNode(true)));
    box.append(link);
  }
  if (latents.length > limit) {
    const textContent = `Show ${latents.length - limit} more`;
    const onclick = () => listLatents(row, latents, Infinity);
    box.append(Object.assign(document.createElement("button"), { textContent, onclick }));
  }
  row.element.append(box);
}

/** Without a search, the unit whose page is shown opens into its latents. */
function openUnit() {
  const row = search.value.trim() ? null : rows.find((other) => !pageOf(other).hidden);
  if (row === opened) return;
  if (opened && !search.value.trim()) listLatents(opened, []);
  opened = row;
  if (row) listLatents(row, all(".latent", pageOf(row)));
}

const [OWN_WORDS, LATENTS, EXAMPLES, NOWHERE] = [0, 1, 2, 3];

/** Where the unit has the terms. */
function distance(row, terms) {
  if (!terms.length || search.value.trim().replace(/^(#|unit )/i, "") === row.unit) return OWN_WORDS;
  row.keywords ??= fold(row.element.dataset.keywords);
  if (terms.every((term) => term.test(row.keywords))) return OWN_WORDS;
  if (row.matches.length) return LATENTS;
  const examples = () => all(".top :is(.excerpt, .tag)", pageOf(row));
  row.text ??= fold([row.keywords, ...examples().map((example) => example.textContent)].join(" "));
  return terms.every((term) => term.test(row.text)) ? EXAMPLES : NOWHERE;
}

function arrange() {
  const terms = fold(search.value).split(/\s+/).filter(Boolean).map(pattern);
  const measure = (row) => row.measures[sort.value][0] ?? -Number.MAX_VALUE;
  for (const row of rows) {
    row.matches = matchingLatents(row, terms);
    listLatents(row, row.matches);
    row.distance = distance(row, terms);
    row.element.hidden = row.distance === NOWHERE;
    row.link.lastElementChild.textContent = row.measures[sort.value][1];
  }
  const ordered = [...rows].sort((a, b) => a.distance - b.distance || measure(b) - measure(a));
  listed = ordered.filter((row) => !row.element.hidden);
  const firstLoose = listed.find((row) => row.distance === EXAMPLES);
  for (const row of rows) row.element.classList.toggle("first-loose", row === firstLoose);
  list.append(...ordered.map((row) => row.element));
  list.scrollTop = 0;
  opened = null;
  openUnit();
  byId("count").textContent = terms.length ? `${listed.length} of ${rows.length}` : "";
  byId("nothing").hidden = listed.length > 0 || !terms.length;
  for (const node of all(".map a")) node.classList.toggle("dim", rows[node.dataset.unit].distance === NOWHERE);
}

// Pages

function route() {
  const target = byId(location.hash.slice(1));
  const page = target?.closest(".page") ?? pages[0];
  const listing = location.hash === "#units";
  document.body.classList.toggle("listing", listing);
  for (const other of pages) other.hidden = other !== page;
  openUnit();
  for (const link of all("nav a, #list a")) {
    link.ariaCurrent = link.hash === (listing ? "#units" : `#${page.id}`) ? "page" : null;
  }
  document.title = `${page.dataset.title} · ${reportTitle}`;
  const current = list.querySelector("[aria-current]");
  current?.scrollIntoView({ block: "nearest" });
  // Whoever walks down the list stays in it; from anywhere else, reading starts at the new heading.
  const inList = list.offsetParent && list.contains(document.activeElement);
  if (document.activeElement !== search) {
    (inList && current ? current : page.querySelector("h2")).focus({ preventScroll: true });
  }
  scrollTo(0, 0);
  if (target?.matches(".latent")) {
    target.closest("details")?.toggleAttribute("open", true);
    scrollTo(0, target.getBoundingClientRect().top - innerHeight / 3);
  }
  point(null);
}

function step(by) {
  const shown = byId(location.hash.slice(1))?.closest(".page");
  const at = listed.findIndex((row) => row.link.hash === `#${shown?.id}`);
  const next = listed[at < 0 ? 0 : at + by];
  if (next) location.hash = next.link.hash;
}

function find(text) {
  search.value = text;
  arrange();
  if (!list.offsetParent) {
    location.hash = "#units";
    route();
  }
  search.focus();
  search.select();
}

// The map

function point(node) {
  preview.hidden = !node;
  if (!map) return;
  map.classList.toggle("pointing", Boolean(node));
  const near = new Set([node?.dataset.unit]);
  for (const tie of all("path", map)) {
    const ends = tie.dataset.units.split(" ");
    if (tie.classList.toggle("near", ends.includes(node?.dataset.unit))) ends.forEach((end) => near.add(end));
  }
  for (const other of all("a", map)) other.classList.toggle("near", near.has(other.dataset.unit));
  if (!node) return;
  preview.replaceChildren(...all("h2, .facts, .top :is(ol, table)", byId(`unit-${node.dataset.unit}`)).map((part) => part.cloneNode(true)));
  all(":is(li, tr):nth-child(n + 5)", preview).forEach((item) => item.remove());
  // On the other half of the map, so that it does not cover the unit's neighbours.
  const [box, frame] = [node, map.parentElement].map((element) => element.getBoundingClientRect());
  const onLeft = box.left + box.right < frame.left + frame.right;
  const left = onLeft ? box.right + 130 : box.left - 130 - preview.offsetWidth;
  const within = (value, limit) => `${Math.max(8, Math.min(value, limit - 24))}px`;
  preview.style.left = within(left, innerWidth - preview.offsetWidth);
  preview.style.top = within(box.top - preview.offsetHeight / 2, innerHeight - preview.offsetHeight);
}

// Events

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  document.body.style.setProperty("--step", dark ? "6%" : "9%"); // Light text needs a darker highlight.
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button");
  if (!button) return;
  const { step: by, toggle } = button.dataset;
  if (by) step(Number(by));
  else if (toggle) {
    const pressed = document.body.classList.toggle(toggle);
    for (const twin of all(`[data-toggle="${toggle}"]`)) twin.ariaPressed = pressed;
  } else if (button.id === "theme") setTheme(document.documentElement.dataset.theme !== "dark");
  else if (button.closest(".words")) find(button.textContent);
});

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || event.target === sort) return;
  const open = () => {
    const first = listed[0];
    const link = first?.distance === LATENTS ? first.element.querySelector(".matches a") : first?.link;
    link?.focus();
    link?.click();
  };
  const arrows = { ArrowDown: () => step(1), ArrowUp: () => step(-1) };
  const actions =
    event.target === search
      ? { ...arrows, Enter: open, Escape: () => (find(""), search.blur()) }
      : {
          ...(list.contains(event.target) ? arrows : {}),
          "/": () => find(search.value),
          j: () => step(1),
          k: () => step(-1),
          o: () => (location.hash = "#overview"),
        };
  if (event.key in actions) {
    event.preventDefault();
    actions[event.key]();
  }
});

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => setTheme(prefersDark.matches));
map?.addEventListener("pointerover", (event) => point(event.pointerType === "mouse" ? event.target.closest("a") : null));
map?.addEventListener("pointerleave", () => point(null));
search.addEventListener("input", arrange);
sort.addEventListener("change", arrange);
addEventListener("hashchange", route);
setTheme(prefersDark.matches);
arrange();
route();
