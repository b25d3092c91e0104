// The behaviour of single controls. page.js dispatches "render" on #view after it replaces the view.

const view = document.getElementById("view");

function showNearestStep(slider) {
  const steps = [...slider.form.children];
  const getDistance = (step) => Math.abs(step.dataset.position - slider.value);
  const nearest = steps.reduce((best, step) => (getDistance(step) < getDistance(best) ? step : best));
  for (const step of steps) step.hidden = step.disabled = step !== nearest;
}

function filterColumns(input) {
  const words = input.value.toLowerCase().split(/\s+/);
  for (const element of input.parentElement.querySelectorAll("[data-column]")) {
    element.hidden = !words.every((word) => element.dataset.column.toLowerCase().includes(word));
  }
}

view.addEventListener("input", ({ target }) => target.matches(".column-filter") && filterColumns(target));
view.addEventListener("render", () => view.querySelectorAll("#threshold").forEach(showNearestStep));
view.addEventListener("input", ({ target }) => target.id === "threshold" && showNearestStep(target));
view.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.target.id !== "threshold") return;
  event.preventDefault();
  event.target.form.querySelector("button:enabled")?.click();
});
