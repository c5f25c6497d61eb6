"""Which parameter of the base each of the model's corresponds to, at any depth.

The *base* is the narrow model that muP compares with. It may have more or fewer layers.

Paths that differ only in their numbers are a family: `blocks_7/up` and `blocks_0/up`
both belong to `blocks/up`. Within a family, equal numbers prove nothing, since Linen's
`Dense_3` may be the head of one model and a hidden layer of the other. So the members
are lined up by their order and their shapes.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from jinit._core.geometry import Shape
from jinit._display.folding import split_numbers


def family_of(path: str) -> str:
    """The path without its numbers, and without the separators before them."""
    *before_numbers, ending = split_numbers(path).texts
    stems = [text.rstrip("/_.-") for text in before_numbers]
    return "".join([*stems, ending]).lstrip("/")


def families(paths: Iterable[str]) -> dict[str, list[str]]:
    """Each family's paths, in the order of their numbers."""
    members = defaultdict(list)
    for path in sorted(paths, key=lambda path: (split_numbers(path).numbers, path)):
        members[family_of(path)].append(path)
    return dict(members)


def find_partners(
    model: Mapping[str, Shape], base: Mapping[str, Shape]
) -> dict[str, str]:
    """The base's path for each of the model's. One without a partner is left out."""
    base_families = families(base)
    partners: dict[str, str] = {}
    for family, members in families(model).items():
        if family not in base_families:
            continue
        for paths, base_paths in _split_family(members, base_families[family]):
            shapes = [model[path] for path in paths]
            places = _align(shapes, [base[path] for path in base_paths])
            if places is None:
                partners |= {path: path for path in paths if path in base}
            else:
                for path, place in zip(paths, places, strict=True):
                    partners[path] = base_paths[place]
    return partners


def _split_family(
    paths: list[str], base_paths: list[str]
) -> list[tuple[list[str], list[str]]]:
    """Splits a family by the numbers that name a layer, as those of fc1 and fc2 do.

    Such a number takes the same values in both models, whereas a depth need not.
    Returns each group's paths in the model and in the base. If some group would be
    missing from either, the family stays whole.
    """
    numbers = {path: split_numbers(path).numbers for path in (*paths, *base_paths)}

    def values_at(position: int, members: list[str]) -> set[int]:
        """The values that one of a path's numbers takes among these paths."""
        return {numbers[path][position] for path in members}

    # Positions count from the end, since a scanned model lacks a block's number.
    fewest = min(map(len, numbers.values()))
    naming_positions = [
        position
        for position in range(-fewest, 0)
        if values_at(position, paths) == values_at(position, base_paths)
    ]

    # Each group has its paths in the model, and those in the base.
    groups: dict[object, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, members in enumerate((paths, base_paths)):
        for path in members:
            name = tuple(numbers[path][position] for position in naming_positions)
            groups[name][side].append(path)
    if any([] in group for group in groups.values()):
        return [(paths, base_paths)]
    return list(groups.values())


def _align(shapes: Sequence[Shape], base_shapes: Sequence[Shape]) -> list[int] | None:
    """For each of the model's layers, the place of its partner in the base's list.

    None if the two lists don't fit each other.
    """
    if len(shapes) == len(base_shapes):
        return list(range(len(shapes)))

    # Most often, the deeper model repeats one block more times than the other.
    if len(shapes) > len(base_shapes):
        places = _without_repeats(shapes, len(base_shapes))
    else:
        places = _without_repeats(base_shapes, len(shapes))
        if places:
            # These lead from the base to the model. Invert them, by the first match.
            places = [places.index(place) for place in range(len(shapes))]

    # Accept that if, in the list with more distinct shapes, layers of equal shape all
    # get partners of equal shape.
    distinct = list(dict.fromkeys(shapes))
    base_distinct = list(dict.fromkeys(base_shapes))
    if places:
        partner_shapes = [base_shapes[place] for place in places]
        pairs = set(zip(shapes, partner_shapes, strict=True))
        if len(pairs) == max(len(distinct), len(base_distinct)):
            return places

    # If several stages have grown, the nth distinct shape pairs with the base's nth.
    if len(distinct) != len(base_distinct):
        return None
    partner_shape = dict(zip(distinct, base_distinct, strict=True))
    return [base_shapes.index(partner_shape[shape]) for shape in shapes]


def _without_repeats(shapes: Sequence[Shape], length: int) -> list[int] | None:
    """Shortens a list of layers to `length`, by cutting out repeats of one block.

    Returns each layer's place in the shorter list, or None if nothing repeats. A layer
    that was cut gets the place of the one it repeats: a b c b c d gives 0 1 2 1 2 3.
    """
    extra = len(shapes) - length
    block_sizes = [size for size in range(1, extra + 1) if extra % size == 0]
    for block_size in block_sizes:
        for start in range(length, block_size - 1, -1):
            end = start + extra
            if shapes[start:end] == shapes[start - block_size : end - block_size]:
                block = list(range(start - block_size, start))
                repeats = block * (extra // block_size)
                return [*range(start), *repeats, *range(start, length)]
    return None
