"""A dense layer whose input is a flattened image."""

from jinit._graph.nodes import Node


def _learned_input(node: Node, axis: int) -> Node | None:
    """The input that has the node's entries along an axis, counted from the end."""
    if node.op == "dot_general":
        return None
    for each in node.inputs:
        is_whole = each.is_learned and not each.is_spread and len(each.shape) >= -axis
        if is_whole and each.shape[axis] == node.shape[axis]:
            return each
    return None


def _holds_channels(node: Node | None, axis: int) -> bool:
    while node is not None:
        rank = len(node.shape)
        if node.op == "conv_general_dilated":
            return bool(node.params["dimension_numbers"].out_spec[1] == rank + axis)
        if node.op == "transpose":
            node, axis = node.inputs[0], node.params["permutation"][axis] - rank
        else:
            node = _learned_input(node, axis)
    return False


def flattened_channels(data: Node) -> int:
    """The channels of the image that `data` flattens with its channels last, or 0."""
    node = data
    while node.shape and (earlier := _learned_input(node, -1)):
        node = earlier
    if node.op != "reshape" or not node.shape or not node.inputs[0].shape:
        return 0
    image = node.inputs[0]
    channels = image.shape[-1]
    is_merged = 1 < channels < node.shape[-1]
    return channels if is_merged and _holds_channels(image, -1) else 0
