// Puts words and numbers on the page. All text goes through textContent, so no name becomes markup.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

// Leaves equal text alone, so that a selection lasts and a screen reader does not repeat it.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function span(text) {
  const element = document.createElement("span");
  element.textContent = text;
  return element;
}

export const rounded = (value, digits = 3) => String(Number(value.toPrecision(digits)));

export const duration = (seconds) => (seconds < 1 ? `${rounded(seconds * 1000, 2)} ms` : `${rounded(seconds)} s`);

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export const joined = (...parts) => parts.filter(Boolean).join(" · ");
