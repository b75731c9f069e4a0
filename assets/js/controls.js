// Turns clicks, forms and keys outside the canvas into commands for `run`.

const TYPING = "input:not([type=checkbox]), select, textarea";
const FOCUSABLE = ":is(button, input, select, textarea, summary):not(:disabled, [hidden])";

export function listenToControls(root, keys, run) {
  const commandOf = (element) => JSON.parse(element.dataset.do);
  const fieldsOf = (form) => Object.fromEntries(new FormData(form));

  root.addEventListener("run", (event) => run(event.detail));
  root.addEventListener("contextmenu", (event) => {
    if (event.target.closest("canvas, .backdrop, .context")) event.preventDefault();
  });
  root.addEventListener("click", ({ target, detail }) => {
    for (const menu of root.querySelectorAll("details.menu[open]")) {
      if (!menu.firstElementChild.contains(target)) menu.open = false;
    }
    const control = target.closest("[data-do]:not(form)");
    if (!control || control.disabled) return;
    // After a mouse click, Space should pan and not press the button again.
    if (detail) control.blur();
    if (control.closest("[data-closes]")) run({ do: "escape" });
    run(commandOf(control));
  });
  root.addEventListener("submit", (event) => {
    event.preventDefault();
    const form = event.target;
    if ("fields" in form.dataset) return run({ ...commandOf(form), fields: fieldsOf(form) });
    run(commandOf(form));
    document.activeElement.blur();
  });
  root.addEventListener("input", ({ target }) => {
    const { input, redraft, upload } = target.dataset;
    const form = target.closest("[data-draft]")?.dataset.draft;
    const value = target.type === "checkbox" && !target.checked ? "" : target.value;
    if (form && target.name) run({ do: "draft", form, name: target.name, value });
    if (input) run({ do: input, value: target.value });
    if (input && target.matches("select")) target.blur();
    if (redraft) run({ do: redraft, fields: fieldsOf(target.form) });
    if (upload && target.files.length) send(target.files[0], target.form.elements[upload], run);
  });

  const onKeyDown = (event) => {
    // Streamlit has shortcuts of its own on the document.
    event.stopPropagation();
    const inDialog = root.querySelector("[role=dialog]");
    if (inDialog && event.key === "Tab") return keepFocus(inDialog, event);
    if (event.key === "Enter" && event.target.matches("[data-do][tabindex]")) {
      return event.target.click();
    }
    if (event.key === "Escape") {
      if (root.classList.contains("carrying")) return root.dispatchEvent(new Event("canceldrag"));
      if (!inDialog && event.target.matches(TYPING)) return event.target.blur();
    } else if (inDialog || event.target.matches(TYPING)) return;
    if (event.key === " ") root.dataset.space = "";
    const command = keys.get(nameOf(event));
    if (!command) return;
    event.preventDefault();
    if (root.querySelector("[role=menu]") && command.do !== "escape") run({ do: "escape" });
    run(command);
  };
  addEventListener("keydown", onKeyDown, true);
  addEventListener("keyup", ({ key }) => key === " " && delete root.dataset.space, true);
  addEventListener("blur", () => delete root.dataset.space);
}

/** Tab goes round inside a dialog. */
function keepFocus(dialog, event) {
  const stops = [...dialog.querySelectorAll(FOCUSABLE)];
  if (event.shiftKey) stops.reverse();
  event.preventDefault();
  stops[(stops.indexOf(document.activeElement) + 1) % stops.length].focus();
}

function nameOf({ key, ctrlKey, metaKey, shiftKey, altKey }) {
  const modifiers = ctrlKey || metaKey ? `Mod+${shiftKey ? "Shift+" : ""}` : "";
  return (altKey ? "Alt+" : "") + modifiers + (key?.length === 1 ? key.toUpperCase() : key);
}

/** Uploads a file, and puts the path that the server keeps it under into `field`. */
async function send(file, field, run) {
  const { form } = field;
  field.value = `Uploading ${file.name}…`;
  form.inert = true;
  try {
    const url = `/hetq/upload?${new URLSearchParams({ name: file.name, role: field.name })}`;
    const response = await fetch(url, { method: "POST", body: file });
    if (!response.ok) throw new Error(await response.text());
    field.value = (await response.json()).path;
  } catch (error) {
    field.value = "";
    run({ do: "toast", tone: "error", text: `The upload failed. ${error.message}` });
  } finally {
    form.inert = false;
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }
}
