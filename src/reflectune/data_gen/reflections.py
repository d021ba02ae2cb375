"""The targets of "answer, then reflect": true shares, and alternatives with soft labels from the enumeration's tree."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from reflectune.data.questions.question import Question
from reflectune.data_gen.inputs import RunInputs
from reflectune.hashing import seed_of
from reflectune.inference.generation import Listed
from reflectune.inference.likely import Leaf
from reflectune.inference.reflection import Layout, nearest_digit
from reflectune.summaries.shares import name_of

# Mass that ends in no enumerated answer is spread over many rare ones, none of which is worth naming.
_LOOSE_WEIGHT = 0.3
_DIGIT_NOISE = 0.6  # of the logarithm of a share that is fed on, so that later shares cannot lean on a true earlier one


def reflection_target(question: Question, inputs: RunInputs, layout: Layout) -> list[Listed]:
    """Return the greedy answer and alternatives that are drawn by their probability; fewer where the tree has none."""
    greedy, draw = inputs.greedy(question).text, random.Random(seed_of("reflection", question.key))
    leaves = inputs.leaves(question, layout)
    names = [greedy, *(leaf.text for leaf in leaves if leaf.text)]
    group = dict(zip(names, inputs.grouper.labels(question, [*map(name_of, names)]), strict=True))
    shares: dict[str, float] = defaultdict(float)
    for leaf in leaves:
        if leaf.text:
            shares[group[leaf.text]] += leaf.probability

    listed = [Listed(greedy, shares[group[greedy]], 0)]
    while len(listed) <= inputs.settings.alternatives:
        named, openings = {group[one.answer] for one in listed}, {layout.opening(one.answer) for one in listed}
        leaves = [
            leaf for leaf in leaves if group.get(leaf.text or "") not in named and _allowed(leaf, layout, openings)
        ]
        whole = [leaf for leaf in leaves if leaf.text and not any(map(layout.ends_name, leaf.tokens))]
        if not whole:
            break
        (leaf,) = draw.choices(whole, [leaf.probability for leaf in whole])
        name = str(leaf.text)
        listed.append(Listed(name, shares[group[name]], 0, leaf.tokens, soft_labels(leaf.tokens, leaves, layout)))
    return with_shares(question, listed, [one.share for one in listed])


def with_shares(question: Question, listed: Sequence[Listed], shares: Sequence[float]) -> list[Listed]:
    """Give the answers these shares, and 0 where there are too few. Each is written as a noisy digit."""
    noise = random.Random(seed_of("digits", question.key))
    return [
        replace(one, share=round(share, 6), digit=nearest_digit(share * math.exp(noise.gauss(0, _DIGIT_NOISE))))
        for one, share in zip(listed, [*shares, *[0.0] * len(listed)], strict=False)
    ]


def soft_labels(name: Sequence[int], leaves: Sequence[Leaf], layout: Layout) -> list[dict[int, float]]:
    """Return the next token's distribution among these leaves, at each token of a name and after its last."""
    labels = []
    for depth in range(len(name) + 1):
        masses: dict[int, float] = defaultdict(float)
        for leaf in leaves:
            if leaf.tokens[:depth] != list(name[:depth]) or (len(leaf.tokens) == depth and leaf.text is None):
                continue
            # Every way to end adds to the share's bracket. Where one overwrote another, alternatives never stopped.
            ends = len(leaf.tokens) == depth or layout.ends_name(leaf.tokens[depth])
            masses[layout.open[0] if ends else leaf.tokens[depth]] += leaf.probability * (
                1 if leaf.text else _LOOSE_WEIGHT
            )
        total = sum(masses.values())
        labels.append({token: float(f"{mass / total:.4g}") for token, mass in masses.items()})
    return labels


def _allowed(leaf: Leaf, layout: Layout, openings: set[str]) -> bool:
    """Tell whether decoding could write this leaf."""
    steps = (layout.allows(leaf.tokens[:depth], token, openings) for depth, token in enumerate(leaf.tokens))
    return bool(leaf.tokens) and all(steps)
