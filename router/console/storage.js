// Session storage, which lasts as long as the tab.

const PREFIX = "baton-";

/** Returns null if nothing is stored, or if the browser blocks storage. */
export function load(name) {
  return attempt(() => sessionStorage.getItem(PREFIX + name));
}

/** An empty `text` removes the entry. */
export function store(name, text) {
  attempt(() => {
    sessionStorage.removeItem(PREFIX + name);
    if (text) sessionStorage.setItem(PREFIX + name, text);
  });
}

/** One account's drafts and settings. Opening it erases any other account's from the tab. */
export class AccountStorage {
  static #NAMES = ["account", "draft", "images", "settings"];
  #account;

  static erase() {
    for (const name of AccountStorage.#NAMES) store(name, "");
  }

  constructor(account) {
    this.#account = account;
    if (load("account") !== account) AccountStorage.erase();
    store("account", account);
  }

  load(name) {
    return JSON.parse(load(name));
  }

  /** Ignores late writes from an unloading page, which must not reach the next account. */
  store(name, value) {
    if (load("account") === this.#account) store(name, JSON.stringify(value));
  }
}

function attempt(use) {
  try {
    return use();
  } catch {
    return null;
  }
}
