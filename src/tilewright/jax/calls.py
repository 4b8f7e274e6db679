"""Runs a call on JAX's arrays: at once if they are concrete and on one device, and otherwise as a primitive."""

from collections.abc import Sequence
from typing import Any

import jax

from tilewright.arrays.dtypes import BY_NAME, as_dtype
from tilewright.base.errors import ArgumentError, SetupError
from tilewright.jax.inputs import closed_among
from tilewright.ops.operator import Inputs, Operator, UserFunction

_GIVE_INDICES = ("argmax", "argmin", "topk", "sample")
_CAN_STAGE = jax.__version_info__ >= (0, 10, 2)  # Eager calls also work with older releases.


def call(operator: Operator[Any], inputs: Inputs, out: Any, settings: Any, function: UserFunction) -> Any:
    """Carries out `operator.run`."""
    settings = operator.Settings(*settings)
    if out is None:
        settings = _with_default_integer(operator, inputs, settings)
    leaves, tree = jax.tree_util.tree_flatten(inputs, closed_among(inputs))
    arrays = [x for x in leaves if isinstance(x, jax.Array)]
    if _can_run_at_once(arrays) and not operator.writes_own_arrays:
        inputs = inputs if out is not None else tree.unflatten(_on_one_device(leaves, arrays))
        return operator.evaluate(inputs, out, settings, function)
    if out is not None:
        raise ArgumentError("out is read-only or immutable, as all of JAX's arrays are; use the result instead")
    if not _CAN_STAGE:
        raise SetupError(f"this call needs JAX 0.10.2 or later, not {jax.__version__}; run: pip install --upgrade jax")
    from tilewright.jax.primitives import staged
    from tilewright.jax.tasks import Forward

    if not any(x.shape for x in arrays):
        arrays = _with_weak_floats_lowered(arrays)
        remaining = iter(arrays)
        inputs = tree.unflatten([next(remaining) if isinstance(x, jax.Array) else x for x in leaves])
    task = Forward(operator.bind(function), inputs, settings)
    return task.result_tree.unflatten(staged(task, _typed_alike(arrays)))


def lowered(x: Any) -> Any:
    """JAX has no autocast."""
    return x


def _can_run_at_once(arrays: Sequence[Any]) -> bool:
    """Under a mesh, JAX puts the result of uncommitted arrays on all its devices."""
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return False
    if any(x.is_deleted() for x in arrays):  # The adapter names that array.
        return True
    if any(len(x.devices()) > 1 for x in arrays):
        return False
    return not _CAN_STAGE or jax.sharding.get_abstract_mesh().empty or any(x.committed for x in arrays)


def _with_default_integer(operator: Operator[Any], inputs: Inputs, settings: Any) -> Any:
    """Gives positions and sums of integers 32 bits, as JAX does without `jax_enable_x64`."""
    if operator.name not in (*_GIVE_INDICES, "sum") or settings.out_dtype is not None or jax.config.jax_enable_x64:
        return settings
    if operator.name in _GIVE_INDICES:
        return settings._replace(out_dtype=BY_NAME["int32"])
    if not isinstance(inputs[0], jax.Array) or (dtype := as_dtype(inputs[0].dtype, "the dtype of x")).is_float:
        return settings
    return settings._replace(out_dtype=BY_NAME["uint32" if dtype.kind == "uint" else "int32"])


def _with_weak_floats_lowered(scalars: Sequence[Any]) -> list[Any]:
    """Gives a traced Python float the dtype of the other 0-d floats. Beside an array with axes it yields by itself."""
    floats = [x for x in scalars if jax.numpy.issubdtype(x.dtype, jax.numpy.floating)]
    weak = {id(x) for x in floats if jax.typeof(x).weak_type}
    if not (strong := [x for x in floats if id(x) not in weak]):
        return list(scalars)
    dtype = max((x.dtype for x in strong), key=lambda dtype: dtype.itemsize)
    return [x.astype(dtype) if id(x) in weak else x for x in scalars]


def _on_one_device(leaves: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
    """Moves the uncommitted arrays to the device of a committed one, as JAX does. The result is then committed."""
    arrays = [x for x in arrays if not x.is_deleted()]
    if (anchor := next((x for x in arrays if x.committed), None)) is None:
        return leaves
    if (other := next((x for x in arrays if x.committed and x.device != anchor.device), None)) is not None:
        raise ArgumentError(f"one array is committed to {anchor.device} and another to {other.device}")
    with jax.ensure_compile_time_eval():
        moved = {id(x): jax.device_put(x, anchor.device) for x in arrays if not x.committed}
    return [moved.get(id(x), x) for x in leaves]


def _typed_alike(arrays: Sequence[Any]) -> list[Any]:
    """Makes the arrays whole on each device of a mesh, and makes them all vary over the same axes of `shard_map`.

    JAX transposes these casts itself, and so sums the gradient of an array that the devices share.
    """
    types = [jax.typeof(x) for x in arrays]
    varying = frozenset().union(*(x.manual_axis_type.varying for x in types))
    alike = []
    for x, of_x in zip(arrays, types, strict=True):
        if any(axis is not None for axis in of_x.sharding.spec):
            x = jax.reshard(x, jax.NamedSharding(of_x.sharding.mesh, jax.P()))
        if missing := varying - of_x.manual_axis_type.varying:
            x = jax.lax.pcast(x, tuple(sorted(missing, key=str)), to="varying")
        alike.append(x)
    return alike
