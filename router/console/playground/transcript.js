// The list of turns. It follows a growing reply, unless its reader has scrolled away.

const NEAR_PX = 60;

export class Transcript {
  #scroller;
  #list;
  #height = 0;

  constructor(scroller) {
    this.#scroller = scroller;
    this.#list = scroller.querySelector(".turns");
    new ResizeObserver(() => this.#keepBottom()).observe(scroller);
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

  /** A composer that grows must not cover the end of the last reply. */
  #keepBottom() {
    const { clientHeight } = this.#scroller;
    this.#scroller.scrollTop += Math.max(0, this.#height - clientHeight);
    this.#height = clientHeight;
  }
}
