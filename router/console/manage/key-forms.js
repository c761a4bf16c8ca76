// The forms that make, change and revoke a key, as options of a `FormDialog`.

import { el } from "../dom.js";
import { utc } from "../format.js";
import { field, input, readAccount, select } from "./fields.js";
import { edited } from "./form-dialog.js";
import { quotaFields, quotaOf, readQuota } from "./quota.js";

export const OPEN_CLUSTER =
  "This cluster is open: anyone who can reach it is an admin. Its first key closes it, " +
  "and every client then needs a key.";
const NO_ADMIN = "Making one will then take the command line and access to the database.";
const SCOPES = {
  ordinary: "Ordinary: calls the models",
  "read-only": "Read-only: sees these pages and /metrics",
  admin: "Admin: calls the models, and administers",
};

export function scopeOf(key) {
  if (key.read_only) return "read-only";
  return key.admin ? "admin" : "ordinary";
}

export function newKeyForm({ api }, isFirst, keys) {
  const names = [...new Set(keys.map((key) => key.account))].sort();
  const options = names.map((value) => el("option", { value }));
  const known = el("datalist", { id: "known-accounts" }, options);
  const account = input("account", { list: known.id, placeholder: "default" });
  const warn = ({ scope }) => {
    if (!isFirst) return "";
    if (scope === "admin") return `${OPEN_CLUSTER} This tab stays signed in, with the new key.`;
    return `${OPEN_CLUSTER} There will be no admin key. ${NO_ADMIN}`;
  };
  const save = (values) => {
    const scope = { admin: values.scope === "admin", read_only: values.scope === "read-only" };
    const body = { account: readAccount(values.account) || null, ...scope, ...readKey(values) };
    return api.admin("POST", "keys", { body });
  };
  const content = [
    field("Account", account, "A new name starts a new account."),
    known,
    field("Scope", select("scope", SCOPES, isFirst ? "admin" : "ordinary")),
    keyFields({ name: "" }),
  ];
  return { title: "New key", content, action: "Make the key", warn, save };
}

export function changeKeyForm({ api, caller }, key, keys) {
  const expiry = readTime(shownTime(key.expires_at));
  const changes = (values) =>
    edited({ name: key.name, expires_at: expiry, ...quotaOf(key) }, readKey(values));
  return {
    title: "Change key",
    content: [identity(key), keyFields(key)],
    action: "Save",
    warn: (values) =>
      values.expires_at && lossOf(key, caller, keys, "you will be signed out when it expires"),
    save: (values) => api.admin("PATCH", `keys/${key.id}`, { body: changes(values) }),
  };
}

export function revokeKeyForm({ api, caller }, key, keys) {
  const effects =
    "The key stops working within a second. Its running requests end with an error, and its " +
    "unfinished batches are cancelled. Its usage stays on record. This cannot be undone.";
  const isLast = keys.every((other) => other.id === key.id || other.status === "revoked");
  const reopening = isLast ? " A cluster started with --open will be open to anyone again." : "";
  return {
    title: "Revoke this key?",
    content: [identity(key), el("p", {}, effects)],
    action: "Revoke the key",
    tone: "danger",
    warn: () => lossOf(key, caller, keys, "you will be signed out") + reopening,
    save: () => api.admin("DELETE", `keys/${key.id}`),
  };
}

/** The caution for ending `key`, if it is the caller's own. */
function lossOf(key, caller, keys, consequence) {
  if (key.id !== caller.key_id) return "";
  const isAdmin = (other) => other.status === "active" && scopeOf(other) === "admin";
  const isLast = !keys.some((other) => other.id !== key.id && isAdmin(other));
  const last = isLast ? ` No admin key will be left. ${NO_ADMIN}` : "";
  return `You are signed in with this key, so ${consequence}.${last}`;
}

function identity(key) {
  const name = key.name && [el("bdi", {}, key.name), " · "];
  const facts = ` · ${scopeOf(key)} · account ${key.account}`;
  return el("p", { class: "subject" }, name, el("code", {}, key.id), facts);
}

function keyFields(key) {
  const value = shownTime(key.expires_at);
  const expiry = input("expires_at", { type: "datetime-local", value, max: "9999-12-31T23:59" });
  return [
    field("Name", input("name", { value: key.name, placeholder: "Who or what uses it" })),
    field("Expires (UTC)", expiry, "If empty, it never does."),
    quotaFields(key, "None"),
    el("p", { class: "hint" }, "The account's limits and budget apply too."),
  ];
}

function readKey(values) {
  return { name: values.name, expires_at: readTime(values.expires_at), ...readQuota(values) };
}

function shownTime(time) {
  return time ? utc(time).slice(0, 16).replace(" ", "T") : "";
}

function readTime(shown) {
  return shown ? `${shown}:00Z` : null;
}
