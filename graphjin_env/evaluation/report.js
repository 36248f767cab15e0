// Transcripts are built when they are opened, and only ever as text.
let texts;

function fill(episode) {
  if (!episode.dataset.parts) return;
  texts ??= JSON.parse(document.getElementById("texts").textContent);
  JSON.parse(episode.dataset.parts).forEach((index, position) => {
    episode.appendChild(document.createElement(position % 2 ? "pre" : "h4")).textContent = texts[index];
  });
  delete episode.dataset.parts;
}

function openLinked() {
  const episode = document.getElementById(location.hash.slice(1));
  if (!episode?.matches(".episode")) return;
  if (episode.matches(".is-passed")) document.getElementById("failures-only").checked = false;
  episode.open = true;
  episode.scrollIntoView();
}

document.addEventListener("toggle", (event) => fill(event.target), true);
window.addEventListener("hashchange", openLinked);
openLinked();
