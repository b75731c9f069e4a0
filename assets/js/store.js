// Tables of keyed values, as Python last sent them. Drawing reads these and nothing else, so the
// same canvas works from a socket or from tables embedded in a file.

export class Store {
  #tables = new Map();
  #watchers = [];

  table(name) {
    if (!this.#tables.has(name)) this.#tables.set(name, new Map());
    return this.#tables.get(name);
  }

  /** Calls `watcher` with each delta, after it is applied. */
  watch(watcher) {
    this.#watchers.push(watcher);
  }

  apply(delta) {
    for (const [name, changes] of Object.entries(delta)) {
      const table = this.table(name);
      for (const [key, value] of Object.entries(changes)) {
        if (value === null) table.delete(key);
        else table.set(key, value);
      }
    }
    for (const watcher of this.#watchers) watcher(delta);
  }

  clear() {
    for (const table of this.#tables.values()) table.clear();
  }
}
