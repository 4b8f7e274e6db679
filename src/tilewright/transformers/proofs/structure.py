"""What a proved layer consists of. Each part is named by its path, so none of this holds a module."""

from typing import NamedTuple

from tilewright.transformers.proofs.leaves import LinearAt, NormAt


class AttentionAt(NamedTuple):
    """Self-attention between two projections.

    Attributes:
        path: That of the module which calls the attention function.
        inputs: One linear layer for q, k and v together, or one for each.
        heads: How many heads q has, how many k and v have, and their size.
        rotated: How many elements of each head the rotary embedding turns.
        keywords: The numbers that the attention function is given, such as `scaling`, by name.
        sinks: The path of the sinks.
    """

    path: str
    inputs: tuple[LinearAt, ...]
    heads: tuple[int, int, int]
    q_norm: NormAt | None
    k_norm: NormAt | None
    rotated: int
    keywords: tuple[tuple[str, float | None], ...]
    sinks: str | None
    output: LinearAt

    @property
    def scale_and_cap(self) -> tuple[float | None, float | None]:
        keywords = dict(self.keywords)
        return keywords.get("scaling"), keywords.get("softcap")

    def __str__(self) -> str:
        return "attention"


class MlpAt(NamedTuple):
    """If it is gated, `inputs` are the gate and then the other half, as one linear layer or two."""

    inputs: tuple[LinearAt, ...]
    activation: str
    is_gated: bool
    output: LinearAt

    def __str__(self) -> str:
        return "gated MLP" if self.is_gated else "MLP"


class ModuleAt(NamedTuple):
    """A child that is called as it is, such as a mixture of experts. It may return a tuple, whose first item counts."""

    path: str

    def __str__(self) -> str:
        return f"a call of {self.path}"


class Branch(NamedTuple):
    """`last(x + dropout(after(body(before(x)))))`, where any of the three norms may be missing."""

    before: NormAt | None
    body: AttentionAt | MlpAt | ModuleAt
    after: NormAt | None = None
    dropout: float = 0.0
    adds_input: bool = False
    last: NormAt | None = None


class CacheUse(NamedTuple):
    """How a layer updates a cache of keys and values."""

    layer: int
    passes_keywords: bool


class Structure(NamedTuple):
    """A whole layer, or one attention or MLP.

    Attributes:
        extra_results: It returns a tuple with so many Nones after its result, or else, for None, the result alone.
        table_width: The last size of the rotary tables that it was proved for.
        cache: None if it is not known to update a cache in the usual way.
        has_plain_eager: Whether the model's own eager attention function computes what ours does.
        captured: The outputs that transformers collects from modules which the fused layer skips.
        unproved_dtypes: In these it does something else, such as clamping float16.
    """

    branches: tuple[Branch, ...]
    extra_results: int | None
    table_width: int | None = None
    cache: CacheUse | None = None
    has_plain_eager: bool = False
    captured: frozenset[str] = frozenset()
    unproved_dtypes: frozenset[object] = frozenset()

    def __str__(self) -> str:
        bodies = " and ".join(str(branch.body) for branch in self.branches)
        return f"layer of {bodies}" if self.branches[0].adds_input else bodies
