"use strict";

const REFRESH_MS = 2000;

/** Fetches from the console. Resolves to null, and says so on the page, if there is no good answer. */
async function ask(address) {
  const response = await fetch(address).catch(() => null);
  if (response?.status === 401) location.reload();
  document.getElementById("offline").hidden = Boolean(response?.ok);
  return response?.ok ? response : null;
}

// What the server last sent, since the page itself changes as its reader opens things.
const live = new Map([...document.querySelectorAll("[data-live]")].map((part) => [part, part.innerHTML]));

async function refresh() {
  try {
    const response = !document.hidden && (await ask(location.href));
    if (!response) return;
    const fresh = new DOMParser().parseFromString(await response.text(), "text/html");
    for (const [part, before] of live) {
      const now = fresh.getElementById(part.id);
      if (now.innerHTML === before) continue;
      live.set(part, now.innerHTML);
      for (const { id } of part.querySelectorAll("details[open]")) fresh.getElementById(id).open = true;
      part.replaceChildren(...now.childNodes);
    }
  } finally {
    setTimeout(refresh, REFRESH_MS);
  }
}
if (live.size) setTimeout(refresh, REFRESH_MS);

document.addEventListener("click", (event) => {
  const question = event.target.dataset.confirm;
  if (question && !confirm(question)) event.preventDefault();
  const link = event.target.closest(".rows tbody tr")?.querySelector("a");
  if (link && !event.target.closest("a") && getSelection().isCollapsed) link.click();
});

document.querySelector(".filters [name=flagged]")?.addEventListener("change", (event) => event.target.form.submit());
