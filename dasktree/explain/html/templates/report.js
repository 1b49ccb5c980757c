// The interactive tree viewer of the HTML report. It replaces each report's static outline, and creates the
// element for a node only when that node is first shown. A notebook runs this script once per displayed model,
// so it declares no globals and uses no element ids.
//
// The input is JSON from tree_viewer.py: { valueHeading, classLabels, nColors, trees }. Each tree has a title and:
// - Arrays with an entry per node, in breadth-first order: nodeIndices (indices in the full tree), nChildren,
//   nSamples, conditions and predictions. There is also either classDistributions, whose entries are lists of
//   [class index, probability], or deviations, which are the nodes' values scaled to [-1, 1].
// - Objects keyed by node index, for what only some nodes have: nHiddenNodes, equations and splitNotes.
//
// In this file a "row" is the element that displays a node, and a "sample" is a row of the training data.
(() => {
  "use strict";
  const INITIAL_ROWS = 24;
  const MAX_EXPANDED_ROWS = 25000;
  const LAZY_LAYOUT_THRESHOLD = 300; // With more rows than this, the browser lays out only those in view.
  const MAX_INDENT_DEPTH = 16;
  const MAX_PATH_LENGTH = 30;

  const formatCount = (count) => count.toLocaleString("en-US");
  const formatPercent = (fraction) =>
    fraction > 0 && fraction < 0.0005 ? "<0.1%" : `${(100 * fraction).toFixed(1)}%`;

  // append() inserts strings as text nodes, so names from the data are never parsed as markup.
  function createElement(tagName, className, ...children) {
    const element = document.createElement(tagName);
    if (className) element.className = className;
    element.append(...children);
    return element;
  }

  function createButton(label, onclick) {
    return Object.assign(createElement("button", "", label), { type: "button", onclick });
  }

  class TreeViewer {
    constructor(container, data) {
      this.data = data;
      this.rowList = createElement("div", "dt-rows");
      this.rowList.setAttribute("role", "tree");
      this.rowList.onclick = (event) => this.handleClick(event);
      this.rowList.onkeydown = (event) => this.handleKeyDown(event);
      this.status = createElement("span", "dt-status");
      this.status.setAttribute("role", "status");
      this.detailsPanel = createElement("div", "dt-details");

      const toolbar = createElement("div", "dt-toolbar",
        createButton("Expand all", () => this.expandLargestNodes(MAX_EXPANDED_ROWS)),
        createButton("Collapse all", () => this.expandLargestNodes(1)),
        this.status);
      if (data.trees.length > 1) toolbar.prepend(this.createTreeSelector());
      const header = createElement("div", "dt-row dt-header",
        createElement("span", "dt-condition-cell", "Condition"),
        createElement("span", "dt-value-heading", data.valueHeading),
        createElement("span", "dt-count", "Rows"),
        createElement("span", "dt-percent", "Percent"));
      container.replaceChildren(toolbar, createElement("div", "dt-frame", header, this.rowList, this.detailsPanel));
      this.showTree(0);
    }

    createTreeSelector() {
      const selector = createElement("select");
      selector.setAttribute("aria-label", "Tree");
      for (const tree of this.data.trees) selector.append(createElement("option", "", tree.title));
      selector.onchange = () => this.showTree(selector.selectedIndex);
      return selector;
    }

    showTree(treeIndex) {
      this.tree = this.data.trees[treeIndex];
      // Nodes are in breadth-first order, so iterating over the growing array assigns each child its index.
      this.nodes = [{ index: 0, depth: 0, branch: 0, children: [] }];
      for (const parent of this.nodes) {
        for (let branch = 0; branch < this.tree.nChildren[parent.index]; branch++) {
          const child = { index: this.nodes.length, depth: parent.depth + 1, branch, parent, children: [] };
          parent.children.push(child);
          this.nodes.push(child);
        }
      }
      this.rowList.setAttribute("aria-label", this.tree.title);
      this.expandLargestNodes(Math.max(INITIAL_ROWS, 1 + this.tree.nChildren[0]));
    }

    // Expands nodes in descending order of their samples while at most maxRows are visible, and collapses the rest.
    expandLargestNodes(maxRows) {
      const { nSamples } = this.tree;
      let nVisible = 1;
      for (const node of this.nodes.toSorted((a, b) => nSamples[b.index] - nSamples[a.index])) {
        node.isExpanded = (node.parent?.isExpanded ?? true) && nVisible + node.children.length <= maxRows;
        if (node.isExpanded) nVisible += node.children.length;
      }
      this.rowList.replaceChildren(this.collectVisibleRows([this.nodes[0]]));
      this.selectNode(this.nodes[0]);
      this.rowList.scrollTop = 0;
    }

    // Returns a fragment with the rows of the given nodes and of their visible descendants, in preorder.
    collectVisibleRows(nodes) {
      const fragment = document.createDocumentFragment();
      const stack = nodes.toReversed();
      while (stack.length) {
        const node = stack.pop();
        node.row ??= this.createRow(node);
        fragment.append(node.row);
        if (!node.children.length) continue;
        node.row.setAttribute("aria-expanded", Boolean(node.isExpanded));
        if (node.isExpanded) stack.push(...node.children.toReversed());
      }
      return fragment;
    }

    createRow(node) {
      const { conditions, predictions, nSamples, nHiddenNodes, equations } = this.tree;
      const { index, depth } = node;
      const condition = createElement("span", "dt-condition", conditions[index]);
      if (depth > MAX_INDENT_DEPTH) condition.prepend(createElement("span", "dt-badge", `depth ${depth}`), " ");
      if (nHiddenNodes[index]) {
        condition.append(" ", createElement("span", "dt-badge", `${formatCount(nHiddenNodes[index])} nodes omitted`));
      }
      const conditionCell = createElement("span", "dt-condition-cell", condition);
      conditionCell.style.setProperty("--dt-depth", Math.min(depth, MAX_INDENT_DEPTH));
      if (equations[index] && !node.children.length) {
        conditionCell.append(createElement("span", "dt-equation", equations[index]));
      }

      const row = createElement("div", "dt-row",
        conditionCell,
        this.createBar(index),
        createElement("span", "dt-prediction", predictions[index]),
        createElement("span", "dt-count", formatCount(nSamples[index])),
        createElement("span", "dt-percent", formatPercent(nSamples[index] / nSamples[0])));
      row.node = node;
      row.tabIndex = -1;
      row.setAttribute("role", "treeitem");
      row.setAttribute("aria-level", depth + 1);
      row.setAttribute("aria-posinset", node.branch + 1);
      row.setAttribute("aria-setsize", node.parent?.children.length ?? 1);
      return row;
    }

    getColorClass(colorIndex) {
      return `dt-color-${colorIndex % this.data.nColors}`;
    }

    // Returns a stacked bar of class probabilities, or a bar that extends left or right from the center.
    createBar(index) {
      const bar = createElement("span", "dt-bar");
      const appendSegment = (colorIndex, fraction) => {
        const segment = bar.appendChild(createElement("span", this.getColorClass(colorIndex)));
        segment.style.width = `${100 * fraction}%`;
        return segment;
      };
      if (this.tree.classDistributions) {
        for (const [classIndex, probability] of this.tree.classDistributions[index]) {
          appendSegment(classIndex, probability);
        }
      } else {
        const deviation = this.tree.deviations[index];
        const segment = appendSegment(deviation > 0 ? 1 : 0, Math.abs(deviation) / 2);
        segment.style.marginLeft = `${50 + 50 * Math.min(deviation, 0)}%`;
        bar.classList.add("dt-diverging");
      }
      return bar;
    }

    toggleNode(node) {
      if (!node.children.length) return;
      node.isExpanded = !node.isExpanded;
      node.row.setAttribute("aria-expanded", node.isExpanded);
      if (node.isExpanded) node.row.after(this.collectVisibleRows(node.children));
      else while (node.row.nextSibling?.node.depth > node.depth) node.row.nextSibling.remove();
    }

    // Moves the selection. Every change to the visible rows ends here, so this also updates the status line.
    selectNode(node) {
      if (this.selectedNode) {
        this.selectedNode.row.tabIndex = -1;
        this.selectedNode.row.removeAttribute("aria-selected");
      }
      this.selectedNode = node;
      node.row.tabIndex = 0;
      node.row.setAttribute("aria-selected", true);
      const nVisible = this.rowList.childElementCount;
      this.rowList.classList.toggle("dt-many-rows", nVisible > LAZY_LAYOUT_THRESHOLD);
      this.status.textContent = `${formatCount(nVisible)} of ${formatCount(this.nodes.length)} nodes`;
      this.showDetails(node);
    }

    // Fills the panel below the tree with the node's path, class probabilities, leaf model and split notes.
    showDetails(node) {
      const { nodeIndices, conditions, nSamples, predictions, classDistributions, equations, splitNotes } = this.tree;
      const { index } = node;
      const conditionsUpward = [];
      for (let current = node; current.parent; current = current.parent) {
        conditionsUpward.push(conditions[current.index]);
      }
      const path = conditionsUpward.slice(0, MAX_PATH_LENGTH).reverse()
        .map((condition) => createElement("span", "dt-path-step", condition));
      const nOmitted = conditionsUpward.length - path.length;
      if (nOmitted) path.unshift(`${formatCount(nOmitted)} earlier conditions, and `);

      const legend = (classDistributions?.[index] ?? []).map(([classIndex, probability]) =>
        createElement("span", this.getColorClass(classIndex),
          `${this.data.classLabels[classIndex]} ${formatPercent(probability)} `));
      const sampleCount = `${formatCount(nSamples[index])} ${nSamples[index] === 1 ? "row" : "rows"}`;
      const notes = [equations[index] ?? [], splitNotes[index] ?? []].flat();
      this.detailsPanel.replaceChildren(
        createElement("p", "",
          createElement("b", "", `Node ${nodeIndices[index]}`), `: ${predictions[index]} (${sampleCount})`),
        createElement("p", "", ...path),
        createElement("p", "dt-legend", ...legend),
        ...notes.map((note) => createElement("p", "dt-note", note)));
    }

    handleClick(event) {
      const node = event.target.closest("[role=treeitem]")?.node;
      if (!node) return;
      this.toggleNode(node);
      this.selectNode(node);
    }

    // Implements the keyboard interaction of the WAI-ARIA tree view pattern.
    handleKeyDown(event) {
      const node = this.selectedNode;
      const isExpanded = node.isExpanded && node.children.length > 0;
      const toggle = () => this.toggleNode(node);
      // An action returns the node to select, or undefined to keep the selection.
      const action = {
        ArrowDown: () => node.row.nextSibling?.node,
        ArrowUp: () => node.row.previousSibling?.node,
        ArrowRight: () => (isExpanded ? node.children[0] : toggle()),
        ArrowLeft: () => (isExpanded ? toggle() : node.parent),
        Home: () => this.nodes[0],
        End: () => this.rowList.lastChild.node,
        Enter: toggle,
        " ": toggle,
      }[event.key];
      if (!action || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      event.stopPropagation();
      this.selectNode(action() ?? node);
      this.selectedNode.row.focus();
    }
  }

  for (const dataElement of document.querySelectorAll('.dasktree-model script[type="application/json"]')) {
    const container = dataElement.parentElement.querySelector(".dt-viewer");
    dataElement.remove(); // The script of a later notebook cell must not initialize this report again.
    new TreeViewer(container, JSON.parse(dataElement.textContent));
  }
})();
