// Finds misspelt keys and types in schemas and tools. JSON Schema ignores unknown keys, so a typo
// would otherwise change the reply silently.

const words = (text) => text.trim().split(/\s+/);

const TYPES = words("string number integer boolean object array null");
const SUBSCHEMA_KEYS = words(`
  items prefixItems additionalItems unevaluatedItems contains additionalProperties
  unevaluatedProperties propertyNames anyOf oneOf allOf not if then else contentSchema`);
const SCHEMA_MAP_KEYS = words(`
  properties patternProperties dependentSchemas dependencies $defs definitions`);
const KEYWORDS = [
  ...words(`
    type required description title enum const default examples format pattern minimum maximum
    exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength minItems maxItems uniqueItems
    minContains maxContains minProperties maxProperties dependentRequired contentEncoding
    contentMediaType deprecated readOnly writeOnly $ref $schema $id $anchor $comment $vocabulary
    $dynamicRef $dynamicAnchor $recursiveRef $recursiveAnchor id nullable example discriminator`),
  ...SCHEMA_MAP_KEYS,
  ...SUBSCHEMA_KEYS,
];
const WRAPPER_KEYS = words("name description schema strict");
const TOOL_KEYS = words(`
  type function custom name description parameters strict format defer_loading`);
// Names from other languages and APIs, which are too distant for edit distance to match.
const SYNONYMS = {
  string: words("str text"),
  integer: words("int long"),
  number: words("float double decimal"),
  boolean: words("bool"),
  array: words("list tuple"),
  object: words("dict map"),
  null: words("none"),
  minimum: words("min"),
  maximum: words("max"),
  properties: words("props property fields"),
  description: words("desc"),
  parameters: words("params arguments args schema inputschema"),
};
const MAX_DEPTH = 200; // the server refuses a schema long before this

/** Each finding has a `text`, and `isTypo` if the user is unlikely to have meant it. */
export function checkFormat(format) {
  if (!isObject(format)) return [];
  if ("schema" in format) {
    const inner = checkSchema(format.schema, ["schema"]);
    return [...checkKeys(format, WRAPPER_KEYS, [], "field of a format"), ...inner];
  }
  return [...checkSchema(format, [], [...WRAPPER_KEYS, ...KEYWORDS])];
}

export function checkTools(tools) {
  return [tools].flat().flatMap((tool, index) => {
    if (!isObject(tool)) return [];
    const parts = [tool, tool.function, tool.custom].filter(isObject);
    const path = [parts.find((part) => typeof part.name === "string")?.name ?? `tool ${index + 1}`];
    return [
      ...checkValue(tool.type ?? "function", ["function", "custom"], path, "type of tool"),
      ...parts.flatMap((part) => [
        ...checkKeys(part, TOOL_KEYS, path, "field of a tool"),
        ...checkSchema(part.parameters, [...path, "parameters"]),
      ]),
    ];
  });
}

function* checkSchema(schema, path, keywords = KEYWORDS) {
  if (path.length > MAX_DEPTH) return;
  if (Array.isArray(schema)) {
    for (const [index, each] of schema.entries()) yield* checkSchema(each, [...path, index]);
  }
  if (!isObject(schema)) return;
  yield* checkKeys(schema, keywords, path, "schema keyword");
  for (const type of [schema.type ?? []].flat()) yield* checkValue(type, TYPES, path, "type");
  yield* checkRequired(schema, path);
  for (const [key, value] of Object.entries(schema)) {
    // The contents of a misspelt keyword are checked too, so that one pass finds every typo.
    const keyword = keywords.includes(key) ? key : nearest(key, keywords);
    if (SUBSCHEMA_KEYS.includes(keyword)) yield* checkSchema(value, [...path, key]);
    if (!SCHEMA_MAP_KEYS.includes(keyword) || !isObject(value)) continue;
    for (const name of Object.keys(value)) yield* checkSchema(value[name], [...path, key, name]);
  }
}

function* checkKeys(object, known, path, kind) {
  for (const key of Object.keys(object)) {
    if (known.includes(key) || key.startsWith("x-")) continue;
    const likely = nearest(key, known);
    yield finding(path, `"${key}" is not a ${kind}`, likely, Boolean(likely));
  }
}

function* checkValue(value, known, path, kind) {
  if (typeof value !== "string" || known.includes(value)) return;
  yield finding(path, `"${value}" is not a ${kind}`, nearest(value, known), true);
}

/** A schema may require a property that it does not describe, so only a near miss is a typo. */
function* checkRequired({ required, properties }, path) {
  if (!Array.isArray(required) || !isObject(properties)) return;
  const listed = new Set(required);
  const optional = Object.keys(properties).filter((name) => !listed.has(name));
  const unknown = [...listed].filter((name) => !Object.hasOwn(properties, name));
  for (const name of unknown.slice(0, 20)) {
    const likely = nearest(String(name), optional);
    if (likely) yield finding(path, `"${name}" is required, but is no property`, likely, true);
  }
}

function finding(path, fault, likely, isTypo) {
  const where = path.length ? ` (in ${path.join(".")})` : "";
  const advice = likely ? ` Did you mean "${likely}"?` : isTypo ? "" : " It has no effect.";
  return { text: `${fault}${where}.${advice}`, isTypo };
}

/** The known word that `word` most likely stands for, if any is close. */
function nearest(word, known) {
  const plain = (text) => text.toLowerCase().replace(/[\s_$-]/g, "");
  const given = plain(word);
  const meant = Object.keys(SYNONYMS).find((each) => SYNONYMS[each].includes(given));
  if (known.includes(meant)) return meant;
  let [best, limit] = [null, given.length < 3 ? 0 : given.length < 6 ? 1 : 2];
  for (const each of known) {
    const other = plain(each);
    const edits = Math.abs(other.length - given.length) > limit ? Infinity : distance(given, other);
    if (edits <= limit) [best, limit] = [each, edits - 1];
  }
  return best;
}

/** The edit distance, in which a swap of two neighbouring letters counts as one edit. */
function distance(a, b) {
  let [older, last] = [[], Array.from({ length: b.length + 1 }, (_, j) => j)];
  for (let i = 1; i <= a.length; i++) {
    const row = [i];
    for (let j = 1; j <= b.length; j++) {
      row[j] = Math.min(last[j] + 1, row[j - 1] + 1, last[j - 1] + (a[i - 1] !== b[j - 1]));
      const isSwap = i > 1 && j > 1 && a[i - 1] === b[j - 2] && a[i - 2] === b[j - 1];
      if (isSwap) row[j] = Math.min(row[j], older[j - 2] + 1);
    }
    [older, last] = [last, row];
  }
  return last[b.length];
}

function isObject(value) {
  return Boolean(value) && typeof value === "object" && !Array.isArray(value);
}
