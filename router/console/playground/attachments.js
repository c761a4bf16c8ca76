// The images that wait to be sent with a message.

import { el } from "../dom.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
const MAX_MIB = 20; // every later turn resends the image, and must fit the body limit

export class Attachments {
  #node;
  #onChange;
  #images = [];

  constructor(node, onChange) {
    this.#node = node;
    this.#onChange = onChange;
  }

  get images() {
    return this.#images;
  }

  set images(images) {
    this.#images = images;
    this.#node.replaceChildren(...images.map((image) => this.#thumbnail(image)));
    this.#onChange();
  }

  async add(file) {
    const { name, type, size } = file;
    if (!TYPES.includes(type)) throw new Error(`${name} is not a PNG, JPEG, WebP or GIF image.`);
    if (size > MAX_MIB * 2 ** 20) throw new Error(`${name} is larger than ${MAX_MIB} MiB.`);
    const url = await dataUrl(file);
    this.images = [...this.images, { name, url }];
  }

  #thumbnail(image) {
    const title = `Remove ${image.name}`;
    const img = el("img", { src: image.url, alt: "" });
    const button = el("button", { type: "button", title, "aria-label": title }, img);
    button.addEventListener("click", ({ detail: clicks }) => {
      if (clicks > 1) return; // the next thumbnail has moved under a double click
      this.images = this.images.filter((other) => other !== image);
    });
    return button;
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}
