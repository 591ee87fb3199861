"""Random programs, with branches, in-place operations, shared weights and mutated inputs, give what eager gives."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from backend_helpers import Written, assert_like_eager, chains_in, conv, outcome
from helpers import randn
from torch import nn

WIDTH = 4


class Author:
    """Writes the source of a forward. Each variable is an image, of known channels and size."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.children = {}
        self.lines = []
        self.images = {"x": (WIDTH, 8), "y": (WIDTH, 8)}
        self.last = "x"
        self.kept = []
        # PyTorch can differentiate few of the programs that write often.
        self.chance_of_a_write = self.draw.choice([0, 0.1, 0.3])

    def child(self, key, build):
        """Sometimes one that has been called before."""
        same = [name for name in self.children if name.startswith(f"{key}_")]
        if same and self.draw.random() < 0.25:
            return f"m.{self.draw.choice(same)}"
        name = f"{key}_{len(self.children)}"
        self.children[name] = build()
        return f"m.{name}"

    def any_image(self):
        return self.draw.choice([*list(self.images)[-6:], "x"])

    def define(self, expression, channels, size):
        self.last = f"v{len(self.images)}"
        self.images[self.last] = (channels, size)
        self.lines.append(f"{self.last} = {expression}")
        return self.last

    def conv(self, x, bias=True):
        channels, size = self.images[x]
        window = self.draw.choice([1, 3])
        layer = self.child(f"conv{channels}x{window}{bias}", lambda: conv(channels, WIDTH, window, bias))
        mode = self.draw.choice(["constant", "reflect", "replicate", "circular"])
        padded = f"F.conv2d(F.pad({x}, {(window // 2,) * 4}, '{mode}'), {layer}.weight)"
        forms = [f"{layer}({x})"] * 6 + [padded] + [f"F.conv2d({x}, -{layer}.weight, padding={window // 2})"]
        return self.define(self.draw.choice(forms), WIDTH, size)

    def norm(self, x):
        channels, size = self.images[x]
        training, affine, tracks = (self.draw.random() < share for share in (0.6, 0.8, 0.8))
        layer = self.child(
            f"norm{channels}", lambda: nn.BatchNorm2d(channels, 0.1, 0.3, affine, tracks).train(training)
        )
        return self.define(f"{layer}({x})", channels, size)

    def relu(self, x):
        form = self.draw.choice(["F.relu({})", "{}.relu()", "F.relu({}, inplace=True)", "torch.relu_({})", None])
        if form is None:
            self.lines.append(f"{x}.relu_()")
            return x
        return self.define(form.format(x), *self.images[x])

    def pool(self, x):
        channels, size = self.images[x]
        forms = [
            "F.max_pool2d({}, 2)",
            "F.max_pool2d({}, 3, 2, 1)",
            "F.avg_pool2d({}, 2)",
            "F.avg_pool2d({}, 3, 2, ceil_mode=True)",
        ]
        return self.define(self.draw.choice(forms).format(x), channels, size // 2) if size > 2 else x

    def stage(self, x):
        x = self.conv(x)
        self.maybe_disturb()
        x = self.norm(x) if self.draw.random() < 0.4 else x
        if self.draw.random() < 0.2:
            self.kept.append(self.alias(x))
        self.last = self.relu(x)
        return self.last

    def block(self, x):
        features = [x]
        as_list, new_first = (self.draw.random() < 0.5 for _ in range(2))
        for _ in range(self.draw.randint(1, 3)):
            new = x
            for _ in range(self.draw.randint(1, 2)):
                new = self.conv(self.relu(self.norm(new)), bias=False)
            self.maybe_disturb()
            features = features if as_list else [x]
            features = [new, *features] if new_first else [*features, new]
            channels = sum(self.images[name][0] for name in features)
            x = self.define(f"torch.cat([{', '.join(features)}], 1)", channels, self.images[new][1])
        return x

    def alias(self, x):
        form = self.draw.choice(["{}.view_as({})", "{}[:]", "{}.transpose(2, 3)", "{}.clone()", "{}.tanh()"])
        return self.define(form.format(x, x), *self.images[x])

    def residual(self, x):
        other = self.draw.choice([name for name, shape in self.images.items() if shape == self.images[x]])
        return self.define(f"{x} + {other}", *self.images[x])

    def maybe_disturb(self):
        if self.draw.random() >= self.chance_of_a_write:
            return
        x = self.any_image()
        writes = [
            f"{x}.mul_(-1.5)",
            f"{x} += 0.25",
            f"{x}[:, :1] = 0.5",
            f"F.leaky_relu({x}, 0.5, True)",
            f"{x}.relu_()",
        ]
        convolutions = [name for name in self.children if name.startswith("conv")]
        if convolutions:
            writes.append(f"with torch.no_grad(): m.{self.draw.choice(convolutions)}.weight.mul_(0.5)")
        self.lines.append(self.draw.choice(writes))

    def model(self):
        moves = [self.stage] * 4 + [self.conv, self.norm, self.relu, self.pool, self.pool]
        moves += [self.block, self.block, self.alias, self.residual]
        results = []
        for _ in range(self.draw.randint(3, 6)):
            results.append(self.draw.choice(moves)(self.last if self.draw.random() < 0.8 else self.any_image()))
            self.maybe_disturb()
        taken = [self.stage(self.last), *self.draw.sample([*results, self.any_image()], self.draw.randint(0, 3))]
        taken += self.kept
        source = "\n    ".join(["def forward(m, x, y):", *self.lines, f"return {', '.join(taken)},"])
        print(source)  # which pytest shows on a failure
        scope = {"torch": torch, "F": F}
        exec(source, scope)
        return Written(scope["forward"], **self.children)


def can_differentiate(model, inputs):
    """PyTorch refuses where the program overwrites what a backward pass needs."""
    twin = copy.deepcopy(model)
    try:
        outcome(twin, twin, inputs)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return False
    return True


@pytest.mark.usefixtures("without_inductor")
@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 16))])
def test_a_random_program_gives_what_eager_gives(seed, rewritings):
    author = Author(seed)
    model = author.model()
    if author.draw.random() < 0.3:
        model.requires_grad_(False)
    inputs = [randn(2, WIDTH, 8, 8, channels_last=author.draw.random() < 0.5) for _ in range(2)]
    assert_like_eager(model, *inputs, backward=can_differentiate(model, inputs))
    assert chains_in(rewritings)
