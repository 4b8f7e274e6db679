"""`optimize_` and `restore_`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from tilewright.arrays.frameworks import pytorch_private as private
from tilewright.base.errors import ArgumentTypeError
from tilewright.torch.selecting import Patterns, aligned, matching, require_module
from tilewright.transformers.blocks.embedding import recognize_embedding
from tilewright.transformers.blocks.experts import has_experts, recognize_experts
from tilewright.transformers.blocks.head import recognize_head
from tilewright.transformers.blocks.layer import FusedLayer
from tilewright.transformers.blocks.norm import recognize_lone_norm
from tilewright.transformers.blocks.router import is_router, recognize_router
from tilewright.transformers.generation.site import Generation
from tilewright.transformers.models import ModelSite
from tilewright.transformers.modules import Module
from tilewright.transformers.proofs import leaves
from tilewright.transformers.proofs.probe import Block
from tilewright.transformers.report import Report
from tilewright.transformers.sites import Site, install, uninstall

Recognizer = Callable[[Module], Block]

_CONTAINERS = PreTrainedModel, torch.nn.ModuleList


def optimize_(model: Any, *, float8: bool = False, include: Patterns = None, exclude: Patterns = None) -> Report:
    """Has the model's layers, and its head with the loss, run as fused blocks. Results change only by rounding.

    The model keeps its parameters, their names and its config, and may be changed afterwards in any way. A second call
    takes the place of the first.

    Args:
        model: A model of transformers', or any module that holds some, such as one of peft's.
        float8: Whether the layers' matmuls run in block-scaled FP8, in both passes. The weights keep their dtype.
        include: Names of the modules in which to look for blocks, with `*` and `?` as in a shell. By default all.
        exclude: The same, of modules that are to run their own code.
    """
    require_module(model)
    if type(float8) is not bool:
        raise ArgumentTypeError(f"float8 is {float8!r}; it must be True or False")
    private.require(private.FUSED_BLOCKS)
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    included = set(names if include is None else matching(names[1:], include, "include", "module"))
    search = _Search(model, float8, included, set(matching(names[1:], exclude, "exclude", "module")))
    search.visit("", model, None)
    restore_(model)
    for module, site in search.sites.items():
        install(module, site)
    for parameter in model.parameters():
        if type(parameter) is torch.nn.Parameter and (moved := aligned(parameter)) is not parameter:
            parameter.data = moved
    return search.report


def restore_(model: Any) -> None:
    """Undoes `optimize_`."""
    require_module(model)
    for module in model.modules():
        uninstall(module)


class _Search:
    """Looks for the largest blocks first, and for smaller ones inside what it cannot prove."""

    def __init__(self, model: Module, float8: bool, included: set[str], excluded: set[str]) -> None:
        self.report = Report()
        self.sites: dict[Module, Any] = {}
        self._model, self._float8, self._included, self._excluded = model, float8, included, excluded
        models = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
        self._heads = {head for x in models if (head := x.get_output_embeddings()) is not None}
        self._vocabularies = {x.shape for head in self._heads for x in head.parameters(recurse=False)}

    def visit(self, name: str, module: Module, owner: str | None) -> None:
        """`owner` is the name of the nearest `PreTrainedModel` above the module."""
        if name in self._excluded:
            self.report.skipped[name] = "it is excluded"
            return
        if isinstance(module, PreTrainedModel):
            self.sites[module], owner = ModelSite(generation=self._generation(name, module)), name
        children = dict(module.named_children())
        if name in self._included and (recognize := self._recognizer(name, module)) is not None:
            if (block := self._try(name, module, recognize)) is not None:
                if isinstance(block, FusedLayer):
                    self._note_attention(name, block, owner)
                    for linear, obstacle in block.float8.items():
                        if obstacle:
                            self.report.skipped[f"{name}.{linear.path} (in float8)"] = obstacle
                elif module in self._heads and owner is not None:
                    model = self._model.get_submodule(owner)
                    self.sites[model] = self.sites[model]._replace(recognize_head=recognize_head)
                children = {path: children[path] for path in getattr(block, "kept", ())}
        elif leaves.is_linear(module) or any(True for _ in module.parameters(recurse=False)):
            reason = f"no fused block stands for a lone {type(module).__name__}"
            self.report.skipped[name] = reason if name in self._included else "it is not included"
            children = {} if leaves.is_linear(module) else children
        for path, child in children.items():
            self.visit(f"{name}.{path}" if name else path, child, owner)

    def _generation(self, name: str, model: Module) -> Generation | None:
        if not isinstance(model, GenerationMixin):
            return None
        modules = model.named_modules(prefix=name)
        left = [x for x, each in modules if x in self._excluded or not (x in self._included or any(each.children()))]
        return Generation(self.report, f"{left[0]} is to run its own code" if left else None)

    def _recognizer(self, name: str, module: Module) -> Recognizer | None:
        """Returns the proof for the kind of block that the module looks like."""
        if module in self._heads:
            return recognize_head
        if isinstance(module, torch.nn.Embedding) and module.weight.shape in self._vocabularies:
            return recognize_embedding
        if leaves.is_norm(module):
            return recognize_lone_norm
        if leaves.is_linear(module) or any(isinstance(x, _CONTAINERS) or x in self._heads for x in module.modules()):
            return None
        if has_experts(module):
            return recognize_experts
        if is_router(module):
            return recognize_router
        if len(list(_linears(module))) >= 2:
            inside = {x.removeprefix(f"{name}.") for x in self._excluded if not name or x.startswith(f"{name}.")}
            return functools.partial(FusedLayer, excluded=frozenset(inside), float8=self._float8)
        return None

    def _try(self, name: str, module: Module, recognize: Recognizer) -> Block | None:
        site = Site(recognize)
        if "forward" in vars(module):
            self.report.skipped[name] = "it has a forward of its own"
        elif (block := site.block(module)) is None:
            self.report.skipped[name] = site.reason
        else:
            self.sites[module], self.report.replaced[name] = site, str(block)
            return block
        return None

    def _note_attention(self, name: str, block: FusedLayer, owner: str | None) -> None:
        if block.attending is None:
            return
        if block.attending.obstacle:
            self.report.skipped[f"{name} (its attention function)"] = block.attending.obstacle
        if owner is not None:
            model = self._model.get_submodule(owner)
            lists = [path for path, x in model.named_modules() if isinstance(x, torch.nn.ModuleList)]
            own = [x for x in lists if name.startswith(f"{owner}.{x}." if owner else f"{x}.")]
            self.sites[model] = self.sites[model]._replace(stacks=tuple({*self.sites[model].stacks, *own[:1]}))


def _linears(module: Module) -> Iterator[Module]:
    for child in module.children():
        yield from [child] if leaves.is_linear(child) else _linears(child)
