// Returns the matching elements that are not inside a closed section.
function shown(selector) {
  return [...document.querySelectorAll(selector)].filter(element => !element.closest("details:not([open])"));
}

// A section's charts and pictures are drawn when it is opened, so a report of many runs loads quickly.
function draw() {
  for (const data of shown(".plot > script")) {
    const plot = data.parentElement;
    const figure = JSON.parse(data.textContent);
    data.remove();
    // Plotly's full toolbar covers the legend, and offers to upload the chart.
    const modeBarButtons = [["toImage", "resetScale2d"]];
    Plotly.newPlot(plot, figure.data, figure.layout, {responsive: true, displaylogo: false, modeBarButtons});
  }
  for (const image of shown("img:not([src])[data-picture]")) {
    image.src = pictures[image.dataset.picture];
  }
}
draw();
for (const section of document.querySelectorAll("details")) section.addEventListener("toggle", draw);

// Orders two cells of a column. `sign` is 1 for ascending order, and -1 for descending.
function compareCells(first, second, sign) {
  if (!first.dataset.value) {
    return sign * first.textContent.localeCompare(second.textContent, undefined, {numeric: true});
  }
  const firstValue = Number(first.dataset.value);
  const secondValue = Number(second.dataset.value);
  // Unknown values go last, in either order.
  if (isNaN(firstValue)) return isNaN(secondValue) ? 0 : 1;
  if (isNaN(secondValue)) return -1;
  return sign * (firstValue - secondValue);
}

for (const heading of document.querySelectorAll(".levels th:has(button)")) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = heading.closest("table").tBodies[0];
    const column = heading.cellIndex;
    const rows = [...body.rows].sort((a, b) => compareCells(a.cells[column], b.cells[column], sign));
    body.append(...rows);
  });
}
