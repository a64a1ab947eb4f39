// A part's charts and pictures are drawn when it is opened, so a report of many runs loads quickly.
function draw() {
  const shown = selector => [...document.querySelectorAll(selector)].filter(x => !x.closest("details:not([open])"));
  for (const data of shown(".plot > script")) {
    const plot = data.parentElement, figure = JSON.parse(data.textContent);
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
for (const part of document.querySelectorAll("details")) part.addEventListener("toggle", draw);

for (const heading of document.querySelectorAll(".levels th:has(button)")) {
  heading.addEventListener("click", () => {
    const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const body = heading.closest("table").tBodies[0];
    body.append(...[...body.rows].sort((...rows) => {
      const [a, b] = rows.map(row => row.cells[heading.cellIndex]);
      if (!a.dataset.value) return sign * a.textContent.localeCompare(b.textContent, undefined, {numeric: true});
      const [x, y] = [a, b].map(cell => Number(cell.dataset.value));
      return isNaN(x) - isNaN(y) || sign * (x - y) || 0;  // unknown values go last
    }));
  });
}
