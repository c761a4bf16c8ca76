// The list of turns. It scrolls with a growing reply, unless the user has scrolled away.

const NEAR_PX = 60;

export class Transcript {
  #scroller;
  #list;
  // Both are remembered, because a hidden view has no geometry to read them from.
  #isFollowing = true;
  #top = 0;

  constructor(scroller) {
    this.#scroller = scroller;
    this.#list = scroller.querySelector(".turns");
    scroller.addEventListener("scroll", () => this.#noteScroll());
    // Its size changes when the view comes back, and when the composer grows.
    const keepPlace = () => this.#scrollTo(this.#isFollowing ? Infinity : this.#top);
    new ResizeObserver(keepPlace).observe(scroller);
  }

  add(...nodes) {
    this.#list.append(...nodes);
    this.#isFollowing = true;
    this.#scrollTo(Infinity);
  }

  follow(grow) {
    this.#noteScroll();
    grow();
    if (this.#isFollowing) this.#scrollTo(Infinity);
  }

  clear() {
    this.#list.replaceChildren();
    this.#isFollowing = true;
  }

  #noteScroll() {
    const { scrollHeight, scrollTop, clientHeight } = this.#scroller;
    if (!clientHeight || scrollTop === this.#top) return;
    const slack = scrollTop > this.#top ? NEAR_PX : 2; // any upward scroll stops following
    this.#isFollowing = scrollHeight - scrollTop - clientHeight < slack;
    this.#top = scrollTop;
  }

  #scrollTo(top) {
    if (!this.#scroller.clientHeight || !this.#list.hasChildNodes()) return;
    this.#scroller.scrollTop = Math.min(top, this.#scroller.scrollHeight);
    this.#top = this.#scroller.scrollTop;
  }
}
