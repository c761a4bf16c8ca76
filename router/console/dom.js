// Builds elements. A string child always becomes a text node, so no name or reply can be markup.

export function el(tag, attributes, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Changes only the nodes that differ, so selection, focus and scrolling survive a refresh. */
export function patch(parent, ...children) {
  const wanted = present(children).map((item) => (item instanceof Node ? item : new Text(item)));
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old instanceof Text && node instanceof Text) rewrite(old, node.data);
    else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, ...node.childNodes);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function rewrite(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

function fill(node, { style, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  Object.assign(node.style, style); // the CSP forbids a `style` attribute
  node.append(...present(children));
  return node;
}

function present(children) {
  return children.flat(Infinity).filter(Boolean);
}
