"""A dense layer whose input is a flattened image."""

from jinit._graph.nodes import Node
from jinit._graph.signals import carriers


def _earlier(node: Node, axis: int) -> Node | None:
    """The input that has the node's entries along an axis, counted from the end."""
    for operand in carriers(node) if node.kind != "dot" else ():
        has_axis = operand.is_learned and len(operand.shape) >= -axis
        if has_axis and operand.shape[axis] == node.shape[axis]:
            return operand
    return None


def _holds_channels(node: Node | None, axis: int) -> bool:
    """Whether an axis, counted from the end, is the output of a convolution."""
    while node is not None:
        dim = len(node.shape) + axis
        if node.kind == "conv":
            return dim in node.destinations(1)
        if node.kind == "move" and dim in node.destinations(0):
            axis = node.destinations(0).index(dim) - len(node.inputs[0].shape)
            node = node.inputs[0]
        else:
            node = _earlier(node, axis)
    return False


def flattened_channels(data: Node) -> int:
    """The channels of the image that `data` flattens with its channels last, or 0."""
    node = data
    while node.shape and (earlier := _earlier(node, -1)):
        node = earlier
    if node.kind != "reshape" or not node.shape or not node.inputs[0].shape:
        return 0
    image = node.inputs[0]
    channels = image.shape[-1]
    is_merged = 1 < channels < node.shape[-1]
    return channels if is_merged and _holds_channels(image, -1) else 0
