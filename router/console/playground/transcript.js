// The list of turns. It follows a growing reply, unless its reader has scrolled away.

const NEAR_PX = 60;

export class Transcript {
  #scroller;
  #list;

  constructor(scroller) {
    this.#scroller = scroller;
    this.#list = scroller.querySelector(".turns");
  }

  add(...nodes) {
    this.#list.append(...nodes);
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  follow(grow) {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    grow();
    if (scrollHeight - scrollTop - clientHeight < NEAR_PX) this.add();
  }

  clear() {
    this.#list.replaceChildren();
  }
}
