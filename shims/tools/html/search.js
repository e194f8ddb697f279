const search = document.getElementById("search");
const found = document.getElementById("found");
const rows = [...document.querySelectorAll("tbody tr")];
const boxes = [...document.querySelectorAll(".box")];

function filter() {
  const words = search.value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (element) => words.every((word) => element.textContent.toLowerCase().includes(word));
  for (const row of rows) row.hidden = !matches(row);
  for (const box of boxes) box.classList.toggle("dim", !matches(box));
  found.textContent = words.length ? `${rows.filter((row) => !row.hidden).length} of ${rows.length} rows` : "";
}

search.addEventListener("input", filter);
search.value ||= new URLSearchParams(location.search).get("q") ?? "";
filter();
