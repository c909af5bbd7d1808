// Keeps the report current, but never moves what someone is reading, choosing or typing.
const say = (text) => (document.getElementById("fresh").textContent = text);
let read = new Date().toLocaleTimeString();

const isInUse = () =>
  document.querySelector("details[open], input:focus, select:focus") ||
  [...document.querySelectorAll("nav input:not([type=hidden])")].some((input) => input.value) ||
  !getSelection().isCollapsed;

async function refresh() {
  const began = Date.now();
  try {
    const text = document.hidden || isInUse() ? "" : await (await fetch(location.href)).text();
    if (text && !isInUse()) {
      const page = new DOMParser().parseFromString(text, "text/html");
      if (!page.getElementById("fresh")) throw new Error("not the report");
      document.body.replaceWith(page.body);
      document.title = page.title;
      read = new Date().toLocaleTimeString();
    }
    say(isInUse() ? `Read at ${read}; paused while in use` : `Read at ${read}`);
  } catch {
    say(`Read at ${read}; otel-gpu ui does not answer`);
  }
  // Reading takes the server no more than a quarter of its time.
  setTimeout(refresh, Math.max(3000, 3 * (Date.now() - began)));
}

if (document.getElementById("fresh")) {
  say(`Read at ${read}`);
  document.addEventListener("change", (event) => event.target.matches("#choice select") && event.target.form.submit());
  setTimeout(refresh, 3000);
}
