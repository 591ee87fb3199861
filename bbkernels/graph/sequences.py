"""Lines up the layers and blocks that feed one another, as a container would hold them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch.fx import Node

from ..nn.chain import Chain
from ..nn.known import CONV, DROPOUT, PADDING, RELU
from ..nn.memo import segments_of
from ..nn.runs import Run, find_runs
from ..nn.taps import TappedRun
from .blocks import BlockFinder, DenseBlock
from .channels import is_consecutive
from .effects import Effects, is_opaque
from .layers import GraphReader, Layer

Member = Layer | DenseBlock


@dataclass(frozen=True)
class LoneReLU(Run):
    """A container leaves it to PyTorch. Here it joins its neighbours, so that they stay one chain."""

    @property
    def recognised(self) -> bool:
        return True


@dataclass(frozen=True)
class TappedLoneReLU(TappedRun, LoneReLU):
    pass


def layers_in(members: Sequence[Member]) -> list[Layer]:
    return [layer for member in members for layer in (member.layers if isinstance(member, DenseBlock) else [member])]


def has_role(member: Member, role: str) -> bool:
    return isinstance(member, Layer) and member.role == role


def other_users(member: Member, following: Member) -> list[Node]:
    assert member.node is not None
    inside = following.nodes
    return [user for user in member.node.users if user not in inside]


def is_reordered(members: list[Member]) -> bool:
    """Whether the last one's result has its channels in a block's order, and not in the program's."""
    for member in reversed(members):
        if isinstance(member, DenseBlock):
            return member.node is not None and not is_consecutive(member.pieces[member.node])
        if member.role == CONV:
            break
    return False


def can_follow(members: list[Member], member: Member, effects: Effects) -> bool:
    """Whether `member`, which takes the result of the last of `members`, can be computed with them."""
    last = members[-1]
    others = other_users(last, member)
    # Only an activation can be one more output of an op. A hook on it would miss the gradient that stays inside.
    if others and (not has_role(last, RELU) or len(members) == 1 or any(map(is_opaque, others))):
        return False
    if is_reordered(members) and (isinstance(member, DenseBlock) or getattr(member.module, "groups", 1) != 1):
        return False
    start = first_position(members[0], effects)
    if isinstance(member, Layer):
        return effects.can_move(member, start)
    unchanged = effects.reads_unchanged(member.layers[0].node, member.image, start)
    return unchanged and all(effects.can_move(layer, start) for layer in member.layers)


def first_position(member: Member, effects: Effects) -> int:
    return min(map(effects.position.__getitem__, member.nodes))


def find_sequences(layers: Mapping[Node, Layer], effects: Effects) -> list[list[Member]]:
    """Where several members take one result, the first that can goes on, and the others begin sequences."""
    blocks = BlockFinder(layers, effects).find()
    in_blocks = {layer for block in blocks for layer in block.layers}
    alone = [layer for layer in layers.values() if not (layer.reason or layer.role == DROPOUT or layer in in_blocks)]
    members: list[Member] = [*blocks, *alone]
    sequences = []
    by_result: dict[Node | None, list[Member]] = {}
    for member in sorted(members, key=lambda member: first_position(member, effects)):
        if member.image in by_result and can_follow(by_result[member.image], member, effects):
            sequence = by_result.pop(member.image)
        elif has_role(member, RELU) and member.image not in layers:
            continue  # Inductor fuses it with whatever it follows, such as a sum
        else:
            sequence = []
            sequences.append(sequence)
        sequence.append(member)
        by_result[member.node] = sequence
    return sequences


def runs_of(members: list[Member]) -> list[Run]:
    """No run goes past a result that is also taken elsewhere."""
    runs: list[Run] = []
    stretch = []
    for member, following in zip(members, [*members[1:], None], strict=True):
        stretch.append((member.name, member.module))
        if following is not None and not other_users(member, following):
            continue
        for run in find_runs(stretch, False, GraphReader()):
            runs.append(LoneReLU(run.parts, run.reason) if run.roles == RELU else run)
        stretch = []
        if following is not None:
            last = runs.pop()
            kind = TappedLoneReLU if isinstance(last, LoneReLU) else TappedRun
            runs.append(kind(last.parts, last.reason, last.layers, member.name))
    return runs


def find_chains(layers: Mapping[Node, Layer], effects: Effects) -> list[tuple[Chain, list[Member]]]:
    """Those that gain from our kernels, each with its members."""
    found = []
    for sequence in find_sequences(layers, effects):
        by_module = {member.module: member for member in sequence}
        for segment in segments_of(runs_of(sequence), GraphReader()):
            if isinstance(segment, Chain):
                members = [by_module[part.module] for run in segment.runs for part in run.parts]
                # Without a convolution, Inductor fuses the layers with their neighbours.
                if any(layer.role == CONV for layer in layers_in(members)):
                    found.append((segment, members))
    substantial = [members for _, members in found if not only_convolves(members)]
    inputs = {members[0].image for members in substantial}
    results = {member.node for members in substantial for member in members}
    # A bare convolution has nothing to be fused with. Beside another chain it at least saves a change of layout.
    return [
        (chain, members)
        for chain, members in found
        if not only_convolves(members) or members[-1].node in inputs or members[0].image in results
    ]


def only_convolves(members: list[Member]) -> bool:
    return all(has_role(member, CONV) or has_role(member, PADDING) for member in members)
