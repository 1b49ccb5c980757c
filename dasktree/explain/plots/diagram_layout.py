"""The positions of a diagram's boxes and edges, in points, with x increasing rightward and y downward.

Trees get a tidy layout: sibling subtrees are placed as close together as their contours allow, and a parent
is centered between its first and last child. This takes time proportional to n_boxes * depth.
"""

from typing import NamedTuple

import numpy as np

from dasktree.explain.diagram import Diagram
from dasktree.utils.typing import Array

POINTS_PER_INCH = 72
_SIBLING_GAP = 7.0
_DEPTH_GAP = 22.0
_MAX_TOP_DOWN_WIDTH = 12 * POINTS_PER_INCH


class DiagramLayout(NamedTuple):
    """The geometry of a diagram. Boxes are in the order of `Diagram.boxes`."""

    corners: Array
    """float64 (n_boxes, 2): the x and y of each box's top left corner."""
    sizes: Array
    """float64 (n_boxes, 2): each box's width and height."""
    edges: list[Array]
    """For each box except the root, the (n_points, 2) vertices of the line from its parent."""

    @property
    def extent(self) -> Array:
        """The width and height of the whole diagram."""
        return (self.corners + self.sizes).max(axis=0)

    def transpose(self) -> DiagramLayout:
        """Swap x and y."""
        return DiagramLayout(
            self.corners[:, ::-1], self.sizes[:, ::-1], [edge[:, ::-1] for edge in self.edges]
        )


def compute_layout(diagram: Diagram, min_sizes: Array) -> DiagramLayout:
    """Lay out boxes whose minimum widths and heights are `min_sizes`, of shape (n_boxes, 2).

    A tree is drawn from the top down, unless that is too wide and drawing from left to right is narrower.
    """
    if diagram.kind == "rules":
        return _compute_rule_list_layout(min_sizes)
    parents = [box.parent for box in diagram.boxes]
    top_down = _compute_top_down_layout(parents, min_sizes)
    left_to_right = _compute_top_down_layout(parents, min_sizes[:, ::-1]).transpose()
    if diagram.kind == "tree" and top_down.extent[0] <= max(_MAX_TOP_DOWN_WIDTH, left_to_right.extent[0]):
        return top_down
    return left_to_right


def _compute_top_down_layout(parents: list[int], min_sizes: Array) -> DiagramLayout:
    """Lay out a tree with a row for each depth, in which all boxes have the height of the tallest."""
    depths, children = np.zeros(len(parents), np.int64), [list[int]() for _ in parents]
    for box, parent in enumerate(parents[1:], 1):
        depths[box] = depths[parent] + 1
        children[parent].append(box)
    row_heights = np.zeros(depths.max() + 1)
    np.maximum.at(row_heights, depths, min_sizes[:, 1])
    row_pitches = row_heights + _DEPTH_GAP
    tops, widths = (row_pitches.cumsum() - row_pitches)[depths], min_sizes[:, 0]

    centers = _compute_child_offsets(children, widths)
    for box, parent in enumerate(parents[1:], 1):
        centers[box] += centers[parent]
    centers -= (centers - widths / 2).min()

    # An edge goes down half of the gap between rows, then horizontally, and then down to the child.
    heights_above_child = _DEPTH_GAP * np.array([1, 0.5, 0.5, 0])
    edges = [
        np.column_stack([centers[[parent, parent, box, box]], tops[box] - heights_above_child])
        for box, parent in enumerate(parents[1:], 1)
    ]
    corners = np.column_stack([centers - widths / 2, tops])
    return DiagramLayout(corners, np.column_stack([widths, row_heights[depths]]), edges)


def _compute_child_offsets(children: list[list[int]], widths: Array) -> Array:
    """Return the horizontal offset of each box's center from its parent's center."""
    offsets = np.zeros(len(widths))
    # A subtree's contour has its leftmost and rightmost x at each depth, relative to its root's center.
    contours = dict[int, Array]()
    for box in reversed(range(len(widths))):
        merged = np.empty((0, 2))  # The contour of the children so far, relative to the first one.
        for child in children[box]:
            contour = contours.pop(child)
            n_common = min(len(merged), len(contour))
            if n_common:
                offsets[child] = (merged[:n_common, 1] - contour[:n_common, 0]).max() + _SIBLING_GAP
            contour = contour + offsets[child]
            common_depths = np.column_stack([merged[:n_common, 0], contour[:n_common, 1]])
            merged = np.concatenate([common_depths, merged[n_common:], contour[n_common:]])
        midpoint = offsets[children[box]].max(initial=0) / 2
        offsets[children[box]] -= midpoint
        contours[box] = np.concatenate([[[-widths[box] / 2, widths[box] / 2]], merged - midpoint])
    return offsets


def _compute_rule_list_layout(min_sizes: Array) -> DiagramLayout:
    """Lay out one rule per row, with the premises in a left column and the predictions in a right one."""
    sizes_by_rule = min_sizes.reshape(-1, 2, 2)
    column_widths, row_heights = sizes_by_rule[:, :, 0].max(axis=0), sizes_by_rule[:, :, 1].max(axis=1)
    column_lefts, row_gap = [0, column_widths[0] + _DEPTH_GAP], _DEPTH_GAP / 2
    row_tops = (row_heights + row_gap).cumsum() - row_heights - row_gap
    edges = []
    for top, center in zip(row_tops, row_tops + row_heights / 2, strict=True):
        edges.append(np.array([[_DEPTH_GAP, top - row_gap], [_DEPTH_GAP, top]]))  # From the previous premise.
        edges.append(np.array([[column_widths[0], center], [column_lefts[1], center]]))  # To the prediction.
    corners = np.array([(left, top) for top in row_tops for left in column_lefts])
    sizes = np.array([(width, height) for height in row_heights for width in column_widths])
    return DiagramLayout(corners, sizes, edges[1:])  # The first premise has no incoming edge.
