"""Finds the `Structure` whose formula explains every call that a probe recorded."""

import itertools
from typing import Any, NamedTuple

import torch

from tilewright.torch.blocks.tape import Tensor
from tilewright.transformers.proofs.probe import Call, Probe, Unproved, agree
from tilewright.transformers.proofs.structure import AttentionAt, Branch, MlpAt, ModuleAt, Structure


class AttentionCall(NamedTuple):
    """The part of a call of the attention function. The arrays are (B, H, S, D), and k and v precede any cache."""

    path: str
    q: Tensor
    k: Tensor
    v: Tensor
    keywords: tuple[tuple[str, float | None], ...]
    sinks: str | None


class Parser:
    """Follows a value through the recorded calls. `tables` are the rotary embedding's that the module was given."""

    def __init__(self, probe: Probe, tables: tuple[Tensor, Tensor] | None) -> None:
        self._probe, self._tables = probe, tables

    def structure(self, x: Tensor, returned: Any) -> Structure:
        result, *others = returned if type(returned) is tuple else (returned,)
        if any(each is not None for each in others):
            raise Unproved("it returns more than one tensor")
        if not torch.is_tensor(result) or result.shape[:-1] != x.shape[:-1]:
            raise Unproved("it does not return a row for each row of its input")
        branches: list[Branch] = []
        while self._probe.calls:
            branch, y = self._branch(x)
            if not branches and not self._probe.calls and agree(result, y):
                branches, x = [branch], y
            elif y.shape != x.shape:
                raise Unproved("its result is not that of its last linear layer")
            else:
                last, x = (None, x + y) if branch.before or branch.after else self._probe.take("norm", x + y)
                branches.append(branch._replace(adds_input=True, last=last))
        if not branches or not agree(result, x):
            raise Unproved("its result is not the plain sum of its input and its branches")
        return Structure(tuple(branches), len(others) if type(returned) is tuple else None)

    def _branch(self, x: Tensor) -> tuple[Branch, Tensor]:
        probe = self._probe
        before, x = probe.take("norm", x)
        path, y = probe.take("module", x)
        body: AttentionAt | MlpAt | ModuleAt
        if path is not None:
            body = ModuleAt(path)
        elif not (inputs := probe.find("linear", x)):
            raise Unproved("its parts are not joined by plain residual connections")
        else:
            probe.account_for(*inputs)
            is_attention = probe.calls and any(call.kind == "attention" for call in probe.calls)
            body, y = self._attention(inputs, x) if is_attention else self._mlp(inputs, x)
        after, y = probe.take("norm", y)
        dropout, y = probe.take("dropout", y)
        return Branch(before, body, after, dropout or 0.0), y

    def _mlp(self, inputs: list[Call], x: Tensor) -> tuple[MlpAt, Tensor]:
        for order in itertools.permutations(inputs) if len(inputs) <= 2 else ():
            whole = _joined(order, x)
            plain, gated = [whole], whole.chunk(2, -1)
            for halves in (plain, gated) if len(order) == 1 else (gated,):
                activation, inner = self._probe.take("activation", halves[0])
                if activation is not None and halves[0].shape == halves[-1].shape:
                    output, y = self._probe.take("linear", inner * halves[1] if len(halves) > 1 else inner)
                    if output is not None:
                        return MlpAt(tuple(call.part for call in order), activation, len(halves) > 1, output), y
        raise Unproved("its MLP is not a linear layer, an activation or a gate, and another linear layer")

    def _attention(self, inputs: list[Call], x: Tensor) -> tuple[AttentionAt, Tensor]:
        probe = self._probe
        call = next(call for call in probe.calls if call.kind == "attention")
        path, q, k, v, keywords, sinks = call.part
        heads, wanted = (q.shape[1], k.shape[1], q.shape[3]), [each.transpose(1, 2) for each in (q, k, v)]
        for order in itertools.permutations(inputs) if len(inputs) in (1, 3) and k.shape == v.shape else ():
            whole, widths = _joined(order, x), [each.shape[1] * each.shape[3] for each in (q, k, v)]
            if whole.shape[-1] != sum(widths):
                break
            made = [each.unflatten(-1, (-1, heads[2])) for each in whole.split(widths, -1)]
            if not agree(wanted[2], made[2]):
                continue
            (q_calls, made[0]), (k_calls, made[1]) = map(self._head_norm, made[:2])
            for rotated in self._rotated_widths(heads[2]):
                if all(agree(wanted[i], self._rotate(made[i], rotated)) for i in range(2)):
                    probe.account_for(call, *q_calls, *k_calls)
                    output, y = probe.take("linear", call.output.flatten(2))
                    if output is None:
                        raise Unproved("its attention's result does not go straight into a linear layer")
                    q_norm, k_norm = (calls[0].part if calls else None for calls in (q_calls, k_calls))
                    linears = tuple(each.part for each in order)
                    return AttentionAt(path, linears, heads, q_norm, k_norm, rotated, keywords, sinks, output), y
        raise Unproved(
            "its q, k and v are not linear layers, with at most a norm of each head and a rotation of halves"
        )

    def _head_norm(self, x: Tensor) -> tuple[list[Call], Tensor]:
        """Takes (B, S, H, D). The model may have put the heads first."""
        for axes in ((0, 1, 2, 3), (0, 2, 1, 3)):
            for call in self._probe.find("norm", given := x.permute(axes)):
                return [call], call.output.reshape(given.shape).permute(axes)
        return [], x

    def _rotated_widths(self, size: int) -> list[int]:
        columns = 0 if self._tables is None else self._tables[0].shape[-1]
        return [width for width in (0, columns, 2 * columns) if width <= size and width % 2 == 0]

    def _rotate(self, x: Tensor, width: int) -> Tensor:
        if self._tables is None or not width:
            return x
        cos, sin = (table.repeat(1, 1, width // table.shape[-1])[:, :, None] for table in self._tables)
        first, second, rest = x.split([width // 2, width // 2, x.shape[-1] - width], -1)
        return torch.cat([x[..., :width] * cos + torch.cat([-second, first], -1) * sin, rest], -1)


def _joined(calls: tuple[Call, ...], x: Tensor) -> Tensor:
    return torch.cat([call.output.reshape(*x.shape[:-1], -1) for call in calls], -1)
