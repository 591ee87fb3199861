"""Where a convolution or a pool reads, for any number of spatial axes. Each tuple has an entry for every such axis."""

import math
from dataclasses import dataclass

Extents = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    size: Extents
    stride: Extents
    padding: Extents  # on both sides; zeros, or for a max pool minus infinity
    dilation: Extents
    ceil_mode: bool = False
    counts_padding: bool = False  # an average divides by its padding too
    whole: bool = False  # it is the whole image, whatever the other fields say

    @property
    def taps(self) -> int:
        return math.prod(self.size)

    @property
    def spans(self) -> Extents:
        """From the first tap to the last."""
        return tuple([(size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilation, strict=True)])

    @property
    def copies(self) -> bool:
        return not self.size and not self.whole

    @property
    def name(self) -> str:
        """Such as "3x3", or "3x3 at stride 2x2"."""
        if not self.size:
            return "of all" if self.whole else "1"
        steps = {"at stride": self.stride, "dilated by": self.dilation}
        notes = [f"{words} {by(values)}" for words, values in steps.items() if max(values) > 1]
        return " ".join([by(self.size), *notes])

    def positions(self, extents: Extents) -> Extents:
        """How many windows lie along each axis of an image. Less than one means that the image is too small."""
        if not self.size:
            return (1,) * len(extents) if self.whole else extents
        counts = []
        for extent, span, stride, padding in zip(extents, self.spans, self.stride, self.padding, strict=True):
            last = (extent + 2 * padding - span + (stride - 1 if self.ceil_mode else 0)) // stride
            if self.ceil_mode and last * stride >= extent + padding:  # no window may start past the image
                last -= 1
            counts.append(last + 1)
        return tuple(counts)


def by(extents: Extents) -> str:
    return "x".join(map(str, extents))


def square(size: int, stride: int = 1, padding: int = 0, rank: int = 2) -> Window:
    return Window((size,) * rank, (stride,) * rank, (padding,) * rank, (1,) * rank)


#: Averages of any rank: a copy, and global pooling.
ONE_PIXEL = Window((), (), (), ())
WHOLE_IMAGE = Window((), (), (), (), whole=True)
#: The pools of VGG and of a transition, and of DenseNet's stem.
HALVING = square(2, stride=2)
STEM_POOL = square(3, stride=2, padding=1)


@dataclass(frozen=True)
class Border:
    """Padding that has to be written out before a convolution, since it is uneven or is not zeros."""

    mode: str  # as `F.pad` takes it; "constant" means zeros
    before: Extents
    after: Extents

    def around(self, extents: Extents) -> Extents:
        return tuple(map(sum, zip(self.before, extents, self.after, strict=True)))

    @property
    def amounts(self) -> list[int]:
        """As `F.pad` takes them, the last axis first."""
        return [amount for pair in zip(self.before[::-1], self.after[::-1], strict=True) for amount in pair]


@dataclass(frozen=True)
class Geometry:
    """Of a convolution. The window slides over the image with its border."""

    window: Window
    groups: int = 1
    border: Border | None = None

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a matrix product at each pixel, which is the same at any rank."""
        window = self.window
        return self._is_plain and window.taps == max(window.stride) == 1 and max(window.padding) == 0

    @property
    def is_usual(self) -> bool:
        """Whether our own kernels take it: the 1x1, and in 2-D the 3x3 and the stem's 7x7. cuDNN takes the rest."""
        window = self.window
        form = (window.size, window.stride, window.padding)
        usual = form == ((3, 3), (1, 1), (1, 1)) or form == ((7, 7), (2, 2), (3, 3))
        return self.is_pointwise or (self._is_plain and usual)

    @property
    def _is_plain(self) -> bool:
        return self.groups == 1 and self.border is None and max(self.window.dilation) == 1

    def padded(self, extents: Extents) -> Extents:
        return extents if self.border is None else self.border.around(extents)

    def positions(self, extents: Extents) -> Extents:
        return self.window.positions(self.padded(extents))
