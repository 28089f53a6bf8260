// A menu with data-chooses="x" shows, within its section, only the elements whose data-x lists its value.
for (const menu of document.querySelectorAll("[data-chooses]")) {
  const kind = menu.dataset.chooses;
  const show = () => {
    for (const part of menu.closest("section, main").querySelectorAll(`[data-${kind}]`)) {
      part.hidden = !part.dataset[kind].split(" ").includes(menu.value);
    }
  };
  menu.addEventListener("input", show);
  show();
}
