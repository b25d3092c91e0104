// Fetches views from the server and maps keyboard shortcuts to clicks. All job state is on the server.

const POLL_INTERVAL_MS = 1000, POLL_TIMEOUT_MS = 10000, RETRY_DELAY_MS = 250, HINT_DURATION_MS = 2500;
const MIN_DISPLAY_MS = 150; // too short to read a row, so an earlier answer was meant for the previous one
const TYPING_PAUSE_MS = 700; // letters that follow an unbound letter within this time are text, not shortcuts
const TEXT_FIELDS = "select, textarea, input:not([type=checkbox], [type=radio], [type=range], [type=file])";

const [view, busyIndicator, errorBanner, hintBanner, offlineDialog] = ["view", "busy", "error", "hint", "offline"].map((id) => document.getElementById(id));
const token = new URLSearchParams(location.search).get("token");

// A duplicated tab copies sessionStorage, so the ID is stored only while the page is unloaded.
const sessionId = sessionStorage.sessionId ?? crypto.randomUUID();
delete sessionStorage.sessionId;
addEventListener("pagehide", () => (sessionStorage.sessionId = sessionId));
addEventListener("pageshow", () => delete sessionStorage.sessionId);

const drafts = new Map(); // each field that was edited and not yet accepted by the server, by its key
const positions = new Map(); // the scroll offset and the focused ID, by route
const collapsedIds = new Set(); // of sections that the user closed
let pendingRequest = null; // its response will replace the view; until then, no form is submitted
let rowDisplayTime = 0, typingDeadline = 0, hintTimer = 0;

const getViewData = () => view.querySelector("header")?.dataset ?? {};
const getRow = () => view.querySelector("#row")?.dataset.row;
const getFields = () => [...view.querySelectorAll("select, textarea, input:not([type=hidden], [type=range])")];
const getDrafts = (form) => [...drafts].filter(([, field]) => form?.contains(field));

function getFieldKey(field) {
  const scope = field.form?.getAttribute("action") ?? (field.id || getViewData().route);
  return `${scope} ${field.name || field.ariaLabel} ${["checkbox", "radio"].includes(field.type) ? field.value : ""}`;
}

function showError(message) {
  errorBanner.hidden = !(errorBanner.textContent = message ?? "");
}

function showHint(message) {
  hintBanner.hidden = !(hintBanner.textContent = message);
  clearTimeout(hintTimer);
  hintTimer = setTimeout(() => (hintBanner.hidden = typingDeadline !== Infinity), HINT_DURATION_MS);
}

function suspendShortcuts(deadline) {
  typingDeadline = deadline;
  showHint(deadline ? "That key was not taken. Typing is ignored: press Esc to use the keys again, and then U to undo a stray answer." : "");
}

async function sendRequest(path, options) {
  const url = new URL(path, location.origin);
  const parameters = { token, session: sessionId };
  if ("name" in sessionStorage) parameters.name = sessionStorage.name;
  for (const [key, value] of Object.entries(parameters)) url.searchParams.set(key, value);
  try {
    const response = await fetch(url, options), body = await response.blob();
    if (response.status !== 403) return { response, body, text: await body.text() }; // 403: another server has the port
  } catch {}
  if (!offlineDialog.open) offlineDialog.showModal();
  return null;
}

// The form's drafts are dropped if the server accepts it. Settings name their unedited fields, which may be stale.
async function postForm(path, form, fields) {
  const submitted = getDrafts(form);
  for (const [key] of submitted) drafts.delete(key);
  for (const name of form.matches("[data-save-on-leave]") ? new Set(fields.keys()) : []) {
    if (!submitted.some(([, field]) => field.name === name)) fields.append("unedited", name);
  }
  const result = await sendRequest(path, { method: "POST", body: form.querySelector("[type=file]") ? fields : new URLSearchParams(fields) });
  if (!result?.response.ok) for (const [key, field] of submitted) drafts.set(key, field);
  return result;
}

async function saveAndSend(path, form, fields) {
  for (const other of view.querySelectorAll("[data-save-on-leave]")) {
    if (other === form || !getDrafts(other).length || (!form && path === getViewData().route)) continue;
    const result = await postForm(other.getAttribute("action"), other, new URLSearchParams([...new FormData(other), ["leave", 1]]));
    if (!result?.response.ok) return result;
  }
  return form ? postForm(path, form, fields) : sendRequest(path);
}

async function navigateTo(path, form, fields) {
  const request = (pendingRequest = { submittedField: form && document.activeElement, editedField: null });
  const result = await saveAndSend(path, form, fields);
  if (request !== pendingRequest && (!form || result?.response.ok)) return; // a refusal is shown even so
  pendingRequest = null;
  if (!result) return;
  const { headers, ok, status } = result.response;
  const fileName = headers.get("Content-Disposition")?.split("filename=")[1];
  const isView = (ok || status === 409) && headers.get("Content-Type").startsWith("text/html");
  showError(ok || isView ? "" : status === 409 ? result.text : `That failed, with status ${status}. The terminal may say why.`);
  if (fileName) Object.assign(document.createElement("a"), { href: URL.createObjectURL(result.body), download: fileName }).click();
  else if (isView) renderView(result.text, request);
  if (getViewData().route) history.replaceState(null, "", `#${getViewData().route}`);
}

// Replaces the view, and restores its drafts, focus and scroll offset. A refresh also keeps its open sections and fragments.
function renderView(html, { submittedField, editedField, isRefresh }) {
  const [focused, previousRow, previous] = [document.activeElement, getRow(), getViewData()];
  const isTyping = focused.matches(TEXT_FIELDS) && (focused !== submittedField || focused === editedField);
  const followsRow = previousRow || view.querySelector("[data-retry]");
  const [focusedKey, sections] = [getFieldKey(focused), isRefresh ? view.querySelectorAll("details, [data-load]") : []];
  positions.set(previous.route, { top: scrollY, id: focused.id });
  view.innerHTML = html;
  const { route, title, alert } = getViewData(), fields = getFields();
  if (title) document.title = title;
  if (alert) showError(alert);
  if (followsRow && (alert || getRow() !== previousRow)) rowDisplayTime = performance.now();

  const successor = fields.find((field) => getFieldKey(field) === focusedKey) ?? fields.find((field) => focused.name && field.name === focused.name);
  if (successor && focused === editedField) { // text that was typed while the view loaded belongs to the new view
    drafts.delete(focusedKey);
    drafts.set(getFieldKey(successor), focused);
  }
  for (const field of fields) {
    const draft = drafts.get(getFieldKey(field)), property = { checkbox: "checked", radio: "checked", file: "files" }[field.type] ?? "value";
    if (!draft) continue;
    field[property] = draft[property];
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }
  view.querySelectorAll("details, [data-load]").forEach((section, index) => {
    if (section.matches("details")) section.open = sections[index]?.open ?? (section.open && !collapsedIds.has(section.id));
    else if (sections[index]) section.replaceWith(sections[index]);
    else if (!section.matches("details > *")) loadFragment(section);
  });
  for (const time of view.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }

  const position = (route === previous.route ? getRow() === previousRow : route?.startsWith("history")) && positions.get(route);
  scrollTo(0, position?.top ?? 0);
  const target = isTyping ? successor : (document.getElementById(position?.id) ?? view.querySelector("[data-focus]"));
  target?.focus({ preventScroll: true });
  if (isTyping && successor?.selectionStart != null) successor.setSelectionRange(focused.selectionStart, focused.selectionEnd);
  if (isTyping && successor !== document.activeElement) suspendShortcuts(Infinity);
  view.dispatchEvent(new Event("render"));
  const placeholder = view.querySelector("[data-retry]");
  if (placeholder) setTimeout(() => placeholder.isConnected && !pendingRequest && reloadView(), RETRY_DELAY_MS);
  else busyIndicator.hidden = true;
}

async function loadFragment(element) {
  const result = await sendRequest(element.dataset.load);
  if (result) element.innerHTML = result.response.ok ? result.text : "This could not be loaded.";
  element.closest("details")?.scrollIntoView({ block: "nearest" });
}

function reloadView() {
  return navigateTo(location.hash.slice(1) || "home");
}

// Renews this tab's row lease, shows the progress of a scan, and detects a stale view or a lost connection.
async function pollStatus() {
  const data = getViewData(), isIdle = () => data === getViewData() && !pendingRequest;
  const result = await sendRequest(`status?row=${getRow() ?? ""}&log_length=${data.logLength}`, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
  if (result?.response.ok) {
    const { description, done, total, alert, has_new_answers } = JSON.parse(result.text);
    const [caption, progressBar] = busyIndicator.children;
    busyIndicator.hidden = !(pendingRequest || view.querySelector("[data-retry]"));
    caption.textContent = `${description || "Waiting for the job"}${done ? `: ${done.toLocaleString()} rows` : "…"}`;
    if (total) progressBar.value = done / total;
    else progressBar.removeAttribute("value");
    if (offlineDialog.open) {
      const row = getRow();
      offlineDialog.close();
      await reloadView();
      if (row && getRow() !== row) showError(`Row ${row} was answered or reassigned while this tab was offline.`);
    }
    if (alert && alert !== data.alert && isIdle()) showError((data.alert = alert));
    if (has_new_answers && isIdle() && view.querySelector("[data-refresh]")) {
      const refreshed = await sendRequest(data.route);
      if (refreshed?.response.ok && isIdle() && !view.matches(":active")) renderView(refreshed.text, { isRefresh: true });
    }
  }
  setTimeout(pollStatus, busyIndicator.hidden ? POLL_INTERVAL_MS : RETRY_DELAY_MS);
}

// In a non-Latin layout, a key has the shortcut of the Latin key at its position.
function getShortcut({ key, code }) {
  if (/^[a-z\d/]$/i.test(key)) return key.toLowerCase();
  if (code === "Slash") return "/";
  return /^[!-~]$/.test(key) ? undefined : /^(?:Key|Digit)(.)$/.exec(code)?.[1].toLowerCase();
}

addEventListener("hashchange", ({ newURL }) => navigateTo(new URL(newURL).hash.slice(1) || "home"));
addEventListener("pointerdown", () => suspendShortcuts(0));

view.addEventListener("toggle", ({ target }) => {
  if (target.id) collapsedIds[target.open ? "delete" : "add"](target.id);
  if (target.open) target.querySelectorAll("[data-load]").forEach(loadFragment);
}, true);

view.addEventListener("input", ({ target }) => {
  drafts.set(getFieldKey(target), target);
  if (pendingRequest) pendingRequest.editedField = target;
  if (target.id === "name") sessionStorage.name = target.value;
});

view.addEventListener("change", ({ target }) => target.id === "name" && sendRequest("status")); // which stores the name

view.addEventListener("submit", (event) => {
  event.preventDefault();
  const { target: form, submitter, timeStamp } = event;
  if (pendingRequest || (submitter?.name === "answer" && timeStamp < rowDisplayTime + MIN_DISPLAY_MS)) {
    return showHint("That key was not taken: the page was not ready for it.");
  }
  const action = submitter?.getAttribute("formaction") ?? form.getAttribute("action");
  const fields = new FormData(form, submitter);
  if (form.method === "post") return navigateTo(action, form, fields);
  for (const [key] of getDrafts(form)) drafts.delete(key);
  document.activeElement.blur();
  location.hash = `${action}?${new URLSearchParams(fields)}`;
});

view.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault(); // a double click
  if (event.target.closest("a")?.hash === location.hash && !pendingRequest) reloadView();
});

addEventListener("keydown", (event) => {
  const { key, target, timeStamp } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (key === "Escape") showError("");
  if (key === "Escape" || key === "Enter") suspendShortcuts(0);
  if (target.matches(TEXT_FIELDS)) {
    // Enter in the kind or note field must not submit the form, whose first button records a label.
    if (key === "Escape" || (key === "Enter" && target.matches("[data-no-submit], #name"))) {
      event.preventDefault();
      target.blur();
    }
    return;
  }
  const shortcut = getShortcut(event);
  if (!shortcut && key.length === 1 && timeStamp < typingDeadline) { // a space or punctuation within text
    event.preventDefault();
    suspendShortcuts(Math.max(typingDeadline, timeStamp + TYPING_PAUSE_MS));
  }
  if (!shortcut) return;
  event.preventDefault();
  if (event.repeat) return;
  const element = offlineDialog.open ? null : view.querySelector(`[data-key="${shortcut}"]`);
  const isStray = pendingRequest && element?.matches("button:not([name=answer])"); // a word such as "nurse"
  if (timeStamp < typingDeadline || !element || isStray) {
    const opensField = timeStamp >= typingDeadline && "kt/".includes(shortcut); // so the text may follow a pause
    suspendShortcuts(opensField ? Infinity : Math.max(typingDeadline, timeStamp + TYPING_PAUSE_MS));
  } else if (element.matches("input, [data-confirm]")) {
    element.focus();
    if (pendingRequest) element.select?.(); // its text was submitted with the previous row
  } else element.click();
  if (element?.matches("summary")) element.scrollIntoView({ block: "center" });
});

reloadView();
setTimeout(pollStatus, RETRY_DELAY_MS);
